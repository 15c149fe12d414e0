"""Reads a reply from Anthropic's Messages API."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct, convert, json

from roundel.chat.builder import Draft, ReplyBuilder, parse_arguments
from roundel.chat.exchange import Response
from roundel.content.messages import Citation, FinishReason, ProviderStep
from roundel.content.usage import Usage
from roundel.errors import ProviderError
from roundel.protocols.failures import UNREADABLE, provider_error
from roundel.protocols.prompt import Json
from roundel.protocols.reader import MalformedError, Reader
from roundel.protocols.sse import Event

_FINISH_REASONS: dict[str, FinishReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
}


class PausedTurn(Exception):
    """The reply is not finished: the server waits to be asked to go on, in the same `container` if it used one."""

    def __init__(self, usages: Sequence[Usage], container: str | None) -> None:
        super().__init__()
        self.usages = usages
        self.container = container


class _Container(Struct, gc=False):
    id: str | None = None


class _Source(Struct, gc=False):
    title: str | None = None
    document_title: str | None = None
    url: str | None = None
    file_id: str | None = None
    source: str | None = None
    cited_text: str | None = None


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
    tool_use_id: str | None = None
    citations: list[Json] | None = None


class _Delta(Struct, gc=False):
    text: str | None = None
    partial_json: str | None = None
    thinking: str | None = None
    signature: str | None = None
    citation: Json | None = None
    stop_reason: str | None = None
    container: _Container | None = None


class _Message(Struct, gc=False):
    id: str | None = None
    model: Any = None
    content: list[Json] | None = None
    container: _Container | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None


class _Event(Struct, gc=False):
    type: str = ""
    index: int | None = None
    delta: _Delta | None = None
    content_block: Json | None = None
    message: _Message | str | None = None
    usage: _Usage | None = None
    error: Any = None


_NO_USAGE = Usage()
_decode_event = json.Decoder(_Event).decode


class MessagesReader(Reader):
    """A `Reasoning` part's `opaque` is its block without the words. Thinking that was never signed has none.

    The use of one of the server's tools and its result are each a `ProviderStep`, whose `opaque` is the whole block.
    A reply that the server paused raises `PausedTurn`.
    """

    def __init__(self, reply: ReplyBuilder, provider: str, model: str, max_tokens: int | None = None) -> None:
        super().__init__(reply, provider, model, max_tokens)
        self._drafts: dict[int | None, Draft | None] = {}  # where each block's arguments go, by its index
        self._whole_inputs: list[tuple[Draft, object]] = []  # for calls whose arguments turn out not to be streamed
        self._signatures: dict[Draft, list[str]] = {}
        self._thought: Draft | None = None
        self._uncached_tokens = 0
        self._text_start = 0  # where the current block begins in the reply's text
        self._sources: list[Json] = []  # its citations so far
        self._paused = False
        self._container = _Container()

    def _read(self, events: Sequence[Event]) -> None:
        text = self._reply.text
        for name, data in events:
            try:
                event = _decode_event(data)
            except UNREADABLE as error:
                if data.strip() != b"[DONE]":
                    self._skip_unreadable(name, data, error)
                continue
            delta = event.delta
            if delta and delta.text:
                text(delta.text)
                continue
            kind = event.type or name.decode()
            if kind == "content_block_delta" and delta:
                self._read_delta(event.index, delta)
            elif kind == "content_block_start" and event.content_block:
                self._begin_block(event.index, event.content_block)
            elif kind == "message_start" and isinstance(event.message, _Message):
                self._read_message(event.message)
            elif kind == "message_delta":
                self._read_ending(delta or _Delta(), event.usage)
            elif kind == "message_stop":
                self._end()
                return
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
            self._begin_block(index, block)
        self._read_ending(message, message.usage)

    def _begin_block(self, index: int | None, given: Json) -> None:
        block = convert(given, _Block)
        self._count_item()
        if self._sources:
            self._cite()
        self._drafts[index] = None  # a block of a kind that we do not know may stream arguments too
        if block.type == "text":
            self._text_start = self._reply.text_length()
            self._sources += block.citations or ()
            self._reply.text(block.text or "")
        elif block.type == "thinking":
            self._thought = self._reply.reasoning(block.thinking or "", new=True)
            self._signatures[self._thought] = [block.signature or ""]
        elif block.type == "redacted_thinking":
            self._reply.reasoning(new=True).opaque = {"type": block.type, "data": block.data}
        elif block.type == "tool_use":
            call = self._reply.call(block.name or "", block.id)
            self._drafts[index] = call
            self._whole_inputs.append((call, block.input))
        elif block.type.endswith("_tool_use"):
            step = self._reply.step(_step_name(block.name or block.type))
            step.opaque = given
            self._drafts[index] = step
        elif block.tool_use_id:
            self._reply.step(_step_name(block.type.removesuffix("_tool_result"))).opaque = given
            self._reply.end_step()

    def _cite(self) -> None:
        """A block's citations may come before its text, so their span is known only at its end."""
        span = (self._text_start, self._reply.text_length())
        for given in self._sources:
            self._count_item()
            source = convert(given, _Source)
            title = source.title or source.document_title
            document = source.file_id or source.source
            self._reply.cite(Citation(title, source.url, document, source.cited_text, span, opaque=given))
        self._sources = []

    def _read_delta(self, index: int | None, delta: _Delta) -> None:
        if delta.thinking:
            self._reply.reasoning(delta.thinking)
        elif delta.signature and self._thought:
            self._signatures[self._thought].append(delta.signature)
        elif delta.partial_json:
            if index not in self._drafts:
                raise MalformedError("The model's server sent arguments for a call that it never began.")
            draft = self._drafts[index]
            if draft and draft.kind is ProviderStep:
                draft.pieces.append(delta.partial_json)
            elif draft:
                self._reply.arguments(draft, delta.partial_json)
        elif delta.citation:
            self._sources.append(delta.citation)

    def _read_ending(self, ending: _Delta | _Message, usage: _Usage | None) -> None:
        reason = ending.stop_reason
        if reason == "pause_turn":
            self._paused = True
        self._container = ending.container or self._container
        if reason == "schema_enforcement_failed":
            raise ProviderError("The model's server could not make the answer fit its schema.")
        self._reason = _FINISH_REASONS.get(reason or "", self._reason)
        if usage:
            self._read_usage(usage)

    def _read_usage(self, given: _Usage) -> None:
        """Each count is a running total. One that is left out keeps its earlier value."""
        before = self._usage or _NO_USAGE
        self._uncached_tokens = given.input_tokens or self._uncached_tokens
        cache_reads = given.cache_read_input_tokens or before.cached_input_tokens
        cache_writes = given.cache_creation_input_tokens or before.cache_write_tokens
        details = given.output_tokens_details or _OutputDetails()
        self._usage = Usage(
            input_tokens=self._uncached_tokens + cache_reads + cache_writes,
            output_tokens=given.output_tokens or before.output_tokens,
            cached_input_tokens=cache_reads,
            cache_write_tokens=cache_writes,
            reasoning_tokens=details.thinking_tokens or before.reasoning_tokens,
            provider=self._provider,
            model=self._model,
        )

    def _close(self) -> None:
        for call, given in self._whole_inputs:
            if given and not call.pieces:
                self._reply.arguments(call, json.encode(given).decode())
        for thought, pieces in self._signatures.items():
            signature = "".join(pieces)
            if signature:
                thought.opaque = {"type": "thinking", "signature": signature}
        for step in self._drafts.values():
            if step and step.kind is ProviderStep and step.pieces:
                step.opaque["input"] = parse_arguments("".join(step.pieces)) or {}
        if self._sources:
            self._cite()

    def _response(self, reason: FinishReason) -> Response[Any]:
        if self._paused:
            usages = [self._usage] if self._usage else []
            raise PausedTurn(usages, self._container.id)
        return super()._response(reason)


def _step_name(tool: str) -> str:
    """Code execution is several tools to the server, such as bash_code_execution."""
    return "code_execution" if tool.endswith("code_execution") else tool
