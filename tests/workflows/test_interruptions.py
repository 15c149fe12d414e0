"""Steps that are cancelled, steps that cannot be, and races that a replay must decide the same way."""

import asyncio
import functools
import random
import threading
from contextlib import suppress
from pathlib import Path

import anyio
import pytest
import uvloop

from roundel import Session, tool
from roundel.hosting import Limits
from roundel.workflows import CheckpointError, StepError, replay, workflow
from tests.support.agui import hosted, user
from tests.support.serving import until
from tests.workflows.test_workflow import approved_throughout, yes


def on_both_loops(test):
    """Runs an async test on asyncio's own loop and on uvloop."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        for new_loop in (asyncio.new_event_loop, uvloop.new_event_loop):
            with asyncio.Runner(loop_factory=new_loop) as runner:
                runner.run(test(*args, **kwargs))

    return run


class Mailer:
    """A sync step that lasts until it is released."""

    def __init__(self):
        self.starts = 0
        self.release = threading.Event()

    def send(self) -> str:
        self.starts += 1
        self.release.wait()
        return f"sent {self.starts}"


@pytest.fixture
async def mailer():
    mailer = Mailer()
    yield mailer
    mailer.release.set()


class SlowOnce:
    """A step that never ends the first time, and ends at once after that."""

    def __init__(self):
        self.starts = 0

    async def quote(self) -> str:
        self.starts += 1
        if self.starts == 1:
            await asyncio.Event().wait()
        return "express"


async def echo(text: str, seconds: float = 0) -> str:
    await asyncio.sleep(seconds)
    return text


async def some_turns():
    for _ in range(100):
        await asyncio.sleep(0)


def sending(step):
    async def send(flow):
        return await flow.step(step)

    return workflow(send)


@pytest.mark.parametrize("as_tool", [False, True])
async def test_a_client_that_leaves_during_a_sync_step_and_retries_gets_its_result(mailer, as_tool):
    async with hosted(sending(tool(mailer.send) if as_tool else mailer.send)) as client:
        async with client.open(user("1")):
            await until(lambda: mailer.starts)
        async with client.http.stream("POST", client.url, json=client.body(user("1")), headers=client.headers) as early:
            assert early.status_code == 409
        mailer.release.set()
        assert (await client.run(user("1"))).text == "sent 1"


@pytest.mark.parametrize("gated", [False, True])
async def test_a_cancelled_run_waits_for_a_sync_tool(mailer, gated):
    agent = sending(tool(mailer.send, approval=lambda: gated))
    session = Session()
    answers = yes(await agent.run("Go", session=session)) if gated else []
    run = asyncio.create_task(agent.run("Go", session=session, resume=answers))
    await until(lambda: mailer.starts)
    run.cancel()
    await some_turns()
    assert not run.done()
    mailer.release.set()
    with pytest.raises(asyncio.CancelledError):
        await run
    assert (await agent.run(session=session)).text == "sent 1"


async def test_a_sync_step_that_never_returns_ends_with_the_time_limit(mailer):
    async with hosted(sending(mailer.send), limits=Limits(run_seconds=0.2)) as client:
        assert (await client.run(user("1"))).last["code"] == "run_limit"


async def test_a_client_that_left_frees_its_thread_at_the_time_limit(mailer):
    @workflow
    async def desk(flow):
        return await flow.step(mailer.send) if flow.text == "send" else "free"

    async with hosted(desk, limits=Limits(run_seconds=1)) as client:
        async with client.open(user("1", "send")):
            await until(lambda: mailer.starts)
        while (response := await client.post(user("2", "other"))).status_code == 409:
            pass
        assert "free" in response.text


async def test_a_second_cancellation_stops_waiting_for_a_sync_step(mailer):
    run = asyncio.create_task(sending(mailer.send).run("Go"))
    await until(lambda: mailer.starts)
    run.cancel()
    await some_turns()
    assert run.cancel()
    with pytest.raises(asyncio.CancelledError):
        await run


@pytest.mark.parametrize("as_tool", [False, True])
async def test_a_time_out_that_is_handled_does_not_wait_for_a_sync_step(mailer, as_tool):
    @workflow
    async def impatient(flow):
        with suppress(TimeoutError):
            async with asyncio.timeout(0.2):
                return await flow.step(tool(mailer.send) if as_tool else mailer.send)
        return await flow.confirm("Send a letter?")

    assert (await approved_throughout(impatient)).text == "true"
    assert mailer.starts <= 1


async def test_a_sync_step_beside_a_failure_is_not_run_again(mailer):
    failures = [KeyError("once")]

    async def flaky() -> None:
        await until(lambda: mailer.starts)
        if failures:
            asyncio.get_running_loop().call_later(0.05, mailer.release.set)
            raise failures.pop()

    @workflow
    async def both(flow):
        async with asyncio.TaskGroup() as group:
            sent = group.create_task(flow.step(mailer.send))
            group.create_task(flow.step(flaky))
        return sent.result()

    session = Session()
    with pytest.raises(ExceptionGroup):
        await both.run("Go", session=session)
    assert (await both.run(session=session)).text == "sent 1"


async def test_a_pause_waits_for_a_sync_step(mailer):
    @workflow
    async def both(flow):
        return await asyncio.gather(flow.step(mailer.send), flow.confirm("Go on?"))

    run = asyncio.create_task(approved_throughout(both))
    await until(lambda: mailer.starts)
    await some_turns()
    mailer.release.set()
    assert (await run).text == '["sent 1",true]'


@pytest.mark.parametrize("kind", [lambda function: function, tool], ids=["function", "tool"])
async def test_a_cancelled_sync_step_that_still_waits_for_a_thread_never_starts(mailer, kind):
    @workflow
    async def both(flow):
        steps = [asyncio.create_task(flow.step(kind(mailer.send))) for _ in range(2)]
        await flow.step(until_started)
        steps[1].cancel()
        await asyncio.wait(steps[1:])
        mailer.release.set()
        await steps[0]
        return await flow.step(mailer.send)

    async def until_started():
        await until(lambda: mailer.starts)
        await some_turns()

    async with hosted(both, limits=Limits(sync_calls=1)) as client:
        run = await client.run(user("u1"))
    assert run.text == "sent 2"


async def test_a_sync_step_times_out_and_names_the_setting(mailer):
    @workflow(sync_timeout=0.01)
    async def send(flow):
        await flow.step(mailer.send)

    with pytest.raises(StepError, match=r"outcome unknown.*sync_timeout") as caught:
        await send.run("Go")
    assert caught.value.kind == "TimeoutError"


async def test_a_coroutine_behind_a_lambda_can_be_cancelled():
    slow = SlowOnce()
    run = asyncio.create_task(sending(lambda: slow.quote()).run("Go"))
    await until(lambda: slow.starts)
    run.cancel()
    with pytest.raises(asyncio.CancelledError):
        await run


async def test_a_sync_step_that_raises_stop_iteration_fails():
    with pytest.raises(StepError, match="StopIteration"):
        await sending(lambda: next(iter([]))).run("Go")


async def with_timeout(flow, step):
    async with asyncio.timeout(0.02):
        return await flow.step(step)


async def with_wait_for(flow, step):
    return await asyncio.wait_for(flow.step(step), 0.02)


async def with_timeout_around_a_group(flow, step):
    async with asyncio.timeout(0.02), asyncio.TaskGroup() as group:
        task = group.create_task(flow.step(step))
    return task.result()


async def with_anyio(flow, step):
    with anyio.fail_after(0.02):
        return await flow.step(step)


async def with_wait(flow, step):
    task = asyncio.create_task(flow.step(step))
    await asyncio.wait([task], timeout=0.02)
    if task.cancel():
        raise TimeoutError
    return task.result()


async def with_race(flow, step):
    task = asyncio.create_task(flow.step(step))
    timer = asyncio.create_task(flow.step(echo, "late", 0.02))
    await asyncio.wait([task, timer], return_when=asyncio.FIRST_COMPLETED)
    if task.cancel():
        raise TimeoutError
    return task.result()


async def with_a_failing_sibling(flow, step):
    try:
        async with asyncio.TaskGroup() as group:
            task = group.create_task(flow.step(step))
            group.create_task(flow.step(int, "x"))
    except ExceptionGroup:
        raise TimeoutError from None
    return task.result()


@pytest.mark.parametrize(
    "limited",
    [
        with_timeout,
        with_wait_for,
        with_timeout_around_a_group,
        with_anyio,
        with_wait,
        with_race,
        with_a_failing_sibling,
    ],
)
@on_both_loops
async def test_a_cancelled_step_stays_cancelled_and_the_confirmed_path_is_taken(limited):
    slow = SlowOnce()

    @workflow
    async def ship(flow):
        try:
            way = await limited(flow, slow.quote)
        except TimeoutError:
            way = "standard"
        await flow.confirm("Ship it?")
        await flow.confirm("Really?")
        return way

    assert (await approved_throughout(ship)).text == "standard"
    assert slow.starts == 1


async def test_a_time_out_that_ends_the_run_is_tried_again():
    slow = SlowOnce()

    @workflow
    async def ship(flow):
        return await with_timeout(flow, slow.quote)

    session = Session()
    with pytest.raises(TimeoutError):
        await ship.run("Go", session=session)
    assert (await ship.run(session=session)).text == "express"


async def test_a_replay_does_not_sit_through_a_time_out_again(monkeypatch):
    loop = asyncio.get_running_loop()
    real_time = loop.time

    async def take_an_hour() -> None:
        monkeypatch.setattr(loop, "time", lambda: real_time() + 3600)
        await asyncio.Event().wait()

    @workflow
    async def patient(flow):
        with suppress(TimeoutError):
            await asyncio.wait_for(flow.step(take_an_hour), 3600)
        return await flow.confirm("Go on?")

    assert (await approved_throughout(patient)).text == "true"


@on_both_loops
async def test_time_outs_in_parallel_branches_end_as_they_first_did():
    """The second branch has the shorter time-out, but started it late enough to outlast the first one's."""
    first_gave_up = asyncio.Event()
    outcomes = []

    async def after_the_first() -> str:
        await first_gave_up.wait()
        return "in time"

    @workflow
    async def both(flow):
        async def first():
            with suppress(TimeoutError):
                await asyncio.wait_for(flow.step(echo, "never", 3600), 0.5)
            first_gave_up.set()

        async def second():
            await flow.step(echo, "start", 0.45)
            return await asyncio.wait_for(asyncio.gather(flow.step(after_the_first)), 0.49)

        outcomes.append(await asyncio.gather(first(), second(), return_exceptions=True))
        await flow.confirm("Go on?")

    await approved_throughout(both)
    assert repr(outcomes[0]) == repr(outcomes[1])


