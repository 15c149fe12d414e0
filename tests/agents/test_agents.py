import asyncio
import copy
import pickle

import pytest

from roundel import (
    Agent,
    ChatAgent,
    ChatOptions,
    DelegatingAgent,
    Media,
    Message,
    Middleware,
    Reasoning,
    ReplyBuilder,
    Response,
    Session,
    Text,
    ToolContext,
    as_agent,
    tool,
)
from roundel.errors import LimitError, ProviderError, UsageError
from roundel.testing import ScriptedClient, call


def clock() -> str:
    return "Noon"


def texts(messages):
    return [message.text for message in messages]


class Shout(Agent):
    async def respond(self, request, emit):
        return Response.of(request.messages[-1].text.upper())


async def test_an_agent_remembers_only_within_a_session():
    agent, session = as_agent(model := ScriptedClient(otherwise="Ok")), Session()
    for text, given in [("a", session), ("b", None), ("c", Session()), ("d", session)]:
        await agent.run(text, session=given)
    assert [texts(request.messages) for request in model.requests] == [["a"], ["b"], ["c"], ["a", "Ok", "d"]]


async def test_a_reply_has_every_new_message_and_the_usage_of_every_call():
    reply = await as_agent(ScriptedClient(["One moment.", call("clock")], "It is noon."), tools=[clock]).run("Time?")
    assert [message.role for message in reply.messages] == ["assistant", "tool", "assistant"]
    assert (reply.text, reply.finish_reason, reply.usage.output_tokens) == ("It is noon.", "stop", 5)


async def test_a_custom_agent_is_streamed_and_remembered_without_doing_either():
    session = Session()
    async with Shout().stream("hi", session=session) as updates:
        assert "".join([update.text async for update in updates]) == "HI"
    await Shout().run("again", session=session)
    assert texts(session.messages) == ["hi", "HI", "again", "AGAIN"]


async def test_a_custom_agent_that_streams_is_not_repeated():
    class Spell(Agent):
        async def respond(self, request, emit):
            reply = ReplyBuilder(request, emit)
            for letter in request.messages[-1].text:
                reply.text(letter)
            return reply.finish()

    async with Spell().stream("abc") as updates:
        assert [update.text async for update in updates if update.text] == ["a", "b", "c"]


async def test_a_custom_agent_can_hand_its_session_to_another():
    inner, session = as_agent(model := ScriptedClient(otherwise="Ok")), Session()

    class Router(Agent):
        async def respond(self, request, emit):
            return await inner.run(request.messages, session=request.session)

    for text in "ab":
        await Router().run(text, session=session)
    assert texts(model.requests[1].messages) == ["a", "Ok", "b"]
    assert texts(session.messages) == ["a", "Ok", "b", "Ok"]


async def test_returning_text_from_respond_names_the_fix():
    class Plain(Agent):
        async def respond(self, request, emit):
            return "Hello"

    with pytest.raises(UsageError, match=r"Plain\.respond returned str.*Response\.of"):
        await Plain().run("Hi")


async def test_middleware_that_returns_nothing_is_named():
    async def forgetful(request, emit, call_next):
        await call_next(request, emit)

    with pytest.raises(UsageError, match=r"forgetful.*returned NoneType"):
        await Shout().use(forgetful).run("Hi")


async def test_a_delegating_agent_forwards_everything():
    inner = as_agent(model := ScriptedClient("Ok"), name="desk", description="Helps.")
    agent, session = DelegatingAgent(inner), Session()
    await agent.run("Hi", session=session, options=ChatOptions(seed=1))
    assert (agent.name, agent.description, agent.get_service(ChatAgent)) == ("desk", "Helps.", inner)
    assert (texts(session.messages), model.requests[0].options.seed) == (["Hi", "Ok"], 1)


async def test_use_makes_a_new_agent_with_the_first_middleware_outermost():
    class Suffix(Middleware):
        def __init__(self, text):
            self.text = text

        async def __call__(self, request, emit, call_next):
            return await call_next(
                request.replace(messages=[Message("user", request.messages[0].text + self.text)]), emit
            )

    plain, first = Shout("shout"), Suffix("a")
    wrapped = plain.use(first, Suffix("b"))
    assert [(await agent.run("-")).text for agent in (wrapped, plain)] == ["-AB", "-"]
    assert (wrapped.name, wrapped.get_service(Suffix), wrapped.get_service(Shout)) == ("shout", first, plain)
    assert (plain.get_service(Suffix), wrapped.get_service(Suffix, "key")) == (None, None)
    with pytest.raises(UsageError, match="middleware objects"):
        plain.use(Suffix)


@pytest.mark.parametrize(("limit", "calls"), [(None, 40), (3, 3)])
async def test_a_model_that_never_stops_calling_tools_is_stopped(limit, calls):
    model = ScriptedClient(otherwise=call("clock"))
    with pytest.raises(LimitError, match="max_model_calls"):
        await as_agent(model, tools=[clock], max_model_calls=limit).run("Go")
    assert len(model.requests) == calls


async def test_a_forced_tool_is_forced_once_in_each_turn():
    model, session = ScriptedClient(*[call("clock"), "Noon"] * 2), Session()
    agent = as_agent(model, tools=[clock], options=ChatOptions(tool_choice="clock"))
    for _ in range(2):
        await agent.run("Time?", session=session)
    assert [request.options.tool_choice for request in model.requests] == ["clock", None] * 2


