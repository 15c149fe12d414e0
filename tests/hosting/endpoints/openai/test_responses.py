import asyncio

import openai
import pytest
from pydantic import BaseModel

from roundel import Agent, Approval, Message, Response, SessionKey, as_agent, tool
from roundel.errors import ProviderError, SessionBusyError
from roundel.stores import Changes, Filter, MemoryStore
from roundel.testing import ScriptedClient, call
from tests.support.agui import new_host
from tests.support.openai_endpoint import WEATHER, connect, hosted, said
from tests.support.serving import until

TOOLS = [{"type": "function", **WEATHER}]
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def transcript(request):
    return " ".join(message.text for message in request.messages if message.role == "user")


async def ask(client, input, after=None, stream=False, **parameters):
    parameters |= {"model": "desk", "input": input, "previous_response_id": after and after.id}
    if not stream:
        return await client.responses.create(**parameters)
    events = [event async for event in await client.responses.create(stream=True, **parameters)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    final = events[-1].response
    assert [event.item for event in events if event.type == "response.output_item.done"] == final.output
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == final.output_text
    return final


def answer(response, approve=True, index=-1):
    return [{"type": "mcp_approval_response", "approval_request_id": response.output[index].id, "approve": approve}]


async def stored_bytes(store):
    page = await store.find_sessions(Filter())
    found = [await stored_rows(store, SessionKey(each.isolation, each.agent, each.thread)) for each in page.sessions]
    return [b"".join(row.body for row in rows) for rows in found]


async def stored_rows(store, key):
    tables = ("messages", "values", "approvals", "runs", "blobs")
    return [row for table in tables for row in await store.read(key, table)]


class Desk:
    def __init__(self, *replies, **options):
        self.refunds, self.model = [], ScriptedClient(*replies, **options)
        self.agent = as_agent(
            self.model, name="desk", instructions="Be fair.", tools=[tool(self.refund, approval=True)]
        )

    async def refund(self, order: str) -> str:
        self.refunds.append(order)
        return "refunded"


@both_ways
async def test_a_response_continues_and_reads_back_as_it_was_sent(stream):
    desk, store = Desk(otherwise=transcript), MemoryStore()
    async with hosted(desk.agent, store=store) as client:
        first = await ask(client, "one", stream=stream, instructions="Be brief.", metadata={"a": "b"}, tools=TOOLS)
        second = await ask(client, [*first.output, {"role": "user", "content": "two"}], first, stream)
        assert [await client.responses.retrieve(each.id) for each in (first, second)] == [first, second]
        assert len(await stored_bytes(store)) == 1
    assert said(desk.model.requests[1]) == [("user", "one"), ("assistant", "one"), ("user", "two")]
    assert [request.options.instructions for request in desk.model.requests] == ["Be fair.\n\nBe brief.", "Be fair."]
    assert (second.previous_response_id, second.status, second.usage.total_tokens) == (first.id, "completed", 5)
    assert (first.metadata, first.tools[0].name) == ({"a": "b"}, "weather")


async def test_continuations_of_one_response_do_not_see_each_other_even_in_parallel():
    together = asyncio.Barrier(4)

    async def reply(request):
        if request.messages[-1].text.startswith("p"):
            await together.wait()
        return transcript(request)

    async with hosted(Desk(otherwise=reply).agent) as client:
        root = await ask(client, "root")
        branches = await asyncio.gather(*(ask(client, f"p{n}", root) for n in range(4)))
        assert [(await ask(client, "end", each)).output_text for each in branches] == [
            f"root p{n} end" for n in range(4)
        ]
        assert (await ask(client, "late", root)).output_text == "root late"


async def test_a_response_is_unknown_to_everyone_but_its_owner():
    desk = Desk("Mine")
    async with hosted(desk.agent) as ada:
        mine, bob = await ask(ada, "secret"), ada.with_options(api_key="bob")
        for id in (mine.id, "resp_unknown"):
            for attempt in (bob.responses.retrieve, bob.responses.delete, bob.responses.cancel):
                with pytest.raises(openai.NotFoundError):
                    await attempt(id)
            for store in (True, False):
                with pytest.raises(openai.BadRequestError) as raised:
                    await bob.responses.create(model="desk", input="Hi", previous_response_id=id, store=store)
                assert raised.value.code == "previous_response_not_found"
        assert await ada.responses.retrieve(mine.id) == mine


async def test_store_false_reads_the_past_and_writes_nothing():
    store = MemoryStore()
    async with hosted(Desk(otherwise=transcript).agent, store=store) as client:
        await ask(client, "unkept", store=False)
        assert await stored_bytes(store) == []
        first = await ask(client, "one")
        before = await stored_bytes(store)
        second = await ask(client, "two", first, store=False)
        assert (second.output_text, await stored_bytes(store)) == ("one two", before)
        with pytest.raises(openai.NotFoundError):
            await client.responses.retrieve(second.id)


async def test_deleting_erases_a_response_once_nothing_builds_on_it():
    store = MemoryStore()
    async with hosted(Desk(otherwise="Noted").agent, store=store) as client:
        first = await ask(client, "alpha")
        second = await ask(client, "bravo", first, instructions="bravo")
        third = await ask(client, "charlie", second)
        await client.responses.delete(second.id)
        with pytest.raises(openai.NotFoundError):
            await client.responses.retrieve(second.id)
        with pytest.raises(openai.BadRequestError):
            await ask(client, "more", second)
        assert await client.responses.retrieve(third.id) == third
        await client.responses.delete(third.id)
        [left] = await stored_bytes(store)
        assert [word in left for word in (b"alpha", b"bravo", b"charlie")] == [True, False, False]
        for each in (await ask(client, "delta", first), first):
            await client.responses.delete(each.id)
        assert await stored_bytes(store) == []
        with pytest.raises(openai.NotFoundError):
            await client.responses.delete(first.id)


async def test_a_failure_whose_id_nobody_saw_does_not_keep_a_deleted_response_alive():
    store = MemoryStore()
    async with hosted(Desk("Noted", ProviderError("down")).agent, store=store) as client:
        first = await ask(client, "alpha")
        with pytest.raises(openai.InternalServerError):
            await ask(client, "bravo", first)
        await client.responses.delete(first.id)
        assert await stored_bytes(store) == []


async def test_a_detached_response_can_be_cancelled():
    host = new_host(on_disconnect="continue")
    host.map_openai("/v1", Desk([asyncio.Event()]).agent)
    async with connect(host) as client:
        async with await client.responses.create(model="desk", input="Hi", stream=True) as events:
            id = (await anext(events)).response.id
        assert (await client.responses.retrieve(id)).status == "in_progress"
        await client.responses.cancel(id)
        await until(lambda: not host.runtime.open_runs.places)
        assert (await client.responses.retrieve(id)).status == "cancelled"


async def test_deleting_a_live_response_cancels_it_and_nothing_revives_it():
    store = MemoryStore()
    async with hosted(Desk(["Half ", asyncio.Event()]).agent, store=store) as client:
        events = await client.responses.create(model="desk", input="Hi", stream=True)
        id = (await anext(events)).response.id
        assert (await client.responses.retrieve(id)).status == "in_progress"
        await client.responses.delete(id)
        with pytest.raises(openai.APIError, match="cancelled"):
            [event async for event in events]
        assert await stored_bytes(store) == []


@pytest.mark.parametrize(
    ("detach", "status", "text"), [("false", "cancelled", "Half "), ("true", "completed", "Half done")]
)
async def test_leaving_cancels_unless_detached_and_the_next_turn_works(detach, status, text):
    go, host = asyncio.Event(), new_host()
    host.map_openai("/v1", Desk(["Half ", go, "done"], transcript).agent)
    async with connect(host) as client:
        headers = {"x-roundel-detach": detach}
        async with await client.responses.create(model="desk", input="one", stream=True, extra_headers=headers) as s:
            id = (await anext(s)).response.id
            await anext(event async for event in s if event.type == "response.output_text.delta")
        if detach == "true":
            assert (await client.responses.retrieve(id)).status == "in_progress"
            go.set()
        await until(lambda: not host.runtime.open_runs.places)
        left = await client.responses.retrieve(id)
        assert (left.status, left.output_text) == (status, text)
        assert (await ask(client, "two", left)).output_text == "one two"


@both_ways
async def test_a_tool_loop_works_by_id_twice_and_by_resending_everything(stream):
    desk = Desk(["Checking.", call("weather", city="Oslo")], otherwise=lambda request: said(request)[-1][1])
    async with hosted(desk.agent) as client:
        first = await ask(client, "Weather?", stream=stream, tools=TOOLS)
        asked = first.output[-1]
        assert (asked.type, asked.name, asked.arguments) == ("function_call", "weather", '{"city":"Oslo"}')

        def output(text, id=asked.call_id):
            return {"type": "function_call_output", "call_id": id, "output": text}

        for wrong in ([output("rain", "other")], "Never mind"):
            with pytest.raises(openai.BadRequestError, match="No tool"):
                await ask(client, wrong, first)
        for text in ("rain", "sun"):
            assert (await ask(client, [output(text)], first, stream, tools=TOOLS)).output_text == text
        await ask(client, [{"role": "user", "content": "Weather?"}, *first.output, output("fog")], store=False)
    opening = [("user", "Weather?"), ("assistant", "Checking.")]
    assert [said(r) for r in desk.model.requests[1:]] == [[*opening, ("tool", t)] for t in ("rain", "sun", "fog")]


async def test_parse_and_the_stream_helper():
    class Verdict(BaseModel):
        score: int

    async with hosted(as_agent(ScriptedClient(otherwise='{"score": 4}'))) as client:
        parsed = await client.responses.parse(model="desk", input="Judge", text_format=Verdict)
        async with client.responses.stream(model="desk", input="Judge", text_format=Verdict) as events:
            streamed = await events.get_final_response()
    assert parsed.output_parsed == streamed.output_parsed == Verdict(score=4)


@both_ways
async def test_an_approval_survives_a_restart_and_is_used_once(stream, tmp_path):
    desk, store = Desk(call("refund", order="A1"), "Done", otherwise="Other"), f"sqlite:///{tmp_path}/desk.db"
    async with hosted(desk.agent, store=store) as client:
        paused = await ask(client, "Refund A1", stream=stream)
    [item] = paused.output
    assert (item.type, item.name, item.arguments, desk.refunds) == (
        "mcp_approval_request",
        "refund",
        '{"order":"A1"}',
        [],
    )
    async with hosted(desk.agent, store=store) as client:
        done = await ask(client, answer(paused), paused, stream)
        await ask(client, "Thanks", done)
        assert (done.output_text, await ask(client, answer(paused), paused, stream)) == ("Done", done)
        for after, input, parameters in [
            (paused, [*answer(paused), {"role": "user", "content": "Again"}], {}),
            (paused, answer(paused, False), {}),
            (paused, "Something else", {}),
            (paused, answer(paused), {"store": False}),
            (done, answer(paused), {}),
            (None, answer(paused), {}),
        ]:
            with pytest.raises(openai.BadRequestError):
                await ask(client, input, after, **parameters)
        await client.responses.delete(done.id)
        with pytest.raises(openai.BadRequestError, match="already answered"):
            await ask(client, answer(paused), paused)
    assert desk.refunds == ["A1"]


async def test_approving_many_times_at_once_runs_the_tool_once():
    desk = Desk(call("refund", order="A1"), "Done")
    async with hosted(desk.agent) as client:
        paused = await ask(client, "Refund A1")
        patient = client.with_options(max_retries=10)
        replies = await asyncio.gather(*(ask(patient, answer(paused), paused) for _ in range(6)))
    assert ({reply.output_text for reply in replies}, desk.refunds) == ({"Done"}, ["A1"])


async def test_no_answer_is_not_a_yes_and_a_refusal_reaches_the_model():
    desk = Desk(call("refund", order="A1"), "Then not")
    async with hosted(desk.agent) as client:
        paused = await ask(client, "Refund A1")
        again = await ask(client, "Yes, approved!", paused)
        assert [(each.type, each.arguments) for each in again.output] == [("mcp_approval_request", '{"order":"A1"}')]
        assert len(desk.model.requests) == 1
        await ask(client, [answer(again, False)[0] | {"reason": "Too late"}], again)
    assert desk.refunds == []
    assert "Too late" in str(said(desk.model.requests[1]))


async def test_a_failure_after_an_approved_call_is_taken_up_again_and_other_branches_hear_of_the_call():
    desk = Desk("Hi", call("refund", order="A1"), ProviderError("down"), "Done", "Elsewhere")
    async with hosted(desk.agent) as client:
        root = await ask(client, "Hello")
        paused = await ask(client, "Refund A1", root)
        with pytest.raises(openai.InternalServerError):
            await ask(client, answer(paused), paused)
        assert (await ask(client, answer(paused), paused)).output_text == "Done"
        await ask(client, "Start over", root)
    assert (desk.refunds, said(desk.model.requests[3])[-1]) == (["A1"], ("tool", "refunded"))
    assert "already ran" in transcript(desk.model.requests[4])


async def test_a_pause_that_the_caller_cannot_answer_is_an_error():
    class Asker(Agent):
        async def respond(self, request, emit):
            return Response([], "approval", approvals=[Approval(message="Which?", schema={"type": "string"})])

    desk = Desk(call("refund", order="A1"))
    for agent, store, code in [(desk.agent, False, "approval_required"), (Asker(), True, "input_required")]:
        async with hosted(agent) as client:
            with pytest.raises(openai.BadRequestError) as raised:
                await ask(client, "Go", store=store)
        assert (raised.value.code, desk.refunds) == (code, [])


async def test_a_failed_stream_raises_and_is_stored_as_failed():
    async with hosted(Desk(["Half ", ProviderError("secret")]).agent) as client:
        events = await client.responses.create(model="desk", input="Hi", stream=True)
        id = (await anext(events)).response.id
        with pytest.raises(openai.APIError, match="could not answer"):
            [event async for event in events]
        stored = await client.responses.retrieve(id)
    assert (stored.status, stored.error.code, stored.output) == ("failed", "server_error", [])
    assert "secret" not in stored.to_json()


async def test_a_response_whose_process_died_reads_as_failed_and_can_be_continued():
    before, after = MemoryStore(), MemoryStore()
    desk = Desk([asyncio.Event()], otherwise=transcript)
    async with hosted(desk.agent, store=before) as client:
        events = await client.responses.create(model="desk", input="one", stream=True)
        async with events:
            id = (await anext(events)).response.id
            while b'"one"' not in b"".join(await stored_bytes(before)):
                await asyncio.sleep(0.005)
            [summary] = (await before.find_sessions(Filter())).sessions
            lease = (await before.get_session(SessionKey(summary.isolation, "desk", summary.thread))).lease
            rows = await stored_rows(before, lease.key)
    await after.acquire(lease, 5)
    await after.save(lease, Changes(rows), release=True)
    async with hosted(desk.agent, store=after) as client:
        died = await client.responses.retrieve(id)
        assert died.status == "failed"
        assert [(await ask(client, text, died)).output_text for text in ("two", "three")] == ["one two", "one three"]


@both_ways
async def test_an_answer_that_was_cut_off_is_incomplete(stream):
    async with hosted(Desk(Response([Message("assistant", "Half", cut_short="length")], "length")).agent) as client:
        response = await ask(client, "Hi", stream=stream)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


async def test_an_agent_that_is_no_chat_agent_keeps_its_memory_on_every_branch():
    class Counter(Agent):
        async def respond(self, request, emit):
            request.session.put("name", request.session.get("name") or request.messages[0].text)
            return Response.of(f"{request.session.get('name')} {len(request.session.messages)}")

    async with hosted(Counter()) as client:
        first = await ask(client, "Ada")
        assert [(await ask(client, "Who?", first)).output_text for _ in range(2)] == ["Ada 2", "Ada 2"]


async def test_what_cannot_be_honoured_or_read_is_refused_by_name():
    async with hosted(Desk().agent) as client:
        for param, body in [
            ("background", {"background": True}),
            ("conversation", {"conversation": "conv_1"}),
            ("max_tool_calls", {"max_tool_calls": 1}),
            ("include", {"include": ["message.output_text.logprobs"]}),
            ("text.verbosity", {"text": {"verbosity": "low"}}),
            ("tools[0].type", {"tools": [{"type": "web_search"}]}),
            ("input[0].type", {"input": [{"type": "web_search_call", "id": "ws_1"}]}),
            ("input[0]", {"input": [{"type": "mcp_approval_response", "approval_request_id": "mcpr_1"}]}),
            ("input[0].approve", {"input": [{"type": "mcp_approval_response", "approve": "true"}]}),
            ("input", {"input": []}),
        ]:
            with pytest.raises(openai.BadRequestError) as raised:
                await client.post("/responses", body={"input": "Hi"} | body, cast_to=object)
            assert raised.value.param == param


async def test_deleting_waits_for_a_later_response_in_the_same_thread():
    go, store = asyncio.Event(), MemoryStore()
    refused, acquire = [], store.acquire

    async def noting_refusals(lease, ttl):
        try:
            return await acquire(lease, ttl)
        except SessionBusyError:
            refused.append(lease.run_id)
            raise

    store.acquire, desk = noting_refusals, Desk("Noted", [go, "Done"])
    async with hosted(desk.agent, store=store) as client:
        first = await ask(client, "alpha")
        later = asyncio.create_task(ask(client, "bravo", first))
        await until(lambda: len(desk.model.requests) == 2)
        deleting = asyncio.create_task(client.responses.delete(first.id))
        await until(lambda: deleting.done() or len(set(refused)) > 1)
        go.set()
        await deleting
        assert (await client.responses.retrieve((await later).id)).output_text == "Done"
        with pytest.raises(openai.NotFoundError):
            await client.responses.retrieve(first.id)
