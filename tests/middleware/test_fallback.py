import pytest

from roundel import Agent, ChatOptions, Message, Response, Session, as_agent, as_chat_client, tool
from roundel.errors import ProviderError, UsageError
from roundel.middleware import Fallback, Window
from roundel.testing import ScriptedClient, call

DOWN = ProviderError("down", upstream_status=503)


def paying(**settings):
    paid = []

    def pay() -> str:
        paid.append(1)
        return "paid"

    return tool(pay, **settings), paid


async def test_backups_are_tried_in_order_without_the_first_providers_options():
    last = ScriptedClient(Response([Message("assistant", "third")], conversation_id="theirs"))
    options = ChatOptions(model="big", temperature=0, extra_headers={"authorization": "secret"}, extra_body={"a": 1})
    reply = await ScriptedClient(DOWN).use(Fallback(ScriptedClient(DOWN), last)).complete("Hi", options=options)
    assert (reply.text, reply.conversation_id) == ("third", None)
    assert last.requests[0].options == ChatOptions(temperature=0)


async def test_a_backup_gets_the_provider_tools_that_have_a_plain_name_and_no_others():
    backup = ScriptedClient("Found.")
    options = ChatOptions(provider_tools=["web_search", {"type": "mcp", "authorization": "secret"}])
    await ScriptedClient(DOWN).use(Fallback(backup)).complete("Hi", options=options)
    assert backup.requests[0].options.provider_tools == ("web_search",)


async def test_the_last_failure_is_raised_and_other_errors_pass_through():
    with pytest.raises(ProviderError, match="too"):
        await ScriptedClient(DOWN).use(Fallback(ScriptedClient(ProviderError("down too")))).complete("Hi")
    with pytest.raises(KeyError):
        await ScriptedClient(KeyError()).use(Fallback(ScriptedClient("backup"))).complete("Hi")


async def test_text_that_was_seen_is_never_followed_by_a_second_answer():
    client, seen = ScriptedClient(otherwise=["half", DOWN]).use(Fallback(ScriptedClient(otherwise="backup"))), []
    with pytest.raises(ProviderError):
        async with client.stream("Hi") as updates:
            async for update in updates:
                seen.append(update.text)
    assert seen == ["half"]
    assert (await client.complete("Hi")).text == "backup"


@pytest.mark.parametrize("as_client", [False, True])
async def test_a_backup_model_continues_from_the_tools_that_ran(as_client):
    (pay, paid), backup = paying(), ScriptedClient("done")
    agent = as_agent(ScriptedClient(call("pay"), DOWN), instructions="Be exact.", tools=[pay])
    ask = as_chat_client(agent).use(Fallback(backup)).complete if as_client else agent.use(Fallback(backup)).run
    assert ((await ask("Pay")).text, paid) == ("done", [1])
    assert backup.requests[0].messages[-1].tool_results[0].content == "paid"
    assert backup.requests[0].options.instructions == "Be exact."


async def test_a_backup_agent_is_not_tried_after_a_tool_ran():
    async def silent(request, emit, call_next):
        return await call_next(request, lambda update: None)

    (pay, paid), backup = paying(), ScriptedClient(call("pay"), "done")
    agent = as_agent(ScriptedClient(call("pay"), DOWN), tools=[pay]).use(silent)
    with pytest.raises(ProviderError):
        await agent.use(Fallback(as_agent(backup, tools=[pay]))).run("Pay")
    assert (paid, backup.requests) == ([1], [])


async def test_one_agent_as_a_client_stands_in_for_the_whole_of_another():
    backup = ScriptedClient("backup")
    first, second = (
        as_chat_client(as_agent(m, instructions=t)) for m, t in [(ScriptedClient(DOWN), "a"), (backup, "b")]
    )
    assert (await first.use(Fallback(second)).complete("Hi")).text == "backup"
    assert backup.requests[0].options.instructions == "b"


async def test_a_backup_agents_turn_is_stored_once():
    class Sorry(Agent):
        async def respond(self, request, emit):
            return Response.of("backup")

    for backup in (Sorry(), as_agent(ScriptedClient("backup"))):
        session = Session()
        await as_agent(ScriptedClient(DOWN)).use(Fallback(backup)).run("Hi", session=session)
        assert [message.text for message in session.messages] == ["Hi", "backup"]


async def test_a_held_conversation_does_not_move_to_a_backup_that_lacks_its_history():
    with pytest.raises(ProviderError):
        client = ScriptedClient(DOWN).use(Fallback(ScriptedClient("backup")))
        await client.complete("And then?", options=ChatOptions(conversation_id="c"))


async def test_a_subagent_does_not_use_its_callers_backup():
    backup, helper = ScriptedClient(otherwise="backup"), as_agent(ScriptedClient(DOWN), name="helper")
    agent = as_agent(ScriptedClient(call("helper", task="x"), "done"), tools=[helper.as_tool()])
    assert ((await agent.use(Fallback(backup)).run("Hi")).text, backup.requests) == ("done", [])


async def test_a_backup_meets_the_agents_inner_middleware():
    backup = ScriptedClient("backup")
    await as_agent(ScriptedClient(DOWN)).use(Fallback(backup), Window(50)).run(["old " * 100, "new"])
    assert [message.text for message in backup.requests[0].messages] == ["new"]


def test_backups_must_be_able_to_stand_in():
    model = ScriptedClient()
    for build in (Fallback, lambda: Fallback([model]), lambda: model.use(Fallback(as_agent(model)))):
        with pytest.raises(UsageError):
            build()
