"""The way in of `useChat`. It sends only its last message, as the SDK's manual suggests for a server with history."""

import json
import uuid

from tests.conversation_suite.drivers import HttpDriver, Reply


class AiSdk(HttpDriver):
    @staticmethod
    def map(host, select):
        host.map_ai_sdk("/{agent}/chat", select=select)

    async def start(self, text):
        await self._start({"id": uuid.uuid4().hex, "role": "user", "parts": [{"type": "text", "text": text}]})

    async def start_answer(self, approval, approved):
        message_id, request = approval
        answer = {"id": request["approvalId"], "approved": approved}
        part = {"type": "tool-any", "toolCallId": request["toolCallId"], "providerExecuted": True}
        parts = [{"type": "step-start"}, part | {"state": "approval-responded", "approval": answer}]
        await self._start({"id": message_id, "role": "assistant", "parts": parts})

    async def _start(self, message):
        self._stream = await self.request("POST", "/chat", {"id": self.thread_id, "message": message})

    async def finish(self):
        *lines, done = [line[6:] for line in (await self._stream.read()).splitlines() if line.startswith(b"data: ")]
        assert done == b"[DONE]"
        chunks = list(map(json.loads, lines))
        text = "".join(chunk["delta"] for chunk in chunks if chunk["type"] == "text-delta")
        message_id = next((chunk["messageId"] for chunk in chunks if chunk["type"] == "start"), None)
        approvals = [(message_id, chunk) for chunk in chunks if chunk["type"] == "tool-approval-request"]
        status = {"finish": "finished", "error": "failed", "abort": "stopped"}[chunks[-1]["type"]]
        return Reply("paused" if approvals else status, text, approvals, chunks)

    async def cancel(self):
        await self.fetch("POST", f"/chat/{self.thread_id}/stop")

    async def read(self):
        return await self.fetch("GET", f"/chat/threads/{self.thread_id}")

    async def rejoin(self):
        return await self.fetch("GET", f"/chat/{self.thread_id}/stream")

    async def delete(self):
        await self.fetch("DELETE", f"/chat/threads/{self.thread_id}")
