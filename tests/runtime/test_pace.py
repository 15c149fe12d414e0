"""One tenant's burst of runs or calls does not go ahead of another's."""

import asyncio
import time

from roundel import as_agent, current_run
from roundel.chat import pace
from roundel.hosting import Caller
from roundel.testing import ScriptedClient, call
from tests.runtime.test_threads import ADA, BOB, running


async def test_a_run_passes_another_tenants_burst_and_the_burst_keeps_its_order():
    asked = []

    def note(request):
        asked.append(current_run().key.thread)
        return "Done."

    async with running(as_agent(ScriptedClient(otherwise=note))) as host:
        await host.thread("desk", "earlier", owner=BOB).run("Hi")
        burst = [host.thread("desk", f"{n:03}", owner=ADA).run("Hi") for n in range(100)]
        await asyncio.gather(*burst, host.thread("desk", "bob", owner=BOB).run("Hi"))
    assert asked.index("bob") < 20
    assert [thread for thread in asked if thread.isdigit()] == [f"{n:03}" for n in range(100)]


async def test_a_run_passes_another_tenants_many_calls():
    ran = []
    begun = asyncio.Event()

    async def note() -> str:
        ran.append(current_run().caller)
        begun.set()
        return "Noted."

    def reply(request):
        last = request.messages[-1]
        return "Done." if last.role == "tool" else [call("note")] * int(last.text)

    async with running(as_agent(ScriptedClient(otherwise=reply), tools=[note])) as host:
        await host.thread("desk", "earlier", owner=BOB).run("1")
        begun.clear()
        many = asyncio.create_task(host.thread("desk", "many", owner=ADA).run("300"))
        await begun.wait()
        await host.thread("desk", "bob", owner=BOB).run("1")
        await many
    assert ran.count(ADA) == 300
    assert ran[-1] == ADA


async def test_calls_that_were_still_waiting_for_their_turn_are_cancelled_as_not_run():
    began = []
    begun = asyncio.Event()

    async def wait() -> str:
        began.append(True)
        begun.set()
        return await asyncio.Future()

    async with running(as_agent(ScriptedClient("Hello.", [call("wait")] * 100), tools=[wait])) as host:
        await host.thread("desk", "earlier", owner=BOB).run("Hi")
        thread = host.thread("desk", "many", owner=ADA)
        many = asyncio.create_task(thread.run("Hi"))
        await begun.wait()
        many.cancel()
        await asyncio.wait([many])
        results = [result.content for message in (await thread.read()).messages for result in message.tool_results]
    assert len(began) < 100
    assert sum("was not run" in result for result in results) == 100 - len(began)


async def test_a_tenants_user_passes_a_colleagues_burst():
    asked = []
    colleague = Caller("eve", ADA.tenant)

    def note(request):
        asked.append(current_run().caller)
        return "Done."

    async with running(as_agent(ScriptedClient(otherwise=note))) as host:
        await host.thread("desk", "earlier", owner=BOB).run("Hi")
        burst = [host.thread("desk", f"{n:03}", owner=ADA).run("Hi") for n in range(60)]
        await asyncio.gather(*burst, host.thread("desk", "eve", owner=colleague).run("Hi"))
    assert asked.index(colleague) < 20


async def test_a_flood_of_requests_does_not_pile_up_in_line(monkeypatch):
    monkeypatch.setattr(pace, "_MOST_REQUESTS", 10)
    turns = pace.Pace()
    await turns.wait_with_request(BOB)
    flood = [asyncio.create_task(turns.wait_with_request(ADA)) for _ in range(100)]
    await asyncio.sleep(0)
    assert sum(not request.done() for request in flood) == 10
    await asyncio.gather(*flood)


async def test_a_few_long_steps_that_are_ready_together_let_the_loop_go_round():
    turns = pace.Pace()
    order = []

    async def long_step():
        await turns.wait_for_turn(ADA)
        time.sleep(0.02)
        order.append("step")
        asyncio.get_running_loop().call_soon(order.append, "round")

    await turns.wait_for_turn(BOB)
    await asyncio.gather(*(long_step() for _ in range(3)))
    assert order == ["step", "round"] * 3
