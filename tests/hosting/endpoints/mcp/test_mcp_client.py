"""The official MCP client against a served host."""

import asyncio
import logging
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx2
import jwt
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.auth.utils import extract_resource_metadata_from_www_auth
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.auth import ProtectedResourceMetadata
from mcp.shared.exceptions import MCPError
from mcp_types import ElicitResult
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.routing import Mount

from roundel import Agent, Citation, Media, Message, Response, ToolContext, as_agent, tool
from roundel.hosting import ApiKeys, Caller, Host, Jwt, Limits
from roundel.stores import MemoryStore
from roundel.testing import ScriptedClient, call
from roundel.workflows import workflow
from tests.cli.conftest import Cli
from tests.support.serving import serve, until

ADA = Caller("ada", "acme")
SUE = Caller("sue", "acme", scopes={"refunds:approve", "roundel:threads:write"})
KEYS = ApiKeys({"ada": ADA, "bo": Caller("bo", "globex")})
YES = ElicitResult(action="accept", content={"approve": True})
RETURNS = Citation("Returns", "https://acme.example/returns", "returns", "Within 30 days.", page=3, opaque="secret")
FILES = [Media("image", "image/png", "cG5n"), Media("document", "application/pdf", "cGRm", name="a b.pdf")]
NOISY = """
from app import agent

async def log(request, emit, call_next):
    print("called")
    return await call_next(request, emit)

print("imported")
agent = agent.use(log)
"""

pytestmark = pytest.mark.filterwarnings("error")
both_eras = pytest.mark.parametrize("mode", ["auto", "legacy"])


@pytest.fixture(autouse=True)
def _nothing_warns(caplog):
    yield
    warned = [each for each in caplog.get_records("call") if each.levelno >= logging.WARNING]
    assert [each.getMessage() for each in warned if "upstream-secret" not in each.getMessage()] == []


class Desk:
    """Its model calls the tool that the user names, and otherwise repeats all that the user has said."""

    def __init__(self):
        self.ran = []
        self.go_on = asyncio.Event()
        self.was_cancelled = False

        async def lookup(ctx: ToolContext):
            ctx.progress("Searching")
            try:
                await self.go_on.wait()
            except asyncio.CancelledError:
                self.was_cancelled = True
                raise
            return "shipped"

        async def refund(amount: int = 5):
            self.ran.append("refund")
            return "refunded"

        async def export(ctx: ToolContext):
            self.later = ctx.defer("It has started.")
            return self.later

        tools = [lookup, export, tool(refund, approval=True), tool(refund, name="big", approver="refunds:approve")]
        self.agent = as_agent(ScriptedClient(otherwise=self.reply), name="desk", description="Orders.", tools=tools)

    def reply(self, request):
        last = request.messages[-1]
        if last.role == "tool":
            return f"Result: {last.tool_results[0].content}"
        if last.event:
            return "It is done."
        if last.text == "fail":
            return RuntimeError("upstream-secret")
        if last.text == "draw":
            return Response([Message("assistant", FILES)])
        if last.text == "cite":
            return Response([Message("assistant", "30 days.", citations=(RETURNS,))])
        if last.text in ("lookup", "refund", "big", "export"):
            return call(last.text)
        return " ".join(each.text for each in request.messages if each.role == "user" and not each.event)

    def host(self, **options):
        host = Host(**{"auth": KEYS, "store": MemoryStore()} | options)
        host.map_mcp("/mcp", self.agent)
        return host


@pytest.fixture
def desk():
    return Desk()


@asynccontextmanager
async def client_of(url, key="ada", answer=None, asked=None, **options):
    async def elicit(context, params):
        if asked is not None:
            asked.append(params)
        return answer(params) if callable(answer) else answer

    headers = {"authorization": f"Bearer {key}"}
    async with httpx2.AsyncClient(headers=headers, verify=False, trust_env=False, timeout=60) as http:
        transport = streamable_http_client(f"{url}/mcp", http_client=http)
        async with Client(transport, elicitation_callback=elicit if answer else None, **options) as client:
            yield client


@asynccontextmanager
async def connect(host, **options):
    async with serve(host) as url, client_of(url, **options) as client:
        yield client


async def say(client, message=None, thread="t", **options):
    arguments = {"thread_id": thread} | ({"message": message} if message else {})
    return (await client.call_tool("desk", arguments, **options)).structured_content


