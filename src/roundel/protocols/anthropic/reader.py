"""Reads a reply from Anthropic's Messages API."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct, json, structs

from roundel.chat.builder import Draft, ReplyBuilder
from roundel.chat.exchange import FinishReason, Usage
from roundel.errors import ProviderError
from roundel.protocols.failures import UNREADABLE, provider_error
from roundel.protocols.reader import MalformedError, Reader
from roundel.protocols.sse import Event

_FINISH: dict[str, FinishReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",
    "refusal": "refusal",
}


class _OutputDetails(Struct, gc=False):
    thinking_tokens: int | None = None


class _Usage(Struct, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens_details: _OutputDetails | None = None


class _Block(Struct, gc=False):
    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: Any = None
    id: str | None = None
    name: str | None = None
    input: Any = None


class _Delta(Struct, gc=False):
    text: str | None = None
    partial_json: str | None = None
    thinking: str | None = None
    signature: str | None = None
    stop_reason: str | None = None


class _Message(Struct, gc=False):
    id: str | None = None
    model: Any = None
    content: list[_Block] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None


class _Event(Struct, gc=False):
    type: str = ""
    index: int | None = None
    delta: _Delta | None = None
    content_block: _Block | None = None
    message: _Message | str | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_event = json.Decoder(_Event).decode


class MessagesReader(Reader):
    """A `Reasoning` part's `opaque` is its block without the words. Thinking that was never signed has none."""

    def __init__(self, reply: ReplyBuilder, provider: str, model: str, max_tokens: int | None = None) -> None:
        super().__init__(reply, provider, model, max_tokens)
        self._calls: dict[int | None, Draft | None] = {}
        self._inputs: list[tuple[Draft, object]] = []
        self._signatures: dict[Draft, list[str]] = {}
        self._thought: Draft | None = None
        self._counts = _Usage()

    def _read(self, events: Sequence[Event]) -> None:
        text = self._reply.text
        for name, data in events:
            try:
                event = _decode_event(data)
            except UNREADABLE as error:
                if data.strip() != b"[DONE]":
                    self._skip_unreadable(name, data, error)
                continue
            kind, delta = event.type or name.decode(), event.delta
            if kind == "content_block_delta" and delta:
                if delta.text:
                    text(delta.text)
                else:
                    self._read_delta(event.index, delta)
            elif kind == "content_block_start" and event.content_block:
                self._begin(event.index, event.content_block)
            elif kind == "message_start" and isinstance(event.message, _Message):
                self._read_message(event.message)
            elif kind == "message_delta":
                self._read_ending(delta.stop_reason if delta else None, event.usage)
            elif kind == "message_stop":
                return self._end()
            elif kind == "error" or name == b"error" or event.error:
                raise provider_error(data)

    def _read_whole(self, body: bytes) -> None:
        message = json.decode(body, type=_Message)
        if message.content is None:
            raise provider_error(body)
        self._read_message(message)
        self._end()

    def _read_message(self, message: _Message) -> None:
        self._identify(message.id, message.model)
        for index, block in enumerate(message.content or ()):
            self._begin(index, block)
        self._read_ending(message.stop_reason, message.usage)

    def _begin(self, index: int | None, block: _Block) -> None:
        self._count_item()
        self._calls[index] = None  # a tool that the server runs itself streams arguments too
        if block.type == "text":
            self._reply.text(block.text or "")
        elif block.type == "thinking":
            self._thought = self._reply.reasoning(block.thinking or "", new=True)
            self._signatures[self._thought] = [block.signature or ""]
        elif block.type == "redacted_thinking":
            self._reply.reasoning(new=True).opaque = {"type": block.type, "data": block.data}
        elif block.type == "tool_use":
            call = self._calls[index] = self._reply.call(block.name or "", block.id)
            self._inputs.append((call, block.input))

    def _read_delta(self, index: int | None, delta: _Delta) -> None:
        if delta.thinking:
            self._reply.reasoning(delta.thinking)
        elif delta.signature and self._thought:
            self._signatures[self._thought].append(delta.signature)
        elif delta.partial_json:
            if index not in self._calls:
                raise MalformedError("The model's server sent arguments for a call that it never began.")
            if call := self._calls[index]:
                self._reply.arguments(call, delta.partial_json)

    def _read_ending(self, reason: str | None, usage: _Usage | None) -> None:
        if reason == "schema_enforcement_failed":
            raise ProviderError("The model's server could not make the answer fit its schema.")
        self._reason = _FINISH.get(reason or "", self._reason)
        if usage:  # each count is a running total, and one that is left out stands
            given = {name: count for name, count in structs.asdict(usage).items() if count}
            counts = self._counts = structs.replace(self._counts, **given)
            read, written = counts.cache_read_input_tokens or 0, counts.cache_creation_input_tokens or 0
            sent, made = (counts.input_tokens or 0) + read + written, counts.output_tokens or 0
            thinking = (counts.output_tokens_details or _OutputDetails()).thinking_tokens or 0
            self._usage = Usage(sent, made, read, written, thinking, self._provider, self._model)

    def _close(self) -> None:
        for call, given in self._inputs:
            if given and not call.pieces:
                self._reply.arguments(call, json.encode(given).decode())
        for thought, pieces in self._signatures.items():
            if signature := "".join(pieces):
                thought.opaque = {"type": "thinking", "signature": signature}
