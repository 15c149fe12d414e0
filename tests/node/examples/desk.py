"""The demo's desk on a model that writes slowly, and an example's own server in front of it."""

import asyncio
import subprocess
from contextlib import AsyncExitStack, asynccontextmanager

from roundel import ChatClient, Citation, ReplyBuilder
from roundel.cli.demo.desk import create_desk
from roundel.errors import ProviderError
from tests.support.programs import ROOT, free_port, listening, node_path, node_project
from tests.support.serving import serve

STORY = "Once there was a **small** shop\n\n- that sold anvils\n- and rocket skates\n\nand that is the end."


class SlowModel(ChatClient):
    """Sends a word every 100 ms. After each, it waits while `flowing` is clear, and fails if told to."""

    def __init__(self):
        self.flowing = asyncio.Event()
        self.flowing.set()
        self.fails_once = False

    async def respond(self, request, emit):
        reply, last = ReplyBuilder(request, emit), request.messages[-1]
        verb, _, number = last.text.partition(" order ")
        if number and last.role == "user":
            call = reply.call({"Find": "look_up_order", "Refund": "refund_order"}[verb])
            reply.arguments(call, f'{{"number": {number}}}')
            return reply.finish("tool_calls")
        for word in ("Noted: that is all." if last.role == "tool" else STORY if verb == "Story" else "Hi there.").split(
            " "
        ):
            reply.text(f"{word} ")
            await asyncio.sleep(0.1)
            await self.flowing.wait()
            if self.fails_once:
                self.fails_once = False
                raise ProviderError("down")
        if verb == "Story":
            reply.cite(Citation("Our history", "https://example.com/history"))
            reply.cite(Citation("Price list", document_id="prices"))
        return reply.finish("stop")


class Site:
    """`url` is the example's. Roundel can be stopped, and started again with the same store."""

    def __init__(self, folder):
        self.model = SlowModel()
        self.roundel_port = free_port()
        self.url = None
        self._store = f"sqlite:///{folder}/desk.db"
        self._serving = AsyncExitStack()

    async def start_roundel(self):
        await self._serving.enter_async_context(serve(create_desk(self.model, self._store), self.roundel_port))

    async def stop_roundel(self):
        await self._serving.aclose()


@asynccontextmanager
async def open_example(name, path, folder):
    """Install an example from its lock file, and start it as its README says."""
    example, site, port = ROOT / "examples" / name, Site(folder), free_port()
    node_project(example)
    site.url = f"http://127.0.0.1:{port}"
    env = {"PATH": node_path(), "PORT": str(port), "ROUNDEL_URL": f"http://127.0.0.1:{site.roundel_port}{path}"}
    with listening(["npm", "start"], port, env=env, cwd=example, stdout=subprocess.DEVNULL):
        await site.start_roundel()
        try:
            yield site
        finally:
            await site.stop_roundel()