@on_both_loops
async def test_a_time_out_that_was_set_in_a_replay_still_fires_after_it():
    slow = SlowOnce()

    @workflow
    async def ship(flow):
        with suppress(TimeoutError):
            async with asyncio.timeout(0.2):
                await flow.step(echo, "saved")
                await flow.confirm("Ask for a quote?")
                return await flow.step(slow.quote)
        await flow.confirm("Ship it anyway?")
        return "standard"

    assert (await approved_throughout(ship)).text == "standard"


async def test_a_function_that_no_longer_cancels_a_step_fails_clearly(monkeypatch):
    monkeypatch.setattr(replay, "_PATIENCE", 0.05)
    slow = SlowOnce()

    def version(seconds):
        async def ship(flow):
            with suppress(TimeoutError):
                await asyncio.wait_for(flow.step(slow.quote), seconds)
            return await flow.confirm("Go on?")

        return workflow(ship)

    session = Session()
    paused = await version(0.02).run("Go", session=session)
    with pytest.raises(CheckpointError, match="no longer cancels the step 'quote'"):
        await version(None).run(session=session, resume=yes(paused))
    assert (await version(0.02).run(session=session, resume=yes(paused))).text == "true"


async def in_a_group(inner):
    async with asyncio.TaskGroup() as group:
        group.create_task(waiting_for(inner))


