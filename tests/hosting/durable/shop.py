"""A worker process. Its workflow writes down what it runs, and waits at each point until the test opens that."""

import asyncio
import os
from dataclasses import dataclass
from pathlib import Path

from roundel import Agent, SessionStore, as_agent, current_run, tool
from roundel.hosting import ApiKeys, Caller, Durable, Host
from roundel.runtime import leases
from roundel.stores import store_from_url
from roundel.testing import ScriptedClient
from roundel.workflows import workflow

leases.LEASE_SECONDS = 3.0  # so that the others need not wait long for a dead worker's threads
FOLDER, URL = Path(os.environ["FOLDER"]), os.environ["DATABASE"]
CALLERS = {
    f"key-of-{user}": Caller(user, tenant, claims={"plan": "gold", "token": "upstream-secret"})
    for user, tenant in (("ada", "acme"), ("bob", "globex"))
}
STORES = {caller.tenant: store_from_url(f"{URL}_{caller.tenant}") for caller in CALLERS.values()}
durable = Durable(URL, agents=["order"], claims=["plan"], concurrency=int(os.environ["CONCURRENCY"]))
host = Host(auth=ApiKeys(CALLERS), store=URL, redis=os.environ.get("REDIS"), durable=durable, drain_seconds=0)


@dataclass
class Tenant:
    name: str


@host.service(lifetime="scoped")
def tenant(caller: Caller) -> Tenant:
    return Tenant(f"{caller.tenant}/{caller.claims['plan']}")


@host.isolation_key
def by_tenant(caller: Caller) -> str:
    return caller.tenant


@host.session_store("order", lifetime="scoped")
def own_store(caller: Caller) -> SessionStore:
    return STORES[caller.tenant]


def note(what):
    with (FOLDER / "log").open("a") as log:
        log.write(f"{current_run().key.isolation} {what} {os.getpid()}\n")
    return what


async def point(name):
    note(f"@{name}")
    while not (FOLDER / name).exists():
        await asyncio.sleep(0.02)


@tool(approval=True)
async def pay() -> str:
    return note("pay")


writer = as_agent(ScriptedClient(otherwise=lambda request: note("write")), name="writer")


@host.agent("order", lifetime="scoped")
def order(tenant: Tenant) -> Agent:
    @workflow
    async def order(flow):
        done = [await flow.step(note, "look"), await flow.step(writer, flow.text)]
        await flow.step(point, "written")
        done.append(await flow.step(pay))
        await flow.step(point, "paid")
        return " ".join([*done, await flow.step(note, "ship"), "for", tenant.name])

    return order


host.map_agui("/agui", "order")
