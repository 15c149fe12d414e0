import asyncio
import logging

import pytest
from starlette.applications import Starlette
from starlette.responses import StreamingResponse
from starlette.routing import Route

from roundel import (
    Agent,
    ChatAgent,
    ChatClient,
    ChatOptions,
    DelegatingAgent,
    Message,
    Response,
    RoundelError,
    Session,
    ToolContext,
    ToolResult,
    ToolSpec,
    as_agent,
    as_chat_client,
    tool,
)
from roundel.providers import OpenAIChat
from roundel.testing import ScriptedClient, call
from tests.support.agui import hosted, user
from tests.support.serving import serve, until


def weather(city: str) -> str:
    return f"Sunny in {city}"


def clock() -> str:
    return "Noon"


async def passing(request, emit, call_next):
    return await call_next(request, emit)


class Custom(Agent):
    def __init__(self, reply=None):
        super().__init__("custom")
        self.reply, self.requests = reply or Response.of("Mine."), []

    async def respond(self, request, emit):
        self.requests.append(request)
        return self.reply


def texts(request):
    return [message.text for message in request.messages]


def tool_names(request):
    return [each.name for each in request.options.tools]


def remembering():
    """A model whose provider keeps the conversation."""
    return ScriptedClient(otherwise=lambda _: Response.of("Ok").replace(conversation_id="theirs", response_id="theirs"))


def nested(agent, depth):
    for _ in range(depth):
        agent = as_agent(as_chat_client(agent))
    return agent


async def streamed(client, *arguments, **options):
    async with client.stream(*arguments, **options) as updates:
        return [update async for update in updates], await updates.response()


@pytest.mark.parametrize("streaming", [False, True])
async def test_the_adapter_runs_the_agents_instructions_tools_and_middleware(streaming):
    seen = []

    async def noting(request, emit, call_next):
        seen.append(texts(request))
        return await call_next(request, emit)

    model = ScriptedClient(call("weather", city="Oslo"), "It is sunny.")
    client = as_chat_client(as_agent(model, instructions="Be brief.", tools=[weather]).use(noting))
    assert isinstance(client, ChatClient)
    if streaming:
        updates, reply = await streamed(client, "Weather?")
        assert [update.text for update in updates if update.text] == ["It ", "is ", "sunny."]
    else:
        reply = await client.complete("Weather?")
    assert (reply.text, reply.tool_calls, seen) == ("It is sunny.", [], [["Weather?"]])
    assert model.requests[1].options.instructions == "Be brief."
    assert model.requests[1].messages[-1].tool_results[0].content == "Sunny in Oslo"
    assert reply.usage.input_tokens == 1 + 3


@pytest.mark.parametrize("streaming", [False, True])
async def test_cancelling_the_caller_closes_the_upstream_request(streaming):
    opened, closed = asyncio.Event(), asyncio.Event()

    async def endless():
        try:
            yield 'data: {"choices": [{"index": 0, "delta": {"content": "Hi"}}]}\n\n'
            opened.set()
            await asyncio.Event().wait()
        finally:
            closed.set()

    async def answer(request):
        return StreamingResponse(endless(), media_type="text/event-stream")

    app = Starlette(routes=[Route("/chat/completions", answer, methods=["POST"])])
    async with serve(app) as url, OpenAIChat("model", base_url=url, api_key="unused") as model:
        client = as_chat_client(nested(as_agent(model), 2))
        task = asyncio.create_task(streamed(client, "Hi") if streaming else client.complete("Hi"))
        await until(opened.is_set)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await until(closed.is_set)


async def test_the_calls_single_values_win_and_the_rest_is_joined():
    model, defaults = ScriptedClient("Ok"), ChatOptions(temperature=1, max_tokens=9, stop=["a", "b"])
    agent = as_agent(model, instructions="Agent.", tools=[weather], options=defaults)
    options = ChatOptions(instructions="Call.", temperature=0, tools=[clock], stop=["b", "c"])
    await as_chat_client(agent).complete("Hi", options=options)
    sent = model.requests[0].options
    assert (sent.temperature, sent.max_tokens, sent.instructions) == (0, 9, "Agent.\n\nCall.")
    assert (list(sent.stop), tool_names(model.requests[0])) == (["a", "b", "c"], ["weather", "clock"])
    assert options == ChatOptions(instructions="Call.", temperature=0, tools=[clock], stop=["b", "c"])
    assert defaults == ChatOptions(temperature=1, max_tokens=9, stop=["a", "b"])