async def waiting_for(inner):
    return await inner


def nested(rng, inner, depth):
    wrappers = [asyncio.gather, asyncio.shield, in_a_group, lambda each: asyncio.wait_for(each, 3600)]
    for _ in range(depth):
        inner = rng.choice(wrappers)(inner)
    return inner


@pytest.mark.parametrize("seed", range(10))
@on_both_loops
async def test_deeply_nested_branches_race_the_same_way_again(seed):
    delays = random.Random(seed)
    orders = []
    ran = []

    async def work(job: int) -> None:
        ran.append(job)
        for _ in range(delays.randrange(80)):
            await asyncio.sleep(0)

    @workflow
    async def pool(flow):
        jobs = list(range(12))
        order = []

        async def worker(name):
            while jobs:
                job = jobs.pop()
                shape = random.Random(seed * 100 + job)
                await nested(shape, flow.step(work, job), shape.choice([0, 3, 20, 60]))
                order.append((name, job))

        await asyncio.gather(*map(worker, "abc"))
        orders.append(order)
        await flow.confirm("Go on?")

    await approved_throughout(pool)
    assert orders[0] == orders[1]
    assert sorted(ran) == list(range(12))


@on_both_loops
async def test_a_pause_reports_the_question_of_a_deeply_nested_branch():
    async def deep(flow, depth):
        if depth == 0:
            return await flow.confirm("Deep?")
        return await asyncio.gather(deep(flow, depth - 1))

    @workflow
    async def both(flow):
        await asyncio.gather(flow.confirm("Shallow?"), deep(flow, 200))

    reply = await both.run("Go", session=Session())
    assert [approval.message for approval in reply.approvals] == ["Shallow?", "Deep?"]