@both_eras
async def test_a_thread_goes_on_by_its_id_and_only_for_its_owner(desk, mode):
    async with serve(desk.host()) as url, client_of(url, mode=mode) as ada, client_of(url, "bo", mode=mode) as bo:
        [listed] = (await ada.list_tools()).tools
        assert (listed.name, listed.description) == ("desk", "Orders.")
        first = await ada.call_tool("desk", {"message": "one"})
        thread = first.structured_content["thread_id"]
        assert [block.text for block in first.content] == ["one", f"thread_id: {thread}"]
        assert await say(ada, "two", thread) == {"thread_id": thread, "status": "finished", "text": "one two"}
        assert (await say(bo, thread=thread))["error"] == "thread_not_found"
        assert (await say(bo, "three", thread))["text"] == "three"


@both_eras
async def test_a_tool_reports_progress_while_it_runs(desk, mode):
    async def on_progress(progress, total, message):
        if message == "Searching":
            desk.go_on.set()

    async with connect(desk.host(), mode=mode) as client:
        assert (await say(client, "lookup", progress_callback=on_progress))["text"] == "Result: shipped"


@both_eras
async def test_cancelling_the_call_stops_the_run_and_the_thread_goes_on(desk, mode):
    host = desk.host()
    searching = asyncio.Event()

    async def on_progress(progress, total, message):
        if message == "Searching":
            searching.set()

    async with connect(host, mode=mode) as client:
        calling = asyncio.create_task(say(client, "lookup", progress_callback=on_progress))
        await searching.wait()
        calling.cancel()
        await until(lambda: desk.was_cancelled, 5)
        assert (await say(client, "again"))["text"] == "lookup again"
        assert [run.status async for run in host.runs.list(user="ada")] == ["finished", "cancelled"]


async def test_an_old_clients_cancellation_works_on_another_worker_and_only_for_its_own_call(desk, tmp_path):
    store = f"sqlite:///{tmp_path}/store.db"
    host = desk.host(store=store)

    async def post(url, key, session, **message):
        headers = {"authorization": f"Bearer {key}", "accept": "application/json, text/event-stream"}
        body = {"jsonrpc": "2.0", **message}
        return await http.post(f"{url}/mcp", json=body, headers=headers | {"mcp-session-id": session})

    async def start(session):
        params = {"name": "desk", "arguments": {"message": "lookup", "thread_id": session}}
        calling = asyncio.create_task(post(first, "ada", session, id=1, method="tools/call", params=params))
        while not [run async for run in host.runs.list(thread=session)]:
            await asyncio.sleep(0.01)
        return calling

    async with (
        serve(host) as first,
        serve(desk.host(store=store)) as second,
        httpx2.AsyncClient(verify=False, trust_env=False, timeout=60) as http,
    ):
        kept = await start("kept")
        cancelled = await start("cancelled")
        for key, session in [("bo", "kept"), ("ada", "cancelled")]:
            await post(second, key, session, method="notifications/cancelled", params={"requestId": 1})
        assert '"stopped"' in (await cancelled).text
        desk.go_on.set()
        assert "Result: shipped" in (await kept).text


async def test_a_detached_run_goes_on_with_its_services_and_can_be_read(desk):
    host = Host(auth=KEYS, store=MemoryStore())
    closed = []

    @host.agent("desk", lifetime="scoped")
    async def build() -> AsyncIterator[Agent]:
        yield desk.agent
        closed.append(True)

    host.map_mcp("/mcp", "desk", on_disconnect="continue")
    async with connect(host) as client:

        async def leave(progress, total, message):
            calling.cancel()

        calling = asyncio.create_task(say(client, "lookup", progress_callback=leave))
        await asyncio.wait([calling])
        assert (await say(client))["status"] == "waiting"
        assert (await say(client, "hurry"))["error"] == "thread_busy"
        closed.clear()
        desk.go_on.set()
        await until(lambda: closed)
        await until(lambda: not host.runtime.open_runs.places)
        assert (await say(client))["text"] == "Result: shipped"


async def test_an_approval_survives_a_restart_and_a_second_answer_runs_nothing(desk, tmp_path):
    store = f"sqlite:///{tmp_path}/store.db"
    arguments = {"message": "refund"}
    async with connect(desk.host(store=store), answer=YES) as client:
        paused = await client.session.call_tool("desk", arguments, allow_input_required=True)
    [(id, question)] = paused.input_requests.items()
    assert question.params.message == "Allow refund with {}?"
    assert desk.ran == []
    answer = {"input_responses": {id: YES}, "request_state": paused.request_state}
    host = desk.host(store=store)
    async with serve(host) as url, client_of(url, answer=YES) as ada, client_of(url, "bo", answer=YES) as bo:
        assert (await bo.call_tool("desk", arguments, **answer)).structured_content["error"] == "approval_not_found"
        assert desk.ran == []
        for _ in range(2):
            assert (await ada.call_tool("desk", arguments, **answer)).content[0].text == "Result: refunded"
        saved = await host.thread("desk", paused.request_state, owner=ADA).read()
    assert desk.ran == ["refund"]
    assert [each.text for each in saved.messages if each.role == "user"] == ["refund"]


