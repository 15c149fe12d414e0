"""Puts a run's spans into its last save."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from msgspec import Raw, json, structs

from roundel.agents.turn import for_model
from roundel.chat.options import ChatOptions, ToolSpec
from roundel.chat.spans import NOT_TRACED, ModelSpan, Span
from roundel.content.messages import Message
from roundel.content.pairing import paired
from roundel.sessions.history import History
from roundel.sessions.runs import RunRecord
from roundel.sessions.session import Session
from roundel.sessions.traces import Piece, SpanStatus, StoredAttempt, StoredPrompt, StoredSpan, text_row
from roundel.sessions.values import Lasts, Slot
from roundel.tools.context import Paused
from roundel.tools.tool import Tool, as_tool

log = logging.getLogger("roundel.hosting")

_KEPT = Slot("traced-texts", list[str], Lasts.THREAD)
"""The names of the texts that a recent run used. Any other is written again, over its own row if it has one."""
_PIECES_IN_TEXT = 32
_BYTES_IN_RECORD = 4096
_encode = json.Encoder(enc_hook=lambda value: getattr(value, "__name__", type(value).__name__)).encode


def save_trace(root: Span, session: Session, record: RunRecord, given: Sequence[Message]) -> None:
    """Add this attempt to the record. `given` is its input before any middleware. A run never fails for its trace."""
    if not root.children:
        return
    history = session.history
    writer = _TraceWriter(root, session, given)
    try:
        attempt = StoredAttempt(history.first_entry, history.next_entry, history.head, writer.spans_in(root))
        texts = writer.new_texts
        if record.first_entry == 0 and sum(map(len, texts.values())) <= _BYTES_IN_RECORD:
            attempt.texts = dict(zip(texts, map(Raw, texts.values()), strict=True))
            texts.clear()
        earlier = json.decode(record.trace, type=list[Raw]) if record.trace else []
        record.trace = Raw(_encode([*earlier, attempt]))
    except Exception as error:
        log.error("The trace of run %r could not be saved: %r", record.id, error)
        return
    session.contents.run_has_changed = True
    for name, text in writer.new_texts.items():
        session.contents.write(text_row(name, text, record.first_entry))
    if writer.new_texts:
        session.write(_KEPT, list(writer.used))


def as_for_model(history: History) -> list[Message]:
    """What a trace's slices are of: the branch in the order of a prompt, so that a prompt is only a few."""
    return paired(for_model(history.branch))