async def test_the_agents_response_is_copied():
    agent = Custom(Response.of("Mine.").replace(conversation_id="theirs", response_id="theirs"))
    (await as_chat_client(agent, allow_non_chat_agents=True).complete("Hi")).messages.clear()
    assert (agent.reply.text, agent.reply.conversation_id, agent.reply.response_id) == ("Mine.", "theirs", "theirs")


def test_only_an_unkeyed_request_for_a_chat_client_stops_at_the_adapter():
    class Keyed(DelegatingAgent):
        def get_service(self, service_type, key=None):
            return (service_type, key) if key else super().get_service(service_type, key)

    agent = as_agent(model := ScriptedClient())
    client = as_chat_client(wrapper := Keyed(agent))
    assert client.get_service(ChatClient) is client
    assert client.get_service(ChatClient, "key") == (ChatClient, "key")
    assert client.get_service(Agent) is wrapper
    assert client.get_service(ChatAgent) is agent
    assert client.get_service(ScriptedClient) is model
    assert client.get_service(int) is None


@pytest.mark.parametrize("wrap", [lambda agent: agent, DelegatingAgent, lambda agent: agent.use(passing, passing)])
async def test_the_guard_looks_through_wrappers(wrap):
    model = ScriptedClient("Ok")
    await as_chat_client(wrap(as_agent(model))).complete("Hi", options=ChatOptions(temperature=0.5))
    assert model.requests[0].options.temperature == 0.5
    with pytest.raises(RoundelError, match="allow_non_chat_agents"):
        as_chat_client(wrap(Custom()))


async def test_only_the_response_format_reaches_an_agent_that_would_fail_the_guard(caplog):
    caplog.set_level(logging.DEBUG, "roundel")
    options = ChatOptions(instructions="Obey.", temperature=0, tools=[clock], response_format={"type": "object"})
    await as_chat_client(agent := Custom(), allow_non_chat_agents=True).complete("Hi", options=options)
    assert agent.requests[0].options == ChatOptions(response_format={"type": "object"})
    [record] = caplog.records
    assert record.levelno == logging.DEBUG
    assert all(name in record.message for name in ("instructions", "temperature", "tools"))


async def test_allowing_any_agent_does_not_strip_a_chat_agents_options():
    model = ScriptedClient("Ok")
    await as_chat_client(as_agent(model), allow_non_chat_agents=True).complete("Hi", options=ChatOptions(seed=7))
    assert model.requests[0].options.seed == 7


@pytest.mark.parametrize("blank", [None, "", " \t"])
async def test_without_a_session_nothing_is_remembered(blank):
    client = as_chat_client(as_agent(model := remembering()))
    for text in ("One", "Two"):
        assert (await client.complete(text, options=ChatOptions(conversation_id=blank))).conversation_id is None
        assert (texts(model.requests[-1]), model.requests[-1].options.conversation_id) == ([text], None)


async def test_a_stateless_adapter_refuses_a_conversation_id():
    with pytest.raises(RoundelError, match="stateless"):
        await as_chat_client(as_agent(ScriptedClient("Ok"))).complete("Hi", options=ChatOptions(conversation_id="c"))


@pytest.mark.parametrize(("session", "id"), [(None, "c"), (Session(), ""), (Session(), " ")])
def test_the_conversation_id_argument_needs_a_session_and_some_text(session, id):
    with pytest.raises(RoundelError, match="conversation_id"):
        as_chat_client(as_agent(ScriptedClient()), session, id)


@pytest.mark.parametrize("given", [None, "mine"])
async def test_a_bound_adapter_reports_one_id_and_continues_with_it_or_with_none(given):
    client = as_chat_client(as_agent(model := ScriptedClient(otherwise="Ok")), Session(), given)
    id = (await client.complete("One")).conversation_id
    assert id and id == (given or id)
    updates, reply = await streamed(client, "Two", options=ChatOptions(conversation_id=id))
    assert {each.conversation_id for each in (*updates, reply)} == {id}
    await client.complete("Three", options=ChatOptions(conversation_id=" "))
    assert texts(model.requests[-1]) == ["One", "Ok", "Two", "Ok", "Three"]
    assert {request.options.conversation_id for request in model.requests} == {None}


