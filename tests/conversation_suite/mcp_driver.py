"""The way in of an MCP client, at protocol version 2026-07-28."""

import asyncio
import json

from tests.conversation_suite.drivers import Driver, RefusedError, Reply

VERSION = "2026-07-28"
META = {
    "io.modelcontextprotocol/protocolVersion": VERSION,
    "io.modelcontextprotocol/clientCapabilities": {"elicitation": {"form": {}}},
    "progressToken": 1,
}


class Mcp(Driver):
    stride = 3

    @staticmethod
    def map(host, select):
        host.map_mcp("/{agent}/mcp", select=select)

    async def start(self, text):
        self._arguments = {"message": text, "thread_id": self.thread_id}
        await self._start(arguments=self._arguments)

    async def start_answer(self, approval, approved):
        id, state = approval
        form = {"action": "accept", "content": {"approve": approved}}
        await self._start(arguments=self._arguments, inputResponses={id: form}, requestState=state)

    async def _start(self, **params):
        """A run reports progress at once, so an answer that is no stream had no run."""
        self._has_left = False
        self._response = await self._call(params)
        if self._response.content_type != "text/event-stream":
            raise RefusedError(await self._response.text())

    async def _call(self, params):
        headers = {
            "authorization": f"Bearer {self.owner.tenant}:{self.owner.user}",
            "accept": "application/json, text/event-stream",
            "mcp-protocol-version": VERSION,
            "mcp-method": "tools/call",
            "mcp-name": self.agent,
        }
        params = {"name": self.agent, "_meta": META} | params
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        return await self.site.http.post(f"/{self.agent}/mcp", json=body, headers=headers)

    async def finish(self):
        if self._has_left:
            return await self._as_stored()
        messages = await _messages(self._response)
        result = messages[-1]["result"]
        if result["resultType"] == "input_required":
            return Reply("paused", "", [(id, result["requestState"]) for id in result["inputRequests"]], messages)
        content = result["structuredContent"]
        return Reply(content["status"], content["text"], raw=messages)

    async def _as_stored(self):
        while (run := await self._last_run()).status == "running":
            await asyncio.sleep(0.05)
        return Reply({"cancelled": "stopped"}.get(run.status, run.status), raw=run)

    async def _last_run(self):
        """A run is listed from its first save, which it does not wait for."""
        while True:
            async for run in self.site.host.runs.list(user=self.owner.user, agent=self.agent):
                return run
            await asyncio.sleep(0.05)

    async def cancel(self):
        """Hanging up is MCP's only way. A durable run outlives that, so the application stops it."""
        if self.site.host.runtime.queue:
            async with self.thread.access() as access:
                await access.cancel(self.thread_id, (await self._last_run()).id)
        else:
            self._has_left = True
            self._response.close()

    async def read(self):
        [*_, last] = await _messages(await self._call({"arguments": {"thread_id": self.thread_id}}))
        is_unknown = last["result"].get("structuredContent", {}).get("error") == "thread_not_found"
        return None if is_unknown else last["result"]

    async def rejoin(self):
        return await self.read()


async def _messages(response):
    if response.content_type == "application/json":
        return [await response.json()]
    return [json.loads(line[6:]) for line in (await response.read()).splitlines() if line.startswith(b"data: ")]