class _TraceWriter:
    """Turns one attempt's spans into their stored form.

    The thread holds only what middleware let through, so a reference to it is always safe. Any other text is withheld
    if it may be, or be made from, something that middleware replaced or stopped.
    """

    def __init__(self, root: Span, session: Session, given: Sequence[Message]) -> None:
        self.new_texts: dict[str, bytes] = {}
        self.used: dict[str, None] = {}
        self._root = root
        self._session = session
        self._given = given
        self._kept = set(session.read(_KEPT) or ())
        self._names: dict[int, str] = {}  # by the `id()` of what the spans hold: messages, options and lists of tools
        self._has_asked = False

    def spans_in(self, parent: Span, *, is_nested: bool = False) -> list[StoredSpan]:
        spans = []
        for span in parent.children:
            if span.kind is None or (type(span) is ModelSpan and not span.is_sent):
                spans += self.spans_in(span, is_nested=is_nested)
                continue
            stored = StoredSpan(span.kind, span.name, span.started, span.ended or time.time(), call_id=span.call_id)
            if span.error or span.ended is None:
                stored.status, stored.error = _outcome(span)
            if type(span) is ModelSpan:
                self._add_exchange(stored, span, is_nested=is_nested)
            if span.children:
                stored.children = self.spans_in(span, is_nested=True)
            spans.append(stored)
        return spans

    def _add_exchange(self, stored: StoredSpan, span: ModelSpan, *, is_nested: bool) -> None:
        if span.usages:
            stored.usage = sum(span.usages[1:], span.usages[0])
        if span.response:
            stored.output = [message.id for message in span.response.messages]
        stored.prompt = self._prompt(span, may_keep=self._may_keep(span, is_nested=is_nested))

    def _may_keep(self, span: ModelSpan, *, is_nested: bool) -> bool:
        if span.hides_text:
            return False
        asker = span.request.parent
        is_the_agents = is_nested or (asker is not None and asker.root is self._session)
        if not is_the_agents:  # it may be middleware's, which sees input and output as they were
            return not (self._input_was_changed or self._output_was_changed)
        is_first = not self._has_asked
        self._has_asked = True
        return (is_first and not is_nested) or not self._output_was_changed

    @cached_property
    def _input_was_changed(self) -> bool:
        history = self._session.history
        for message in self._given:
            position = history.on_branch.get(message.id)
            if position is None or history.at(position) != message:
                return True
        return False

    @cached_property
    def _output_was_changed(self) -> bool:
        """Whether middleware changed a reply. If that was around a model, its agent never had the reply as it was."""
        if self._session.contents.has_replaced_output:
            return True
        for span in self._root.model_calls():
            asker = span.request.parent
            if asker and span.response and not all(_has(asker.history, each) for each in span.response.messages):
                return True
        return False

    def _prompt(self, span: ModelSpan, *, may_keep: bool) -> StoredPrompt:
        options = span.request.options
        messages = span.messages
        prompt = StoredPrompt([], self._names.get(id(options)))
        if prompt.settings is None:
            prompt.settings = self._name(options, _settings(options), may_keep=may_keep)
            prompt.is_exact = prompt.settings is not None
        tools = options.tools
        if tools:
            prompt.tools = self._names.get(id(tools)) or self._name(tools, _specs(tools), may_keep=True)
        if messages == self._session.history.branch[: len(messages)]:
            prompt.leading = len(messages)
            return prompt
        for message in messages:
            self._add_message(prompt, message, may_keep=may_keep)
        # Each text holds the one before, so a prompt that only grows at its end adds little, however long it is.
        while len(prompt.pieces) > _PIECES_IN_TEXT:
            oldest = _encode(prompt.pieces[:_PIECES_IN_TEXT])
            prompt.pieces[:_PIECES_IN_TEXT] = [self._keep(oldest, may_keep=True)]
        return prompt

    @cached_property
    def _thread(self) -> list[Message]:
        return as_for_model(self._session.history)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {message.id: place for place, message in enumerate(self._thread)}

    def _add_message(self, prompt: StoredPrompt, message: Message, *, may_keep: bool) -> None:
        place = self._places.get(message.id)
        if place is not None and (self._thread[place] is message or self._thread[place] == message):
            _add_place(prompt.pieces, place)
            return
        metadata = message.metadata or {}
        if NOT_TRACED.items() <= metadata.items():
            may_keep = False
        # Without its id, which is new for each run's background, and its metadata, which no model is sent.
        name = self._names.get(id(message))
        name = name or self._name(message, structs.replace(message, id="", metadata=None), may_keep=may_keep)
        prompt.is_exact &= name is not None
        if name is None and place is not None:
            _add_place(prompt.pieces, place)
        else:
            prompt.pieces.append(name)

    def _name(self, original: object, stored: object, *, may_keep: bool) -> str | None:
        name = self._keep(_encode(stored), may_keep=may_keep)
        if name:
            self._names[id(original)] = name
        return name

    def _keep(self, text: bytes, *, may_keep: bool) -> str | None:
        """The text's name, unless it is new and may not be kept."""
        name = hashlib.sha256(text).hexdigest()[:24]
        if name not in self._kept and name not in self.used:
            if not may_keep:
                return None
            self.new_texts[name] = text
        self.used[name] = None
        return name


def _add_place(pieces: list[Piece], place: int) -> None:
    last = pieces[-1] if pieces else None
    if type(last) is tuple and last[1] == place:
        pieces[-1] = (last[0], place + 1)
    else:
        pieces.append((place, place + 1))


def _has(history: History, reply: Message) -> bool:
    """Whether the branch has this reply. It is compared by its text, since the tool loop may have changed its ids."""
    if reply.id in history.on_branch:
        kept = history.at(history.on_branch[reply.id])
        if kept is reply:
            return True
        return kept.text == reply.text and _arguments_in(kept) == _arguments_in(reply)
    text = reply.text
    return not text or any(message.text == text for message in reversed(history.branch))


def _arguments_in(message: Message) -> list[object]:
    return [call.arguments for call in message.tool_calls]


def _outcome(span: Span) -> tuple[SpanStatus, str | None]:
    """The status and error of a span that did not finish. One with no error was left behind, as after a time-out."""
    if span.error is None or issubclass(span.error, asyncio.CancelledError):
        return "cancelled", None
    if issubclass(span.error, Paused):
        return "paused", None
    return "failed", span.error.__name__ + (f" (HTTP {span.status})" if span.status else "")


def _settings(options: ChatOptions) -> ChatOptions:
    """The options without what may hold a key: headers, the extra body, and a provider's tools in its own format."""
    kinds = tuple(map(_kind_of, options.provider_tools or ()))
    return structs.replace(options, tools=(), provider_tools=kinds, extra_body=None, extra_headers=None)


def _kind_of(provider_tool: str | Mapping[str, Any]) -> str:
    return provider_tool if isinstance(provider_tool, str) else str(provider_tool.get("type", "tool"))


def _specs(tools: Sequence[Any]) -> list[ToolSpec]:
    specs = []
    for given in tools:
        tool = given if type(given) is ToolSpec else as_tool(given)
        if isinstance(tool, ToolSpec):
            specs.append(tool)
        elif isinstance(tool, Tool):
            specs.append(tool.spec)
    return specs
