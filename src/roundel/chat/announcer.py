"""Makes the updates tell the whole response, whether or not its author streamed it."""

from collections.abc import Callable, Iterable
from typing import Any

from roundel.chat.exchange import Response
from roundel.chat.updates import CallDelta, CallStarted, Emit, MessageDone, ReasoningDelta, TextDelta, Update
from roundel.content.messages import Message, Reasoning, Text, ToolCall
from roundel.errors import UsageError


def spell_out(message: Message, emit: Emit) -> None:
    """Emit the deltas that streaming this message would have."""
    if message.role != "assistant":
        return
    for part in message.parts:
        if type(part) is Text and part.text:
            emit(TextDelta(message.id, part.text))
        elif type(part) is Reasoning and part.text:
            emit(ReasoningDelta(message.id, part.text))
        elif type(part) is ToolCall:
            emit(CallStarted(message.id, part.id, part.name))
            emit(CallDelta(part.id, part.arguments_json))


class Announcer:
    """Passes updates on, so that each message gets its deltas and then one `MessageDone`.

    `on_done` is given each whole message, and the text that was streamed of it, if any was.
    """

    __slots__ = ("_done", "_emit", "_on_done", "_open", "calls")

    def __init__(self, emit: Emit, on_done: Callable[[Message, str | None], None] | None = None) -> None:
        self._emit = emit
        self._on_done = on_done
        self._open: dict[str, list[str]] = {}
        self._done: dict[str, None] = {}  # an empty set is several times the size
        self.calls: list[str] = []  # the ids of the calls that began

    def emit(self, update: Update) -> None:
        if type(update) is TextDelta:
            try:
                self._open[update.message_id].append(update.text)
            except KeyError:
                self._open[update.message_id] = [update.text]
        elif type(update) is CallStarted:
            self._open.setdefault(update.message_id, [])
            self.calls.append(update.call_id)
        elif type(update) is ReasoningDelta:
            self._open.setdefault(update.message_id, [])
        elif type(update) is MessageDone:
            return self.announce([update.message], update.conversation_id)
        return self._emit(update)

    def announce(self, messages: Iterable[Message], conversation_id: str | None = None) -> None:
        """Emit whatever has not been said about these messages."""
        for message in messages:
            if message.id in self._done:
                continue
            self._done[message.id] = None
            pieces = self._open.pop(message.id, None)
            if pieces is None:
                spell_out(message, self._emit)
            if self._on_done:
                self._on_done(message, "".join(pieces) if pieces else None)
            self._emit(MessageDone(message, conversation_id=conversation_id))

    @property
    def count(self) -> int:
        """How many messages have begun."""
        return len(self._open) + len(self._done)

    def knows(self, message: Message) -> bool:
        """Whether any of this message has been emitted."""
        return message.id in self._done or message.id in self._open

    def unfinished(self) -> list[Message]:
        """The text of messages that began and did not end."""
        texts = ((id, "".join(pieces)) for id, pieces in self._open.items())
        return [Message("assistant", text, id, cut_short="cancelled") for id, text in texts if text]


def checked(response: object, source: object) -> Response[Any]:
    """Raise unless `source` returned a `Response`. That is the commonest mistake in a custom `respond`."""
    if not isinstance(response, Response):
        source = getattr(source, "__self__", source)
        name = getattr(source, "__name__", None) or f"{type(source).__name__}.respond"
        raise UsageError(f"{name} returned {type(response).__name__}. Return a Response, such as Response.of(text).")
    return response