async def test_a_function_that_polls_still_gets_its_result():
    @workflow
    async def restless(flow):
        task = asyncio.create_task(flow.step(echo, "done"))
        while not task.done():
            await asyncio.sleep(0)
        return task.result()

    assert (await restless.run("Go")).text == "done"


@on_both_loops
async def test_workflows_leave_the_event_loop_as_they_found_it():
    loop = asyncio.get_running_loop()
    before = (loop.call_soon, loop.call_later, loop.call_at)

    async def look() -> bool:
        await until(lambda: (loop.call_soon, loop.call_later, loop.call_at) == before)
        return True

    @workflow
    async def both(flow):
        await asyncio.gather(flow.step(look), flow.confirm("Go on?"))

    await asyncio.gather(*(approved_throughout(both) for _ in range(5)))
    assert (loop.call_soon, loop.call_later, loop.call_at) == before


def branching(ran):
    async def note(text: str, seconds: float = 0) -> str:
        ran.append(text)
        await asyncio.sleep(seconds)
        return text

    async def run(flow):
        order = []

        async def branch(text, seconds):
            try:
                order.append(await asyncio.wait_for(flow.step(note, text, seconds), 0.1))
            except TimeoutError:
                order.append(await flow.step(note, "fallback"))

        await asyncio.gather(branch("slow", 0.02), branch("quick", 0), branch("never", 3600))
        with suppress(StepError):
            await flow.step(int, "x")
        await flow.confirm("Go on?")
        return " ".join(order)

    return workflow(run)


async def test_a_checkpoint_of_the_first_release_with_branches_resumes():
    ran = []
    session = Session.from_json((Path(__file__).parent / "branched_by_0.1.0.json").read_text())
    reply = await branching(ran).run(session=session, resume=yes(session))
    assert reply.text == "quick slow fallback"
    assert ran == []


@pytest.mark.parametrize("turns", range(12))
async def test_a_time_out_that_strikes_as_its_step_ends_has_the_same_effect_again(monkeypatch, turns):
    loop = asyncio.get_running_loop()
    real_time = loop.time
    outcomes = []
    others = []

    async def pass_an_hour():
        for _ in range(turns):
            await asyncio.sleep(0)
        monkeypatch.setattr(loop, "time", lambda: real_time() + 3600)

    async def quote() -> None:
        others.append(asyncio.create_task(pass_an_hour()))
        for _ in range(4):
            await asyncio.sleep(0)

    @workflow
    async def ship(flow):
        try:
            async with asyncio.timeout(3600):
                await in_a_group(flow.step(quote))
            outcomes.append("in time")
        except TimeoutError:
            outcomes.append("late")
        await flow.confirm("Go on?")

    await approved_throughout(ship)
    assert outcomes[0] == outcomes[1]
