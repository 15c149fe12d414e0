"""No caller can use up the threads or the sandboxes that all share."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest

from roundel import CodeAct, as_agent, current_run, tool
from roundel.errors import BusyError
from roundel.hosting import Caller, Limits
from roundel.middleware import Cache, Context, ContextProviders, ToolHooks
from roundel.providers import client_for
from roundel.testing import ScriptedClient, call
from roundel.workflows import StepError, workflow
from tests.runtime.test_threads import ADA, BOB, running
from tests.support.agui import new_host
from tests.support.serving import serve, until

ADAS_COLLEAGUE = Caller(user="sue", tenant="acme")


class Work:
    """`stick` holds its thread until it is let go. `begun` has the user of each call."""

    def __init__(self):
        self.begun = []
        self.gate = threading.Semaphore(0)

    def stick(self) -> str:
        self.begun.append(current_run().caller.user)
        self.gate.acquire()
        return "late"

    def quick(self) -> str:
        self.begun.append(current_run().caller.user)
        return "ran"


@pytest.fixture
def work():
    made = Work()
    yield made
    made.gate.release(1000)


def obedient(*tools, **arguments):
    """An agent that makes the calls named in the user's message, such as "3 stick"."""

    def reply(request):
        last = request.messages[-1]
        if last.role == "tool":
            return "Done."
        count, name = last.text.split()
        return [call(name, **arguments)] * int(count)

    return as_agent(ScriptedClient(otherwise=reply), tools=tools)


def results(response):
    return [result.content for message in response.messages for result in message.tool_results]


@asynccontextmanager
async def desk(agent, work, **limits):
    """Yields a function that starts a caller's run. The threads are let go before the host waits for its runs."""
    async with running(agent, limits=Limits(**limits)) as host:

        def ask(caller, text=None, thread=None, **more):
            return asyncio.create_task(host.thread("desk", thread or text, owner=caller).run(text or (), **more))

        try:
            yield ask
        finally:
            work.gate.release(1000)


@pytest.mark.parametrize(
    ("noisy", "quiet"),
    [(ADA, BOB), (ADA, ADAS_COLLEAGUE), (Caller(user="ada"), Caller(user="bob"))],
    ids=["another tenant", "the same tenant", "no tenants"],
)
async def test_an_approved_call_runs_while_another_callers_abandoned_calls_hold_every_thread(work, noisy, quiet):
    agent = obedient(tool(work.stick, timeout=0.05), tool(work.quick, approval=lambda: True))
    async with desk(agent, work, sync_calls=4) as ask:
        assert all("outcome unknown" in result for result in results(await ask(noisy, "4 stick")))
        asked = await ask(quiet, "1 quick")
        assert results(await ask(quiet, thread="1 quick", resume=[asked.approvals[0].approve()])) == ["ran"]


async def test_one_caller_can_have_every_thread_and_abandoned_ones_count(work):
    agent = obedient(tool(work.stick, timeout=0.05), work.quick)
    async with desk(agent, work, sync_calls=16, queue_seconds=0.05) as ask:
        await ask(ADA, "16 stick")
        (refusal,) = results(await ask(ADA, "1 quick"))
        await until(lambda: len(work.begun) == 16)
        work.gate.release()
        while results(await ask(ADA, "1 quick")) != ["ran"]:
            pass
    assert "was not run" in refusal
    assert "Limits.sync_calls is 16" in refusal


async def test_a_tenant_with_many_users_leaves_some_of_the_reserve(work):
    async with desk(obedient(work.stick, work.quick), work, sync_calls=4) as ask:
        stuck = [ask(Caller(user=f"user {n}", tenant="acme"), "1 stick") for n in range(12)]
        await until(lambda: len(work.begun) == 5)
        assert results(await ask(BOB, "1 quick")) == ["ran"]
        assert len(work.begun) == 6
    assert [results(each) for each in await asyncio.gather(*stuck)] == [["late"]] * 12


async def test_threads_are_bounded_however_many_tenants_there_are(work):
    async with desk(obedient(work.stick, work.quick), work, sync_calls=2, queue_seconds=0.05) as ask:
        stuck = [ask(Caller(user="u", tenant=f"tenant {n}"), "1 stick") for n in range(4)]
        await until(lambda: len(work.begun) == 4)
        assert "was not run" in results(await ask(BOB, "1 quick"))[0]
    await asyncio.gather(*stuck)


async def test_tenants_with_backlogs_take_turns(work):
    asked_for_a_thread = []

    async def note(ctx, call_next):
        asked_for_a_thread.append(ctx.call.id)
        return await call_next()

    async with desk(obedient(work.stick).use(ToolHooks(note)), work, sync_calls=8) as ask:
        runs = [ask(ADA, "40 stick")]
        await until(lambda: len(work.begun) == 8)
        runs.append(ask(BOB, "40 stick"))
        await until(lambda: len(work.begun) == 9 and len(asked_for_a_thread) == 80)  # a burst's calls come one by one
        work.gate.release()  # one of the nine is from the reserve, and its end need not let another begin
        for count in range(10, 30):  # one by one, since threads that are started together begin in any order
            work.gate.release()
            await until(lambda count=count: len(work.begun) >= count)
        assert work.begun[9:].count("bob") >= 8
    await asyncio.gather(*runs)


