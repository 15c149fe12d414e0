"""One driver for each way into a host. A new endpoint needs a subclass of `Driver`, and a place in `site.DRIVERS`."""

import json
import uuid
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, field

from roundel.errors import RoundelError, RunError
from roundel.hosting.endpoints.openai.records import Address
from tests.support.agui import Run, approve, user


@dataclass
class Reply:
    """How a turn ended: "finished", "paused", "failed" or "stopped". `raw` is all that the client got."""

    status: str
    text: str = ""
    approvals: list = field(default_factory=list)
    raw: object = None


class RefusedError(Exception):
    """The host did not accept a request."""


class Driver(ABC):
    """One client's side of one conversation."""

    hides_errors = True
    stride = 1
    """With 3, each scenario is held by every third agent, unless the suite is run in full."""

    def __init__(self, site, agent, owner):
        self.site = site
        self.agent = agent
        self.owner = owner
        self.thread_id = "t"

    @staticmethod
    @abstractmethod
    def map(host, select):
        """Serve, under `/{agent}`, the agent that `select` returns."""

    @abstractmethod
    async def start(self, text):
        """Send a message, and return once its run has begun."""

    @abstractmethod
    async def start_answer(self, approval, approved):
        """Likewise, for the answer to one of a reply's approvals."""

    @abstractmethod
    async def finish(self):
        """The `Reply` of the latest run."""

    @abstractmethod
    async def cancel(self):
        """Ask the latest run to stop."""

    @abstractmethod
    async def read(self):
        """All that this way in shows of the conversation, or None if it knows of none."""

    @abstractmethod
    async def rejoin(self):
        """All that a client gets which comes back for the latest run, after its end."""

    async def delete(self):
        """The application does it, unless the protocol has a way."""
        await self.thread.delete()

    @property
    def thread(self):
        return self.site.host.thread(self.agent, self.thread_id, owner=self.owner)


class Code(Driver):
    hides_errors = False

    @staticmethod
    def map(host, select):
        """Code needs no route."""

    async def start(self, text):
        await self._start(text, uuid.uuid4().hex, [])

    async def start_answer(self, approval, approved):
        await self._start(None, uuid.uuid4().hex, [approval.approve() if approved else approval.refuse()])

    async def _start(self, text, run_id, resume):
        try:
            self._run = await self.thread.start(text, run_id=run_id, resume=resume)
        except RoundelError as error:
            raise RefusedError(error) from error

    async def finish(self):
        try:
            response = await self._run.response()
        except Exception as error:
            was_stopped = isinstance(error, RunError) and error.code == "cancelled"
            return Reply("stopped" if was_stopped else "failed", raw=error)
        return Reply("paused" if response.approvals else "finished", response.text, list(response.approvals), response)

    async def cancel(self):
        await self._run.cancel()

    async def read(self):
        return await self.thread.read()

    async def rejoin(self):
        await self._start("The same id runs nothing.", self._run.id, [])
        updates = []
        with suppress(RunError):
            async for update in self._run.updates():
                updates.append(update)
        return updates, await self.finish()


class HttpDriver(Driver):
    async def request(self, method, path, body=None):
        headers = {"authorization": f"Bearer {self.owner.tenant}:{self.owner.user}"}
        response = await self.site.http.request(method, f"/{self.agent}{path}", json=body, headers=headers)
        if response.status >= 400:
            raise RefusedError(response.status, await response.text())
        return response

    async def fetch(self, method, path, body=None):
        """The whole answer, or None for a 404."""
        try:
            return await (await self.request(method, path, body)).text()
        except RefusedError as error:
            if error.args[0] != 404:
                raise
            return None

    async def open_stream(self, path, body):
        """Returns the first event. `events` has them all."""
        self._stream = await self.request("POST", path, body)
        if self._stream.content_type != "text/event-stream":
            raise RefusedError(await self._stream.text())
        line = b""
        while not line.startswith(b"data: "):
            line = await self._stream.content.readline()
            assert line, "The stream had no event."
        self._first_line = line
        return json.loads(line[6:])

    async def events(self):
        lines = [self._first_line, *(await self._stream.content.read()).splitlines()]
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]


