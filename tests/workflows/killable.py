"""A hosted workflow that writes down what it runs, and hangs at the point named by HANG, to be killed there."""

import asyncio
import os

from roundel import as_agent, current_run, tool
from roundel.hosting import ApiKeys, Caller, Host
from roundel.runtime import leases
from roundel.testing import ScriptedClient
from roundel.workflows import StepError, workflow

leases.LEASE_SECONDS = 1.5  # so that the next process need not wait long for a dead one's threads


def note(what):
    with open(os.environ["LOG"], "a") as log:
        log.write(f"{current_run().key.thread} {what}\n")
    return what


async def point(name):
    if os.environ["HANG"] == name:
        note(f"@{name}")
        await asyncio.Event().wait()


@tool(approval=True)
async def pay(what: str) -> str:
    note(what)
    await point(f"in-{what}")
    return what


writer = as_agent(ScriptedClient(otherwise=lambda request: note("write")), name="writer")


@workflow
async def order(flow):
    done = [await flow.step(note, "look")]
    await point("look")
    done.append(await flow.step(writer, flow.text))
    await point("write")
    done += await asyncio.gather(flow.step(note, "left"), flow.step(note, "right"))
    await point("both")
    done.append(await flow.step(pay, "pay"))
    await point("pay")
    try:
        await flow.step(pay, "tip")
    except StepError as error:
        done.append("unknown" if "outcome unknown" in error.message else error.message)
    done.append(await flow.step(note, "ship"))
    await point("ship")
    return " ".join(done)


host = Host(auth=ApiKeys({"ada": Caller(user="ada")}), store=os.environ["STORE"])
host.map_agui("/agui", order)