async def test_time_in_the_queue_is_no_part_of_a_time_out(work):
    async with desk(obedient(work.stick, tool(work.quick, timeout=0.5)), work, sync_calls=1) as ask:
        first = ask(ADA, "1 stick")
        await until(lambda: work.begun)
        second = ask(ADA, "1 quick")
        await asyncio.sleep(0.7)
        work.gate.release()
        assert results(await second) == ["ran"]
        await first


async def test_a_call_that_was_still_queued_when_its_run_stopped_was_not_run(work):
    async with running(obedient(work.stick), limits=Limits(sync_calls=1)) as host:
        thread = host.thread("desk", "t", owner=ADA)
        run = await thread.start("2 stick")
        await until(lambda: work.begun)
        await run.cancel()
        while len(told := results(await thread.read())) < 2:
            await asyncio.sleep(0.01)
    assert sorted(("not run" in each, "outcome unknown" in each) for each in told) == [(False, True), (True, False)]
    assert work.begun == ["ada"]


async def test_a_sync_tool_that_runs_an_agent_with_sync_tools_does_not_wait_for_itself(work):
    def delegate() -> str:
        return results(obedient(work.quick).run_sync("1 quick"))[0]

    async with desk(obedient(delegate), work, sync_calls=1) as ask:
        assert results(await ask(ADA, "2 delegate")) == ["ran", "ran"]


async def test_sync_steps_have_the_same_shares(work):
    @workflow(name="desk")
    async def steps(flow):
        try:
            return await flow.step(getattr(work, flow.text))
        except StepError as error:
            return error.message

    async with desk(steps, work, sync_calls=1, queue_seconds=0.05) as ask:
        stuck = ask(ADA, "stick")
        await until(lambda: work.begun)
        assert (await ask(BOB, "quick")).text == "ran"
        assert "Limits.sync_calls is 1" in (await ask(ADA, "quick")).text
    await stuck


async def test_a_workflow_that_does_not_catch_a_refused_step_names_the_limit(work):
    @workflow(name="desk")
    async def steps(flow):
        return await flow.step(getattr(work, flow.text))

    async with desk(steps, work, sync_calls=1, queue_seconds=0.05) as ask:
        stuck = ask(ADA, "stick")
        await until(lambda: work.begun)
        with pytest.raises(BusyError, match=r"Limits\.sync_calls is 1"):
            await ask(ADA, "quick")
    await stuck


async def test_a_blocking_predicate_or_context_provider_does_not_hold_the_event_loop(work):
    def predicate():
        return not work.stick()

    def provider(request):
        return Context(data=work.stick()) if request.messages[-1].text == "1 quick" else None

    agent = obedient(tool(work.quick, approval=predicate)).use(ContextProviders(provider))
    async with desk(agent, work) as ask:
        runs = [ask(ADA, "1 quick"), ask(BOB, "2 quick")]
        await until(lambda: len(work.begun) == 2)
    assert sorted(work.begun[:2]) == ["ada", "bob"]
    await asyncio.gather(*runs)


async def test_nothing_waits_for_a_default_executor_that_users_code_has_filled(work, tmp_path):
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(1))
    agent = as_agent(ScriptedClient("Hello.").use(Cache(tmp_path / "answers.db")))

    @workflow(name="desk")
    async def steps(flow):
        return [await flow.step(work.quick), await flow.step(agent, "Hi")]

    async with desk(steps, work) as ask:
        loop.run_in_executor(None, work.gate.acquire)
        assert (await ask(BOB, "Go")).text == '["ran","Hello."]'


async def test_a_models_name_is_looked_up_while_users_code_fills_the_default_executor(work):
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(1))
    upstream = new_host()
    upstream.map_openai("/v1", as_agent(ScriptedClient("Hello.")))
    async with serve(upstream) as url:
        model = client_for("openai-chat:m", base_url=url.replace("127.0.0.1", "localhost") + "/v1", api_key="ada")
        loop.run_in_executor(None, work.gate.acquire)
        try:
            reply = await asyncio.wait_for(as_agent(model).run("Hi"), 20)
        finally:
            work.gate.release()
    assert reply.text == "Hello."


async def test_code_runs_while_another_tenant_has_every_sandbox(work):
    async def pause() -> str:
        if current_run().caller == ADA:
            work.begun.append("ada")
            await go.wait()
        return "ran"

    go = asyncio.Event()
    async with desk(obedient(CodeAct([pause]), code="await pause()"), work, sandboxes=2, queue_seconds=0.05) as ask:
        held = ask(ADA, "2 run_code")
        await until(lambda: len(work.begun) == 2)
        assert results(await ask(BOB, "1 run_code")) == ["ran"]
        (refusal,) = results(await ask(ADA, "1 run_code"))
        go.set()
        assert results(await held) == ["ran", "ran"]
    assert "was not run" in refusal
    assert "Limits.sandboxes is 2" in refusal