class AgUi(HttpDriver):
    @staticmethod
    def map(host, select):
        host.map_agui("/{agent}/agui", select=select)

    async def start(self, text):
        await self._start(messages=[user(uuid.uuid4().hex, text)])

    async def start_answer(self, approval, approved):
        await self._start(messages=[], resume=[approve(approval, approved)])

    async def _start(self, **fields):
        run_id = uuid.uuid4().hex
        self._run_path = f"/agui/threads/{self.thread_id}/runs/{run_id}"
        await self.open_stream(
            "/agui", {"threadId": self.thread_id, "runId": run_id, "protocolVersion": "1.0"} | fields
        )

    async def finish(self):
        run = Run(await self.events())
        if run.last["type"] == "RUN_ERROR":
            return Reply("failed", run.text, raw=run.events)
        status = {"success": "finished", "interrupt": "paused", "cancelled": "stopped"}
        return Reply(status[run.outcome.get("type", "success")], run.text, run.interrupts, run.events)

    async def cancel(self):
        await self.fetch("POST", f"{self._run_path}/cancel", {})

    async def read(self):
        return await self.fetch("GET", f"/agui/threads/{self.thread_id}")

    async def rejoin(self):
        return await self.fetch("GET", f"{self._run_path}/events")

    async def delete(self):
        await self.fetch("DELETE", f"/agui/threads/{self.thread_id}")


class Responses(HttpDriver):
    def __init__(self, site, agent, owner):
        super().__init__(site, agent, owner)
        self._ids = []
        self._asked_by = {}

    @staticmethod
    def map(host, select):
        host.map_openai("/{agent}/v1", select=select)

    async def start(self, text):
        await self._start(text, self._ids[-1] if self._ids else None)

    async def start_answer(self, approval, approved):
        answer = {"type": "mcp_approval_response", "approval_request_id": approval, "approve": approved}
        await self._start([answer], self._asked_by[approval])

    async def _start(self, input, previous):
        body = {"model": self.agent, "input": input, "previous_response_id": previous, "stream": True}
        id = (await self.open_stream("/v1/responses", body))["response"]["id"]
        self.thread_id = Address.parse(id).thread
        self._ids.append(id)

    async def finish(self):
        events = await self.events()
        response = events[-1]["response"]
        text = "".join(event["delta"] for event in events if event["type"] == "response.output_text.delta")
        approvals = [item["id"] for item in response["output"] if item["type"] == "mcp_approval_request"]
        self._asked_by |= dict.fromkeys(approvals, response["id"])
        status = {"completed": "finished", "incomplete": "finished", "failed": "failed", "cancelled": "stopped"}[
            response["status"]
        ]
        return Reply("paused" if approvals else status, text, approvals, events)

    async def cancel(self):
        await self.fetch("POST", f"/v1/responses/{self._ids[-1]}/cancel", {})

    async def read(self):
        found = [await self.fetch("GET", f"/v1/responses/{id}") for id in self._ids]
        return found if any(found) else None

    async def rejoin(self):
        return await self.fetch("GET", f"/v1/responses/{self._ids[-1]}?stream=true")

    async def delete(self):
        for id in reversed(self._ids):
            await self.fetch("DELETE", f"/v1/responses/{id}")


class A2a(HttpDriver):
    @staticmethod
    def map(host, select):
        host.map_a2a("/{agent}/a2a", select=select)

    async def start(self, text):
        await self._start(self._message({"text": text}))

    async def start_answer(self, approval, approved):
        task_id, approval_id = approval
        await self._start(self._message({"data": {"approvalId": approval_id, "approved": approved}}, taskId=task_id))

    def _message(self, part, **ids):
        return {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [part], "contextId": self.thread_id} | ids

    async def _start(self, message):
        self._sent = _rpc("SendStreamingMessage", message=message)
        self._task_id = (await self.open_stream("/a2a", self._sent))["result"]["task"]["id"]

    async def finish(self):
        results = [event["result"] for event in await self.events()]
        status = results[-1]["statusUpdate"]["status"]
        artifacts = [each["artifactUpdate"]["artifact"] for each in results if "artifactUpdate" in each]
        text = "".join(part["text"] for artifact in artifacts for part in artifact["parts"])
        data = [part["data"] for part in status.get("message", {}).get("parts", ()) if "data" in part]
        approvals = [(self._task_id, each["id"]) for part in data for each in part.get("approvals", ())]
        states = {"COMPLETED": "finished", "INPUT_REQUIRED": "paused", "FAILED": "failed", "CANCELED": "stopped"}
        return Reply(states[status["state"].removeprefix("TASK_STATE_")], text, approvals, results)

    async def cancel(self):
        await self.fetch("POST", "/a2a", _rpc("CancelTask", id=self._task_id))

    async def read(self):
        listing = await self.fetch("POST", "/a2a", _rpc("ListTasks", contextId=self.thread_id, includeArtifacts=True))
        return json.loads(listing)["result"]["tasks"] or None

    async def rejoin(self):
        """A task that has ended cannot be subscribed to, but its message can be sent again."""
        return await self.fetch("POST", "/a2a", self._sent)


def _rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
