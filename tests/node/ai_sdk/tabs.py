"""Chats in the real `ai` package, as a test sees them."""

import asyncio
import json
from contextlib import asynccontextmanager
from pathlib import Path

from tests.support.programs import node_project

HERE = Path(__file__).parent


class Browser:
    """One Node process."""

    def __init__(self, process):
        self._process = process

    async def ask(self, command, **given):
        self._process.stdin.write(json.dumps({"command": command, **given}).encode() + b"\n")
        return json.loads(await asyncio.wait_for(self._process.stdout.readline(), 60))

    async def open(self, client, *, load=False, headers=None, **body):
        """A tab on the thread "t" of a test client's path. With `load`, it begins with the stored messages."""
        messages = (await client.thread())["messages"] if load else []
        headers = client.headers | (headers or {})
        number = await self.ask("open", id="t", api=client.url, headers=headers, body=body, messages=messages)
        return await Tab(self, number).look()


@asynccontextmanager
async def launch(package):
    pipe = asyncio.subprocess.PIPE
    command = [node_project(HERE), HERE / "puppet.mjs", package]
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, limit=1 << 24)
    try:
        yield Browser(process)
    finally:
        process.stdin.close()
        await process.wait()


class Tab:
    """One chat: its `messages`, `status`, `error` and `posts`, and the `data` and `calls` that it was told of."""

    def __init__(self, browser, number):
        self._browser = browser
        self._number = number

    async def look(self, until=None):
        vars(self).update(await self._browser.ask("look", number=self._number, until=until))
        return self

    async def do(self, method, argument=None, *, until=None):
        """Returns when the chat is at rest, or shows the text `until`."""
        await self._browser.ask("call", number=self._number, method=method, argument=argument)
        return await self.look(until)

    async def say(self, text, *, until=None):
        return await self.do("sendMessage", {"text": text}, until=until)

    async def answer(self, approved=True, *, until=None, **fields):
        """Answer the first open approval in the last message."""
        part = self.parts(state="approval-requested")[0]
        answer = {"id": part["approval"]["id"], "approved": approved, **fields}
        return await self.do("addToolApprovalResponse", answer, until=until)

    async def give(self, output):
        """Give the output of the first call that is left to the client."""
        part = self.parts(state="input-available", providerExecuted=False)[0]
        return await self.do("addToolOutput", {"toolCallId": part["toolCallId"], "output": output})

    def parts(self, **fields):
        """Those of the last message's parts that have these fields."""
        return [part for part in self.messages[-1]["parts"] if fields.items() <= part.items()]

    @property
    def lines(self):
        """For each message, a string for each of its texts and calls."""
        return [[line for part in message["parts"] if (line := _line(part))] for message in self.messages]

    @property
    def notices(self):
        return [part["data"]["code"] for part in self.data if part["type"] == "data-roundel-notice"]


def _line(part):
    if "toolCallId" not in part:
        return part.get("text")
    outcome = part.get("output") or part.get("errorText") or part["state"]
    return f"{part['type'].removeprefix('tool-')}: {outcome}"
