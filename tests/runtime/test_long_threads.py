"""No turn kills a thread, and a turn reads only what its model is sent."""

import pytest

from roundel import Media, Message, Text, ToolContext, as_agent
from roundel.errors import ContextOverflowError, ProviderError, UsageError
from roundel.middleware import Summarize, Window
from roundel.stores import Changes, Lease, MemoryStore, Row
from roundel.testing import ScriptedClient, call
from tests.hosting.endpoints.agui.desk import Desk, contents, line, notices
from tests.runtime.test_threads import ADA, running
from tests.support.agui import hosted, user


class CountingStore(MemoryStore):
    """Counts the bytes that it gives back."""

    given = 0

    async def acquire(self, lease, ttl):
        stored = await super().acquire(lease, ttl)
        self.given += sum(len(row.body) for row in stored.rows)
        return stored

    async def read(self, *args, **options):
        rows = await super().read(*args, **options)
        self.given += sum(len(row.body) for row in rows)
        return rows


def small_model(*replies, characters=2000):
    """A model that refuses a longer request, and otherwise gives its replies."""
    left = list(replies)

    def answer(request):
        if sum(len(line(message)) for message in request.messages) > characters:
            return ContextOverflowError("too long")
        if any(type(part) is Media and part.name == "bad.png" for m in request.messages for part in m.parts):
            return ProviderError("Could not process image", upstream_status=400)
        return left.pop(0) if left else "Fine."

    return ScriptedClient(otherwise=answer)


def image(name, size=10):
    return Media("image", "image/png", "A" * size, name=name)


async def talk(client, count, start=0):
    for number in range(start, start + count):
        run = await client.run(user(f"u{number}", f"Turn {number} " + "x" * 100))
        assert run.last["type"] == "RUN_FINISHED"
        yield run


async def test_a_thread_that_outgrows_its_model_goes_on_and_remembers_what_fitted():
    model = small_model()
    async with hosted(as_agent(model)) as client:
        runs = [run async for run in talk(client, 80)]
        assert len((await client.thread())["messages"]) == 160
    assert len(model.requests) <= 82
    assert 0 < sum("history_trimmed" in notices(run) for run in runs) < 40
    assert model.requests[-1].messages[0].role == "user"


async def test_a_huge_result_loses_its_middle_and_the_turns_before_it_stay():
    async def dump() -> str:
        return "start " + "x" * 1_000_000 + " end"

    model = small_model("Noted.", call("dump"))
    async with hosted(as_agent(model, tools=[dump])) as client:
        await client.run(user("u1", "I am Ada."))
        assert notices(await client.run(user("u2", "Dump it."))) == ["result_trimmed"]
        asked = len(model.requests)
        assert (await client.run(user("u3", "Thanks."))).text == "Fine."
        assert len(contents(await client.thread())[4]) > 1_000_000
    prompt = [line(message) for message in model.requests[-1].messages]
    assert len(model.requests) == asked + 1
    assert prompt[0] == "I am Ada."
    assert prompt[4].startswith("start ") and prompt[4].endswith(" end")


async def test_a_message_that_is_too_long_by_itself_fails_only_its_own_turn():
    async with hosted(as_agent(small_model())) as client:
        assert (await client.run(user("u1", "x" * 5000))).last["code"] == "context_overflow"
        assert (await client.run(user("u2", "Sorry."))).text == "Fine."


async def test_an_attachment_that_the_model_refuses_is_named_and_left_out_from_then_on():
    model = small_model()
    async with running(as_agent(model)) as host:
        thread = host.thread("desk", "t", owner=ADA)
        run = await thread.start(Message("user", [Text("Look"), image("good.png"), image("bad.png")]))
        said = [getattr(update, "message", "") async for update in run.updates()]
        asked = len(model.requests)
        await thread.run("And now?")
    assert any("'bad.png' was left out" in str(each) for each in said)
    assert len(model.requests) == asked + 1
    assert [part.name for part in model.requests[-1].messages[0].parts if type(part) is Media] == ["good.png"]


@pytest.mark.parametrize("window", [Window, Summarize])
async def test_what_a_turn_reads_does_not_grow_with_its_thread(window):
    store, read = CountingStore(), []
    async with running(as_agent(ScriptedClient(otherwise="Fine.")).use(window(2000)), store=store) as host:
        thread = host.thread("desk", "t", owner=ADA)
        await thread.run(Message("user", [image("photo.png", 1_000_000)]))
        for _ in range(300):
            store.given = 0
            await thread.run("x" * 300)
            read.append(store.given)
        saved = await thread.read()
    assert max(read[-50:]) < 1.2 * max(read[50:100]) < 50_000
    assert len(saved.messages) == 602
    assert len(saved.messages[0].parts[0].data) == 1_000_000


async def test_a_larger_window_brings_back_what_was_left_out():
    store, model = MemoryStore(), ScriptedClient(otherwise="Fine.")
    async with hosted(as_agent(model, name="desk").use(Window(300)), store=store) as client:
        [run async for run in talk(client, 20)]
    async with hosted(as_agent(model, name="desk"), store=store) as client:
        await client.run(user("last"))
    assert len(model.requests[-1].messages) == 41


async def test_messages_before_the_window_are_still_known_by_their_ids():
    desk = Desk()
    async with hosted(desk.agent.use(Window(500))) as client:
        [run async for run in talk(client, 30)]
        held = (await client.thread())["messages"]
        await client.run(*held, user("whole", "Whole"))
        await client.run(*held[:2], user("behind", "Behind"))
        assert len((await client.thread())["messages"]) == 64
        await client.run(user("u1", "Edited"))
        assert contents(await client.thread())[1:] == ["Done.", "Edited", "Done."]
    assert desk.prompt[1:] == ["Done.", "Edited"]


async def test_a_tool_is_never_given_a_part_of_the_thread_as_the_whole():
    async def count(ctx: ToolContext) -> int:
        assert ctx.session.messages[-2].text == "Count"
        with pytest.raises(UsageError, match=r"session\.load"):
            list(ctx.session.messages)
        await ctx.session.load()
        return len(ctx.session.messages)

    desk = Desk(
        otherwise=lambda request: call("count") if request.messages[-1].text == "Count" else "Fine.", tools=[count]
    )
    async with hosted(desk.agent.use(Window(500))) as client:
        [run async for run in talk(client, 20)]
        await client.run(user("last", "Count"))
    assert desk.prompt[-1] == "42"


async def test_a_part_that_a_later_release_wrote_is_skipped_and_kept():
    store, desk = MemoryStore(), Desk()
    async with running(desk.agent, store=store) as host:
        thread = host.thread("desk", "t", owner=ADA)
        await thread.run("Hello")
        [summary] = (await store.list_sessions('["acme","ada"]', "desk")).sessions
        lease = Lease((summary.isolation, "desk", "t"), "later release", "token")
        first = next(
            row for row in (await store.acquire(lease, 60)).rows if row.table == "messages" and row.number == 0
        )
        body = first.body.replace(b'"Hello"', b'[{"type":"hologram"},{"type":"text","text":"Hello"}]')
        await store.save(lease, Changes([Row("messages", "0", 0, body, first.label, first.after)]), release=True)
        await thread.run("Again")
        [kept] = await store.read(lease.key, "messages", numbers=range(1))
    assert desk.prompt == ["Hello", "Done.", "Again"]
    assert b"hologram" in kept.body