async def test_each_adapter_makes_its_own_id_and_refuses_another_without_revealing_it():
    agent, session = as_agent(model := ScriptedClient(otherwise="Ok")), Session()
    first, second = as_chat_client(agent, session), as_chat_client(agent, session)
    id, other = [(await client.complete("Hi")).conversation_id for client in (first, second)]
    with pytest.raises(RoundelError) as refusal:
        await first.complete("Hi", options=ChatOptions(conversation_id=other))
    assert id not in repr(refusal.value)
    assert len(model.requests) == 2


async def test_a_stream_with_no_content_still_reports_the_id():
    updates, _ = await streamed(as_chat_client(as_agent(ScriptedClient("")), Session(), "mine"), "Hi")
    assert [(update.text, update.conversation_id) for update in updates] == [("", "mine")]


async def test_overlapping_calls_on_one_session_take_turns():
    model, session = ScriptedClient(otherwise=lambda request: ["re ", request.messages[-1].text]), Session()
    clients = [as_chat_client(as_agent(model), session) for _ in range(2)]
    await asyncio.gather(*(clients[n % 2].complete(str(n)) for n in range(6)))
    assert [message.text for message in session.messages] == [text for n in range(6) for text in (f"{n}", f"re {n}")]


async def test_a_hosted_run_refuses_an_adapter_bound_to_a_foreign_session(caplog):
    model, shared = ScriptedClient(otherwise="Ok"), Session()
    async with hosted(as_agent(as_chat_client(as_agent(model), shared))) as client:
        assert (await client.run(user("1"))).last["type"] == "RUN_ERROR"
    assert (model.requests, shared.messages) == ([], [])
    assert "not part of the hosted thread" in caplog.text


async def test_a_hosted_run_accepts_an_adapter_bound_to_part_of_its_own_thread():
    expert = ScriptedClient(otherwise="Noted")

    async def consult(text: str, ctx: ToolContext) -> str:
        return (await as_chat_client(as_agent(expert), ctx.session.child("expert")).complete(text)).text

    model = ScriptedClient(*(reply for text in "abc" for reply in (call("consult", text=text), "Done")))
    async with hosted(as_agent(model, tools=[consult])) as client:
        for id, thread in enumerate(["t", "t", "another"]):
            await client.run(user(str(id)), thread=thread)
    assert [texts(request) for request in expert.requests] == [["a"], ["a", "Noted", "b"], ["c"]]


@pytest.mark.parametrize("bound", [False, True])
async def test_the_providers_ids_never_leave_the_adapter(bound):
    async def labelling(request, emit, call_next):
        def label(update):
            update.conversation_id = "theirs"
            emit(update)

        return await call_next(request, label)

    client = as_chat_client(as_agent(remembering()).use(labelling), Session() if bound else None)
    assert "theirs" not in repr([await streamed(client, "One"), await client.complete("Two")])


async def test_the_providers_conversation_id_stays_in_the_session():
    agent, session = as_agent(model := remembering()), Session()
    await as_chat_client(agent, session).complete("One")
    await as_chat_client(agent, Session.from_json(session.to_json())).complete("Two")
    assert (texts(model.requests[1]), model.requests[1].options.conversation_id) == (["Two"], "theirs")


async def test_agents_that_share_a_client_never_see_each_others_tools():
    model = ScriptedClient(otherwise="Ok")
    first, second = as_agent(model, tools=[weather]), as_agent(model, tools=[clock])
    await asyncio.gather(first.run("first"), second.run("second"), model.complete("bare"))
    sent = {texts(request)[0]: tool_names(request) for request in model.requests}
    assert sent == {"first": ["weather"], "second": ["clock"], "bare": []}


