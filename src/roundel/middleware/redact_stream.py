"""Redacts a run's updates as they pass."""

from collections.abc import Callable
from typing import Protocol

from msgspec import structs

from roundel.chat.updates import (
    CallDelta,
    CallStarted,
    Custom,
    Emit,
    MessageDone,
    Notice,
    Progress,
    ReasoningDelta,
    StateChanged,
    StepFinished,
    StepStarted,
    SubagentFinished,
    SubagentUpdate,
    TextDelta,
    Update,
)
from roundel.content.messages import Message
from roundel.middleware.rewriting import Rewriter, changed

_FIELDS_WITH_TEXT: dict[type[Update], tuple[str, ...]] = {
    Progress: ("message", "data"),
    Custom: ("value",),
    StateChanged: ("state",),
    Notice: ("message",),
    StepStarted: ("name",),
    StepFinished: ("name",),
}


class TextStream(Protocol):
    """Redacts one text that arrives in pieces."""

    def feed(self, piece: str) -> str:
        """Take a piece, and return what can be let out now."""

    def end(self) -> str:
        """Return the rest."""


class Redaction:
    """What all the streams of one run share. `latest` is the update that one of them has just let out."""

    __slots__ = ("latest", "new_stream", "rewriter")

    def __init__(self, rewriter: Rewriter, new_stream: Callable[[], TextStream]) -> None:
        self.rewriter = rewriter
        self.new_stream = new_stream
        self.latest: Update | None = None


class RedactedStream:
    """One speaker's updates. What is held back when a run breaks off is never sent: it may be half of a value.

    A call is held until its message is whole, since JSON can spell a value in ways that only parsing shows.
    """

    __slots__ = ("_calls", "_emit", "_run", "_subagents", "_texts", "_thoughts")

    def __init__(self, run: Redaction, emit: Emit) -> None:
        self._run = run
        self._emit = emit
        self._texts: dict[str, TextStream] = {}
        self._thoughts: dict[str, TextStream] = {}
        self._calls: set[str] = set()
        self._subagents: dict[str, RedactedStream] = {}

    def emit(self, update: Update) -> None:
        # Updates are pushed, so one that a stream further in has redacted arrives while it is still the latest.
        if update is self._run.latest and not self._texts and not self._thoughts:
            self._emit(update)
        elif type(update) is TextDelta:
            if self._thoughts:
                self._end_thought(update.message_id)
            stream = self._texts.get(update.message_id) or self._stream(self._texts, update.message_id)
            text = stream.feed(update.text)
            if text:
                if text != update.text:
                    update = structs.replace(update, text=text)
                self._run.latest = update  # as `_send` does, without a call for each token
                self._emit(update)
        elif type(update) is ReasoningDelta:
            text = self._stream(self._thoughts, update.message_id).feed(update.delta)
            if text:
                self._send(structs.replace(update, delta=text))
        elif type(update) is CallStarted:
            self._calls.add(update.call_id)
        elif type(update) is MessageDone:
            message = self._run.rewriter.message(update.message)
            self.end_message(message)
            self._send(changed(update, message=message))
        elif type(update) is SubagentUpdate:
            self._subagent(update.subagent_id).emit(update.update)
        elif type(update) is not CallDelta:
            if type(update) is SubagentFinished:
                self._subagents.pop(update.subagent_id, None)
            names = _FIELDS_WITH_TEXT.get(type(update), ())
            fields = {name: self._run.rewriter.data(getattr(update, name)) for name in names}
            self._send(changed(update, **fields))

    def serves(self, run: Redaction) -> bool:
        return self._run is run

    def end_message(self, message: Message) -> None:
        """Let out what was held of a message, which is given here as it was redacted."""
        self._end_thought(message.id)
        text = _end(self._texts, message.id)
        if text:
            self._send(TextDelta(message.id, text))
        for call in message.tool_calls:
            if call.id in self._calls:
                self._calls.remove(call.id)
                self._send(CallStarted(message.id, call.id, call.name))
                self._send(CallDelta(call.id, call.arguments_json))

    def _end_thought(self, message_id: str) -> None:
        text = _end(self._thoughts, message_id)
        if text:
            self._send(ReasoningDelta(message_id, text))

    def _stream(self, streams: dict[str, TextStream], message_id: str) -> TextStream:
        if message_id not in streams:
            streams[message_id] = self._run.new_stream()
        return streams[message_id]

    def _subagent(self, id: str) -> "RedactedStream":
        if id not in self._subagents:
            self._subagents[id] = RedactedStream(self._run, lambda update: self._send(SubagentUpdate(id, update)))
        return self._subagents[id]

    def _send(self, update: Update) -> None:
        self._run.latest = update
        self._emit(update)


def _end(streams: dict[str, TextStream], message_id: str) -> str:
    """Remove a message's stream, and return what it still held."""
    if message_id not in streams:
        return ""
    return streams.pop(message_id).end()