@pytest.mark.parametrize("content", [{"approve": False}, {"approve": "true"}, {}, "decline"])
async def test_only_a_ticked_box_is_a_yes(desk, content):
    answer = ElicitResult(action=content) if content == "decline" else ElicitResult(action="accept", content=content)
    async with connect(desk.host(), answer=answer) as client:
        assert (await say(client, "refund"))["status"] == "finished"
    assert desk.ran == []


async def test_a_dismissed_question_stays_open_and_is_asked_again(desk):
    answers = [YES, ElicitResult(action="cancel")]
    async with connect(desk.host(), answer=lambda _: answers.pop()) as client:
        assert (await say(client, "refund"))["status"] == "paused"
        assert desk.ran == []
        assert (await say(client))["text"] == "Result: refunded"


@pytest.mark.parametrize("options", [{}, {"mode": "legacy", "answer": YES}], ids=["no elicitation", "old protocol"])
async def test_a_client_that_cannot_be_asked_is_told_so(desk, options):
    async with connect(desk.host(), **options) as client:
        result = await client.call_tool("desk", {"message": "refund"})
    assert result.is_error
    assert "The call to refund needs approval, so it was not run. This client cannot ask" in result.content[0].text
    assert desk.ran == []


async def test_a_workflows_questions_are_forms():
    class Address(BaseModel):
        street: str
        number: int

    @workflow
    async def desk(flow):
        answers = [await flow.ask("Name?"), await flow.ask("Where?", Address), await flow.ask("Which?", list[int])]
        return repr([*answers, await flow.confirm("Sure?")])

    forms = {"Name?": {"value": "Ada"}, "Where?": {"street": "High", "number": 7}, "Which?": {"json": "[1, 2]"}}
    forms["Sure?"] = {"approve": True}

    def fill(params):
        assert params.requested_schema["properties"].keys() == forms[params.message].keys()
        return ElicitResult(action="accept", content=forms[params.message])

    host = Host(auth=KEYS, store=MemoryStore())
    host.map_mcp("/mcp", desk)
    async with connect(host, answer=fill) as client:
        assert (await say(client, "Go"))["text"] == "['Ada', Address(street='High', number=7), [1, 2], True]"


@both_eras
async def test_failures_and_bad_calls_are_told_without_internals(desk, mode):
    async with connect(desk.host(), mode=mode) as client:
        failed = await client.call_tool("desk", {"message": "fail", "thread_id": "t"})
        assert failed.is_error
        assert "upstream-secret" not in repr(failed)
        assert (await say(client, "again"))["text"] == "fail again"
        for arguments, told in [
            ({"message": " "}, "Give a message"),
            ({"message": 5}, "$.message"),
            ({"task": "Hi"}, "unknown field `task`"),
            ({"message": "Hi", "thread_id": "a" * 300}, "thread_id must have 1 to 256"),
        ]:
            result = await client.call_tool("desk", arguments)
            assert result.is_error
            assert told in result.content[0].text
        with pytest.raises(MCPError, match="no such tool"):
            await client.call_tool("other", {"message": "Hi"})


@pytest.mark.parametrize("name", ["big", "export"])
async def test_what_waits_for_others_is_read_later_or_comes_with_the_next_answer(desk, name):
    host = desk.host()
    asked = []
    async with connect(host, answer=YES, asked=asked) as client:
        assert (await say(client, name))["status"] == "waiting"
        assert (await say(client))["status"] == "waiting"
        if name == "big":
            [approval] = [each async for each in host.approvals.list(by=SUE)]
            own = {"input_responses": {approval.id: YES}, "request_state": "t"}
            assert (await say(client, name, **own))["error"] == "approval_not_found"
            run = await host.approvals.decide(approval.approve(), by=SUE)
        else:
            run = await host.runs.complete(desk.later.id, "ready")
        await run.response()
        read = await say(client)
        assert read["status"] == "finished"
        assert read["text"].endswith("It is done.")
        assert (await say(client, "refund"))["earlier"] == ["It is done."]
        assert "earlier" not in await say(client, "thanks")
    assert [each.message for each in asked] == ["Allow refund with {}?"]


async def test_a_person_who_takes_over_is_heard(desk):
    host = desk.host()
    async with connect(host) as client:
        await say(client, "one")
        thread = host.thread("desk", "t", owner=ADA)
        await thread.take_over(by=SUE, name="Sue")
        stored = await say(client, "two")
        assert (stored["status"], stored["text"], stored["notices"][0]["code"]) == ("waiting", "", "taken_over")
        await thread.say("Hello.", by=SUE)
        assert (await say(client))["text"] == "Sue: Hello."
        await thread.hand_back(by=SUE)
        result = await client.call_tool("desk", {"message": "three", "thread_id": "t"})
    assert [block.text for block in result.content[:2]] == [
        "Said since your last message: Sue: Hello.",
        "one two three",
    ]


