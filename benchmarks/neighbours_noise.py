"""The noisy tenant of the noisy-neighbour benchmark. It is a process of its own, so as not to delay the timing.

It prints "ready" when it has prepared, begins at the first line on its input, and at the second prints what it got.
"""

import asyncio
import base64
import json
import os
import sqlite3
import sys
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

Json = dict[str, Any]
_PAUSE_AFTER_REFUSAL = 1.0


def message(content: object) -> Json:
    return {"id": uuid.uuid4().hex, "role": "user", "content": content}


def run_input(*messages: Json, thread: str | None = None, **fields: object) -> Json:
    ids = {"threadId": thread or uuid.uuid4().hex, "runId": uuid.uuid4().hex}
    return {**ids, "protocolVersion": "1.0", "messages": messages, **fields}


def events_in(stream: bytes) -> list[Json]:
    return [json.loads(line[6:]) for line in stream.split(b"\n") if line.startswith(b"data: ")]


class Noisy:
    """Each public method is one client's round. `outcomes` counts statuses, and "began" the requests that were sent."""

    def __init__(self, http: aiohttp.ClientSession, folder: Path) -> None:
        self.outcomes: Counter[str] = Counter()
        self._http = http
        self._folder = folder
        self._lock: sqlite3.Connection | None = None

    async def _post(self, path: str, body: Json | AsyncIterator[bytes], bytes_a_second: float = 0) -> bytes:
        self.outcomes["began"] += 1
        stream = bytearray()
        try:
            async with self._http.post(path, data=json.dumps(body) if isinstance(body, dict) else body) as response:
                self.outcomes[str(response.status)] += 1
                async for chunk in response.content.iter_any():
                    stream += chunk
                    await asyncio.sleep(len(chunk) / bytes_a_second if bytes_a_second else 0)
                if response.ok:
                    return bytes(stream)
        except aiohttp.ClientError:
            self.outcomes["cut"] += 1
        await asyncio.sleep(_PAUSE_AFTER_REFUSAL)
        return b""

    async def say(self, path: str, text: str) -> None:
        await self._post(path, run_input(message(text)))

    async def large_body(self) -> None:
        async def body() -> AsyncIterator[bytes]:
            before, after = json.dumps(run_input(message("@"))).encode().split(b"@")
            yield before
            for _ in range(30):
                yield b"x" * 1_000_000
            yield after

        await self._post("/tools", body())

    async def stalled_upload(self) -> None:
        async def body() -> AsyncIterator[bytes]:
            yield b"{"
            await asyncio.Future()

        await self._post("/tools", body())

    async def store_state(self) -> None:
        state = {str(key): 0 for key in range(999_000)}
        assert await self._post("/tools", run_input(message("Hi"), thread="state", state=state))

    async def turn_on_state(self) -> None:
        await self._post("/tools", run_input(message("Hi"), thread="state"))

    async def approve_many(self) -> None:
        asking = run_input(message("800 refund"))
        if stream := await self._post("/tools", asking):
            interrupts = events_in(stream)[-1]["outcome"]["interrupts"]
            yes = [
                {"interruptId": each["id"], "status": "resolved", "payload": {"approved": True}} for each in interrupts
            ]
            await self._post("/tools", run_input(thread=asking["threadId"], resume=yes))

    async def resend_photos(self) -> None:
        """Sends back the transcript as the host shows it, with one more 4 MB photo each time."""
        thread, transcript = uuid.uuid4().hex, []
        for _ in range(12):
            source = {
                "type": "data",
                "mimeType": "image/png",
                "value": base64.b64encode(os.urandom(4_000_000)).decode(),
            }
            photo = message([{"type": "text", "text": "See"}, {"type": "image", "source": source}])
            await self._post("/tools", run_input(*transcript, photo, thread=thread))
            async with self._http.get(f"/tools/threads/{thread}") as response:
                if response.ok:
                    transcript = (await response.json())["messages"]

    async def read_results_slowly(self) -> None:
        await self._post("/tools", run_input(message("3 export")), bytes_a_second=4e6)

    async def hang_queue(self) -> None:
        self._lock = sqlite3.connect(self._folder / "queue.db", isolation_level=None)
        self._lock.execute("BEGIN EXCLUSIVE")


@dataclass(frozen=True)
class Noise:
    """`clients` repeat `round` with no pause. `rival` is the path and text of the quiet tenant's run of that kind."""

    clients: int
    round: Callable[[Noisy], Awaitable[None]]
    rival: tuple[str, str] | None = None
    prepare: Callable[[Noisy], Awaitable[None]] | None = None


def saying(path: str, text: str) -> Callable[[Noisy], Awaitable[None]]:
    return lambda noisy: noisy.say(path, text)


_CODE = ("/tools", "1 run_code 6 * 7")
NOISES = {
    "bodies": Noise(40, Noisy.large_body),
    "stuck-tools": Noise(1000, saying("/tools", "4 stick"), ("/tools", "1 add")),
    "busy-tool": Noise(1, saying("/tools", "1 compute"), ("/tools", "1 add")),
    "sync-steps": Noise(1000, saying("/steps", "5"), ("/steps", "0")),
    "sleeping-code": Noise(8, saying("/tools", "128 run_code import time; time.sleep(9)"), _CODE),
    "busy-code": Noise(8, saying("/tools", "128 run_code while True: pass"), _CODE),
    "durable": Noise(1000, saying("/queued", "4"), ("/queued", "0")),
    "state": Noise(1, Noisy.turn_on_state, prepare=Noisy.store_state),
    "approvals": Noise(8, Noisy.approve_many),
    "attachments": Noise(8, Noisy.resend_photos),
    "results": Noise(8, Noisy.read_results_slowly),
    "uploads": Noise(1000, Noisy.stalled_upload),
    "hung-queue": Noise(1000, saying("/queued", "0"), prepare=Noisy.hang_queue),
    "hung-mcp": Noise(1000, saying("/mcp", "1 hang")),
    "silent-model": Noise(1000, saying("/silent", "Hi")),
}


def session(url: str, key: str, seconds: float | None = None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        url,
        headers={"x-api-key": key, "content-type": "application/json"},
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=seconds),
    )


async def main(name: str, url: str, folder: str, most_clients: str) -> None:
    noise = NOISES[name]
    async with session(url, "noisy") as http:
        noisy = Noisy(http, Path(folder))

        async def repeat() -> None:
            while True:
                await noise.round(noisy)

        if noise.prepare:
            await noise.prepare(noisy)
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.readline)
        async with asyncio.TaskGroup() as group:
            clients = [group.create_task(repeat()) for _ in range(min(noise.clients, int(most_clients)))]
            await asyncio.to_thread(sys.stdin.readline)
            print(json.dumps(noisy.outcomes), flush=True)
            for client in clients:
                client.cancel()


if __name__ == "__main__":
    os.nice(10)  # real clients are on other machines
    asyncio.run(main(*sys.argv[1:]))
