"""How the load driver asks for a run in each protocol, and how it checks the answer."""

import json
import uuid
from abc import ABC, abstractmethod

from common import Json

AGENT = "support"


class BadRun(Exception):
    """A server gave a wrong answer, or none."""


class Dialect(ABC):
    """Built from the messages to send. It encodes them once, so that the driver leaves the CPU to the server."""

    headers = ""
    text_marker: bytes
    """Bytes that first appear in a response when its text begins."""
    body: bytes

    def request(self) -> bytes:
        """The body of the next run."""
        return self.body

    @abstractmethod
    def text(self, events: list[Json], tool_calls: int) -> str:
        """The answer's text. Raises `BadRun` unless the run ended well."""


class Agui(Dialect):
    """Each run has a new thread."""

    text_marker = b'"TEXT_MESSAGE_CONTENT"'

    def __init__(self, messages: list[Json]) -> None:
        named = [{"id": f"m{number}", **message} for number, message in enumerate(messages)]
        fields = {"messages": named, "state": {}, "tools": [], "context": [], "forwardedProps": {}}
        self.body = json.dumps(fields).encode()

    def request(self) -> bytes:
        return f'{{"threadId":"{uuid.uuid4()}","runId":"{uuid.uuid4()}",'.encode() + self.body.removeprefix(b"{")

    def text(self, events: list[Json], tool_calls: int) -> str:
        if events[0]["type"] != "RUN_STARTED" or events[-1]["type"] != "RUN_FINISHED":
            raise bad_ending(events)
        expect_results(events, "TOOL_CALL_RESULT", tool_calls)
        return joined_deltas(events, "TEXT_MESSAGE_CONTENT")


class AiSdk(Dialect):
    """Each run has a new chat."""

    text_marker = b'"text-delta"'

    def __init__(self, messages: list[Json]) -> None:
        named = [
            {"id": f"m{number}", "role": message["role"], "parts": [{"type": "text", "text": message["content"]}]}
            for number, message in enumerate(messages)
        ]
        self.body = json.dumps({"messages": named, "trigger": "submit-message"}).encode()

    def request(self) -> bytes:
        return f'{{"id":"{uuid.uuid4()}",'.encode() + self.body.removeprefix(b"{")

    def text(self, events: list[Json], tool_calls: int) -> str:
        if events[-1]["type"] != "finish":
            raise bad_ending(events)
        expect_results(events, "tool-output-available", tool_calls)
        return joined_deltas(events, "text-delta")


class ChatCompletions(Dialect):
    """The server's tools are unseen here. The scripted model changes its text if their results are wrong."""

    text_marker = b'"content":"t'

    def __init__(self, messages: list[Json]) -> None:
        self.body = json.dumps({"model": AGENT, "messages": messages, "stream": True}).encode()

    def text(self, events: list[Json], tool_calls: int) -> str:
        choices = [choice for event in events for choice in event.get("choices", ())]
        if not choices or choices[-1]["finish_reason"] != "stop":
            raise bad_ending(events)
        return "".join(choice["delta"].get("content") or "" for choice in choices)


class Responses(Dialect):
    """Each run is a new stored response."""

    text_marker = b'"response.output_text.delta"'

    def __init__(self, messages: list[Json]) -> None:
        self.body = json.dumps({"model": AGENT, "input": messages, "stream": True}).encode()

    def text(self, events: list[Json], tool_calls: int) -> str:
        if events[-1]["type"] != "response.completed":
            raise bad_ending(events)
        return joined_deltas(events, "response.output_text.delta")


class Mcp(Dialect):
    """Each run has a new thread, and asks for progress. A call cannot bring a history."""

    text_marker = b'"structuredContent"'
    headers = f"mcp-protocol-version: 2026-07-28\r\nmcp-method: tools/call\r\nmcp-name: {AGENT}\r\n"

    def __init__(self, messages: list[Json]) -> None:
        [message] = messages
        meta = {
            "io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientCapabilities": {},
            "progressToken": 1,
        }
        params = {"name": AGENT, "arguments": {"message": message["content"]}, "_meta": meta}
        self.body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).encode()

    def text(self, events: list[Json], tool_calls: int) -> str:
        result = events[-1].get("result", {})
        if result.get("isError") is not False:
            raise bad_ending(events)
        return result["structuredContent"]["text"]


DIALECTS: dict[str, type[Dialect]] = {
    "ai-sdk": AiSdk,
    "mcp": Mcp,
    "completions": ChatCompletions,
    "responses": Responses,
}


def dialect_at(path: str) -> type[Dialect]:
    """The last segment of a path says which protocol is served there. Any other means AG-UI."""
    return DIALECTS.get(path.rpartition("/")[2], Agui)


def bad_ending(events: list[Json]) -> BadRun:
    return BadRun(f"The run ended with {str(events[-1])[:300]}")


def expect_results(events: list[Json], event_type: str, expected: int) -> None:
    found = sum(event["type"] == event_type for event in events)
    if found != expected:
        raise BadRun(f"The run had {found} tool results, not {expected}.")


def joined_deltas(events: list[Json], event_type: str) -> str:
    return "".join(event["delta"] for event in events if event["type"] == event_type)