async def test_citations_are_in_the_text_and_in_the_data(desk):
    async with connect(desk.host()) as client:
        result = await client.call_tool("desk", {"message": "cite"})
    assert result.content[1].text.startswith("Source: Returns, page 3, https://acme.example/returns\n")
    assert result.structured_content["citations"][0]["quote"] == "Within 30 days."
    assert "secret" not in repr(result)


async def test_an_answers_files_are_content(desk):
    async with connect(desk.host()) as client:
        _, image, document = (await client.call_tool("desk", {"message": "draw"})).content
    assert (image.mime_type, image.data) == ("image/png", "cG5n")
    assert (document.resource.uri, document.resource.blob) == ("attachment:a%20b.pdf", "cGRm")


async def test_with_no_agent_named_each_that_the_caller_may_use_is_a_tool():
    host = Host(auth=KEYS, store=MemoryStore())
    for name in ("a b", "a_b", "営業"):
        host.agent(name)(lambda name=name: as_agent(ScriptedClient(name)))
    host.agent("staff", authorize=lambda ctx: False)(lambda: as_agent(ScriptedClient()))
    host.map_mcp("/mcp")
    async with connect(host) as client:
        tools = (await client.list_tools()).tools
        results = [await client.call_tool(each.name, {"message": "Hi"}) for each in tools]
        assert [each.content[0].text for each in results] == ["a b", "a_b", "営業"]
        with pytest.raises(MCPError, match="may not use"):
            await client.call_tool("staff", {"message": "Hi"})


async def test_the_hosts_limits_hold_and_the_client_shows_why(desk):
    async with connect(desk.host(limits=Limits(body_bytes=2000))) as client:
        with pytest.raises(MCPError, match="body_bytes"):
            await say(client, "a" * 3000)


async def test_what_a_call_reads_of_a_thread_counts_as_bytes_in_flight(desk):
    host = desk.host(limits=Limits(bytes_per_caller=200_000))
    async with connect(host) as client, asyncio.TaskGroup() as tasks:
        for thread in ("t", "u"):
            await say(client, "a" * 70_000, thread)
        tasks.create_task(say(client, "lookup"))
        await until(lambda: len(desk.agent.client.requests) == 3)
        refused = [await say(client, message, "u") for message in ("Hi", None)]
        assert (await say(client, "Hi", "small"))["text"] == "Hi"
        desk.go_on.set()
    assert [each.get("error") for each in refused] == ["too_much_data"] * 2


async def test_a_client_with_no_token_is_led_to_the_issuer(desk):
    secret = "s" * 32
    issuer = "https://login.acme.example/"
    host = desk.host(auth=Jwt(secret, issuer=issuer, audience="desk", algorithms=["HS256"]))
    app = Starlette(routes=[Mount("/api", host), Mount("", host)], lifespan=host.lifespan)
    async with serve(app) as url, httpx2.AsyncClient(verify=False, trust_env=False) as http:
        refused = await http.post(f"{url}/api/mcp", json={})
        assert refused.status_code == 401
        document = await http.get(extract_resource_metadata_from_www_auth(refused))
        metadata = ProtectedResourceMetadata.model_validate_json(document.content)
        assert str(metadata.resource) == f"{url}/api/mcp"
        assert list(map(str, metadata.authorization_servers)) == [issuer]
        assert (await http.get(f"{url}/.well-known/oauth-protected-resource/mcp")).json()["resource"] == f"{url}/mcp"
        token = jwt.encode({"sub": "ada", "iss": issuer, "aud": "desk", "exp": time.time() + 600}, secret)
        async with client_of(f"{url}/api", token) as client:
            assert (await say(client, "Hi"))["text"] == "Hi"


async def test_a_desktop_client_of_either_era_runs_an_agent_over_stdio(tmp_path):
    cli = Cli(tmp_path)
    cli.write("noisy.py", NOISY)
    arguments = ["-m", "roundel", "serve", "noisy:agent", "--mcp-stdio"]
    command = StdioServerParameters(command=sys.executable, args=arguments, cwd=tmp_path, env=cli.env)

    async def approve(context, params):
        return YES

    for mode in ("legacy", "auto"):
        async with Client(command, mode=mode, elicitation_callback=approve) as client:
            assert (await client.call_tool("echo", {"message": "pay", "thread_id": "t"})).content[0].text == "Paid 5."
            counted = await client.call_tool("echo", {"message": "Hi", "thread_id": "t"})
    assert counted.content[0].text == "11: Hi"