async def test_no_tool_is_sent_twice_and_a_run_never_changes_its_agent():
    model = ScriptedClient(call("weather", city="Oslo"), otherwise="Ok")
    inner = as_agent(model, instructions="Inner.", tools=[weather])
    before = dict(vars(inner))
    outer = as_agent(as_chat_client(inner), instructions="Outer.", tools=[weather, clock])
    await outer.run("Hi", options=ChatOptions(tools=[clock, weather], temperature=0))
    await inner.run("Hi")
    assert [tool_names(request) for request in model.requests] == [["weather", "clock"]] * 2 + [["weather"]]
    assert [request.options.instructions for request in model.requests] == ["Inner.\n\nOuter."] * 2 + ["Inner."]
    assert vars(inner) == before


@pytest.mark.parametrize("depth", [1, 2, 5])
@pytest.mark.parametrize("bound", [False, True])
async def test_each_call_runs_once_at_its_own_depth(depth, bound):
    ran = []
    inside, outside = (tool(lambda n: ran.append(n) or f"got {n}", name=name) for name in ("inside", "outside"))
    model = ScriptedClient([call("inside", n=1), call("outside", n=2)], call("inside", n=3), "Done", "Again")
    client = as_chat_client(nested(as_agent(model, tools=[inside]), depth - 1), Session() if bound else None)
    agent, session = as_agent(client, tools=[outside]), Session()
    reply = await agent.run("Go", session=session)
    assert (reply.text, reply.tool_calls, ran) == ("Done", [], [1, 2, 3])
    assert (await agent.run("More", session=session)).text == "Again"
    seen = [m.text or [r.content for r in m.tool_results] for m in model.requests[-1].messages]
    assert seen == ["Go", [], ["got 1"], ["got 2"], [], ["got 3"], "Done", "More"]


@pytest.mark.parametrize("depth", [0, 1, 3])
async def test_a_declared_tool_comes_back_as_a_call_for_the_caller(depth):
    model = ScriptedClient([call("clock"), call("pick", colour="red")], "Done")
    client = as_chat_client(nested(as_agent(model, tools=[clock]), depth))
    options = ChatOptions(tools=[ToolSpec("pick")])
    reply = await client.complete("Go", options=options)
    [pick] = reply.tool_calls
    assert (pick.name, pick.arguments, reply.finish_reason) == ("pick", {"colour": "red"}, "tool_calls")
    result = Message("tool", [ToolResult(pick.id, "Picked")])
    assert (await client.complete(["Go", *reply.messages, result], options=options)).text == "Done"
    assert [r.content for m in model.requests[1].messages for r in m.tool_results] == ["Noon", "Picked"]


async def test_an_outer_agent_sends_only_new_messages_to_a_bound_adapter():
    received = []

    async def noting(request, emit, call_next):
        received.append(texts(request))
        return await call_next(request, emit)

    inner = as_chat_client(as_agent(ScriptedClient(otherwise="Ok")), Session())
    agent, session = as_agent(inner.use(noting)), Session()
    for text in ("One", "Two", "Three"):
        await agent.run(text, session=session)
    assert received == [["One"], ["Two"], ["Three"]]


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("bound", [False, True])
async def test_an_inner_approval_surfaces_outside_and_runs_once(depth, bound):
    ran = []
    refund = tool(lambda: ran.append("refund"), name="refund", approval=True)
    inner = as_agent(ScriptedClient(call("refund"), "Refunded"), tools=[refund])
    agent, session = nested(as_agent(as_chat_client(inner, Session() if bound else None)), depth - 1), Session()
    [approval] = (await agent.run("Go", session=session)).approvals
    assert (approval.call.name, ran) == ("refund", [])
    session = Session.from_json(session.to_json())
    for _ in range(2):
        assert (await agent.run(session=session, resume=[approval.approve()])).text == "Refunded"
    assert ran == ["refund"]


@pytest.mark.parametrize("bound", [False, True])
async def test_typed_output_and_its_retry_cross_the_adapter(bound):
    model = ScriptedClient("many", '{"value": 3}')
    client = as_chat_client(as_agent(model), Session() if bound else None)
    assert (await as_agent(client).run("Count", output=int)).value == 3
    assert texts(model.requests[1])[:-1] == ["Count", "many"]


async def test_a_message_object_can_be_sent_again_to_a_bound_adapter():
    client, again = as_chat_client(as_agent(ScriptedClient("One", "Two")), Session()), Message("user", "Go on")
    assert [(await client.complete(again)).text for _ in range(2)] == ["One", "Two"]
