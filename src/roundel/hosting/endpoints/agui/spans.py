"""What a relayed stream has left open, in case another source must finish it."""

from typing import Any

from msgspec import json

_TEXT = b'data: {"type":"TEXT_MESSAGE_CONTENT"'
_ENDS = {
    "TEXT_MESSAGE_START": ("TEXT_MESSAGE_END", "messageId"),
    "REASONING_START": ("REASONING_END", "messageId"),
    "REASONING_MESSAGE_START": ("REASONING_MESSAGE_END", "messageId"),
    "TOOL_CALL_START": ("TOOL_CALL_END", "toolCallId"),
    "STEP_STARTED": ("STEP_FINISHED", "stepName"),
    "SUBAGENT_STARTED": ("SUBAGENT_FINISHED", "subagentRunId"),
}
_FIELDS = dict(_ENDS.values())


class Spans:
    """Watches numbered frames go by. `ended` says that the terminal event was among them."""

    def __init__(self) -> None:
        self.ended = False
        self._owed: list[dict[str, Any]] = []

    def see(self, frame: bytes) -> None:
        line = frame.partition(b"\n")[2]
        if line.startswith(_TEXT):
            return
        event = json.decode(line.removeprefix(b"data: "))
        kind = event["type"].replace("SUBAGENT_ERROR", "SUBAGENT_FINISHED")
        if kind in _ENDS:
            self._owed.append(_end(event, *_ENDS[kind]))
        elif kind in _FIELDS and (end := _end(event, kind, _FIELDS[kind])) in self._owed:
            self._owed.remove(end)
        self.ended = kind in ("RUN_FINISHED", "RUN_ERROR")

    def closing(self) -> list[bytes]:
        """The events that close what is open, innermost first."""
        return [json.encode(event) for event in reversed(self._owed)]


def _end(event: dict[str, Any], kind: str, field: str) -> dict[str, Any]:
    return {"type": kind} | {name: event[name] for name in (field, "subagentRunId") if name in event}
