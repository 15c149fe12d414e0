"""One tenant's burst of runs does not go ahead of another's."""

import asyncio

from roundel import as_agent, current_run
from roundel.testing import ScriptedClient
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
