"""A served host with every agent behind every way in, and a second host that plays the remote."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from typer.testing import CliRunner

from roundel.cli.threads import app as threads_command
from roundel.hosting import Caller, Durable, Host
from roundel.stores import MemoryStore
from tests.conversation_suite.agents import chat_agent, setups
from tests.conversation_suite.ai_sdk_driver import AiSdk
from tests.conversation_suite.drivers import A2a, AgUi, Code, Responses
from tests.conversation_suite.mcp_driver import Mcp
from tests.support.serving import serve
from tests.support.sqlite_files import contents_of

DRIVERS = [Code, AgUi, Responses, A2a, AiSdk, Mcp]


@dataclass
class Site:
    host: Host
    http: aiohttp.ClientSession
    folder: Path

    def stored_bytes(self):
        """The store, its log and the durable queue. The queue's journal lasts for only one transaction."""
        return b"".join(contents_of(path) for path in self.folder.iterdir() if path.suffix != ".db-journal")

    async def export(self, owner):
        """What `roundel threads export` writes of one caller's threads."""
        async with self.host.runtime.scope_of(owner) as scope:
            isolation = await self.host.runtime.isolation_key(scope, owner)
        arguments = ["export", "--store", f"sqlite:///{self.folder}/store.db", "--owner", isolation]
        result = await asyncio.to_thread(CliRunner().invoke, threads_command, arguments, catch_exceptions=False)
        return result.stdout


async def _anyone(request):
    tenant, user = request.headers["authorization"].removeprefix("Bearer ").split(":")
    return Caller(user, tenant)


@asynccontextmanager
async def open_site(folder, *, is_durable):
    remote = Host(auth=_anyone, store=MemoryStore())
    remote.agent("desk")(lambda: chat_agent())
    remote.map_agui("/agui", "desk")
    remote.map_a2a("/a2a", "desk")
    everything = [*setups("nowhere"), *setups("whole"), *setups("part")]
    names = [setup.name for setup in everything]
    durable = Durable(f"sqlite:///{folder}/queue.db", agents=names, concurrency=len(names)) if is_durable else None
    host = Host(auth=_anyone, store=f"sqlite:///{folder}/store.db", durable=durable)
    # On a busy machine, a server could close an idle connection just as its client uses it again.
    async with serve(remote, timeout_keep_alive=600) as remote_url:
        for setup in everything:
            host.agent(setup.name)(_factory(setup, remote_url))
        for driver in DRIVERS:
            driver.map(host, _named_in_path)
        async with serve(host, timeout_keep_alive=600) as url, aiohttp.ClientSession(url) as http:
            yield Site(host, http, folder)


def _factory(setup, remote_url):
    return lambda: setup.build(remote_url)


def _named_in_path(context):
    return context.request.path_params["agent"]