async def test_a_failed_turn_keeps_the_tools_that_ran_and_can_be_continued():
    model, session = ScriptedClient(call("clock"), ProviderError("Down"), "Noon"), Session()
    agent = as_agent(model, tools=[clock])
    with pytest.raises(ProviderError):
        await agent.run("Time?", session=session)
    assert (await agent.run(session=session)).text == "Noon"
    assert [message.role for message in session.messages] == ["user", "assistant", "tool", "assistant"]


async def test_leaving_a_stream_keeps_the_text_so_far_and_frees_the_session():
    agent, session = as_agent(ScriptedClient(["Once ", asyncio.Event()], "Ok")), Session()
    async with agent.stream("A story", session=session) as updates:
        await anext(updates)
    await agent.run("Stop", session=session)
    assert texts(session.messages) == ["A story", "Once ", "Stop", "Ok"]
    assert session.messages[1].cut_short == "cancelled"


@pytest.mark.parametrize(
    "restore", [lambda s: Session.from_json(s.to_json()), lambda s: pickle.loads(pickle.dumps(s)), copy.deepcopy]
)
async def test_a_restored_session_is_whole_and_independent(restore):
    def remember(ctx: ToolContext) -> None:
        ctx.state["cart"] = ["é"]
        ctx.session.put("note", {"a": 1})
        ctx.session.child("aside").add([Message("user", "Psst")])

    model = ScriptedClient([Reasoning("Hm", opaque={"signature": "s"}), call("remember")], otherwise="Ok")
    agent, session = as_agent(model, tools=[remember]), Session()
    await agent.run(Message("user", [Text("See"), Media("image", "image/png", "AAAA")]), session=session)
    restored = restore(session)
    assert restored.messages == session.messages
    assert (restored.state, restored.get("note")) == ({"cart": ["é"]}, {"a": 1})
    assert texts(restored.child("aside").messages) == ["Psst"]
    await agent.run("More", session=restored)
    assert (len(session.messages), len(restore(restored).messages)) == (4, 6)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "not a saved session"),
        ("[]", "not a saved session"),
        ('{"format": 1, "records": {"log/0": 5}}', "not a saved session"),
        ('{"format": 999, "records": {}}', "newer Roundel"),
    ],
)
def test_what_is_not_a_saved_session_is_refused(text, problem):
    with pytest.raises(UsageError, match=problem):
        Session.from_json(text)


def test_a_string_in_a_new_session_is_a_user_message():
    assert [(m.role, m.text) for m in Session(["Hi", Message("assistant", "Ok")]).messages] == [
        ("user", "Hi"),
        ("assistant", "Ok"),
    ]


async def test_a_message_object_can_be_sent_again_as_a_new_turn():
    agent, session, again = as_agent(ScriptedClient("One", "Two")), Session(), Message("user", "Go on")
    assert [(await agent.run(again, session=session)).text for _ in range(2)] == ["One", "Two"]


def test_run_sync_works_twice_on_one_session():
    agent, session = as_agent(ScriptedClient(*[call("clock"), "Noon"] * 2), tools=[clock]), Session()
    assert [agent.run_sync("Time?", session=session).text for _ in range(2)] == ["Noon", "Noon"]
    assert len(session.messages) == 8


async def test_run_sync_refuses_to_stall_a_running_loop():
    with pytest.raises(UsageError, match="Await"):
        Shout().run_sync("Hi")


def test_mistakes_in_building_an_agent_name_the_fix():
    with pytest.raises(UsageError, match="as_chat_client"):
        as_agent(Shout())
    with pytest.raises(UsageError, match="Two different tools are named 'clock'"):
        as_agent(ScriptedClient(), tools=[clock, tool(lambda: "Midnight", name="clock")])
    with pytest.raises(UsageError, match="is not a tool"):
        as_agent(ScriptedClient(), tools=["clock"])


@pytest.mark.parametrize(
    ("given", "wanted"), [({"options": {"seed": 1}}, "ChatOptions"), ({"session": "a"}, "Session")]
)
async def test_options_and_sessions_of_the_wrong_type_are_refused(given, wanted):
    with pytest.raises(UsageError, match=wanted):
        await as_agent(ScriptedClient("Ok")).run("Hi", **given)


@pytest.mark.parametrize("names", [("営業", "修理"), ("Café", "Cafè"), ("x" * 70 + "1", "x" * 70 + "2")])
async def test_agents_with_any_distinct_names_are_distinct_tools(names):
    first, second = (as_agent(ScriptedClient(f"From {name}"), name=name, description="Helps.") for name in names)
    model = ScriptedClient(call(second.as_tool().name, task="Go"), "Done")
    await as_agent(model, tools=[first.as_tool(), second.as_tool()]).run("Go")
    assert model.requests[1].messages[-1].tool_results[0].content == f"From {names[1]}"


def test_a_model_sees_the_name_that_an_agents_tool_cannot_show():
    sales = as_agent(ScriptedClient(), name="営業", description="Sells.")
    assert sales.as_tool().spec.description == "Ask 営業. Sells."
