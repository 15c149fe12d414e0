"""What the readers of the three APIs share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct, structs

from roundel.chat.builder import ReplyBuilder
from roundel.chat.exchange import Response
from roundel.content.messages import Citation, FinishReason
from roundel.content.usage import Usage
from roundel.errors import ProviderConnectionError, ProviderError
from roundel.protocols.failures import UNREADABLE, provider_error
from roundel.protocols.sse import Event, EventReader

MAX_STREAM_BYTES = 128 << 20
MAX_ITEMS = 4096


class MalformedError(ProviderError):
    """The server sent something that is not in its API's format."""


class Reader(ABC):
    """Reads one response into a reply. Whatever the bytes, it gives a response or raises a `ProviderError`.

    `ended` says that the server has marked the end, so that nothing more need be read.
    """

    def __init__(self, reply: ReplyBuilder, provider: str, model: str, max_tokens: int | None = None) -> None:
        self._reply = reply
        self._provider = provider
        self._model = model
        self._max_tokens = max_tokens
        self._events = EventReader()
        self._bytes_left = MAX_STREAM_BYTES
        self._items_left = MAX_ITEMS
        self._reason: FinishReason | None = None
        self._usage: Usage | None = None
        self._id: str | None = None
        self.ended = False

    def feed(self, chunk: bytes) -> None:
        """Read more of an event stream."""
        self._bytes_left -= len(chunk)
        if self._bytes_left < 0:
            raise ProviderError(f"The model's stream went on for over {MAX_STREAM_BYTES >> 20} MiB.")
        try:
            self._read(self._events.feed(chunk))
        except UNREADABLE as error:
            raise MalformedError(f"The model's server sent a malformed event: {error}") from None

    def feed_whole(self, body: bytes) -> None:
        """Read the JSON of a server that did not stream."""
        try:
            self._read_whole(body)
        except UNREADABLE:
            raise provider_error(body) from None

    def finish(self) -> Response[Any]:
        """The response, once there is no more to read."""
        if not self.ended:
            with suppress(MalformedError):  # some servers do not close their last event; half of one is dropped
                self.feed(b"\n\n")
        reason = self._reason if self.ended else self._reason_so_far()
        if not reason:
            raise ProviderConnectionError("The model's stream ended before its reply did.")
        self._close()
        if self._usage and self._usage.model != self._model:
            self._usage = structs.replace(self._usage, model=self._model)
        return self._response(reason)

    def _response(self, reason: FinishReason) -> Response[Any]:
        return self._reply.finish(reason, usage=self._usage, response_id=self._id)

    @abstractmethod
    def _read(self, events: Sequence[Event]) -> None: ...

    @abstractmethod
    def _read_whole(self, body: bytes) -> None: ...

    def _reason_so_far(self) -> FinishReason | None:
        """How a reply ended whose stream lacks the final mark. None if it may have been cut off."""
        return None

    def _close(self) -> None:
        """Put what was gathered into the reply."""

    def _identify(self, id: object, model: object) -> None:
        """Note the reply's id and the model that served it, where the server gives them."""
        if id and type(id) is str:
            self._id = id
        if model and type(model) is str:
            self._model = model

    def _end(self, reason: FinishReason = "stop") -> None:
        self._reason = self._reason or reason
        self.ended = True

    def _count_item(self) -> None:
        self._items_left -= 1
        if self._items_left < 0:
            raise ProviderError(f"The model's reply has over {MAX_ITEMS} calls and blocks.")

    def _skip_unreadable(self, name: bytes, data: bytes, error: Exception) -> None:
        """Raise, unless an event that did not decode is only a keep-alive."""
        if name == b"error":
            raise provider_error(data) from None
        if data.strip() and name not in (b"ping", b"keepalive"):
            raise error


class OpenAIAnnotation(Struct, gc=False):
    """A source, under the names of either OpenAI API."""

    title: str | None = None
    filename: str | None = None
    url: str | None = None
    file_id: str | None = None
    content: str | None = None
    start_index: int | None = None
    end_index: int | None = None

    def read(self, offset: int) -> Citation:
        """As our own `Citation`. `offset` is where the text that it annotates begins in the message."""
        span = None
        if self.end_index:
            span = (offset + (self.start_index or 0), offset + self.end_index)
        return Citation(self.title or self.filename, self.url or None, self.file_id or None, self.content, span)


class _Details(Struct, frozen=True, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


_NO_DETAILS = _Details()


class OpenAIUsage(Struct, gc=False):
    """Token counts, under the names of either OpenAI API."""

    prompt_tokens: int | None = None
    input_tokens: int | None = None
    completion_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    prompt_cache_hit_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None

    def read(self, provider: str, model: str) -> Usage:
        """As our own `Usage`."""
        input_tokens = self.prompt_tokens or self.input_tokens or 0
        output_tokens = self.completion_tokens or self.output_tokens or 0
        if input_tokens:  # Gemini counts its thinking in the total alone
            output_tokens = max(output_tokens, (self.total_tokens or 0) - input_tokens)
        inputs = self.prompt_tokens_details or self.input_tokens_details or _NO_DETAILS
        outputs = self.completion_tokens_details or self.output_tokens_details or _NO_DETAILS
        return Usage(
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            cached_input_tokens=inputs.cached_tokens or self.prompt_cache_hit_tokens or 0,
            cache_write_tokens=inputs.cache_write_tokens or 0,
            reasoning_tokens=outputs.reasoning_tokens or 0,
            provider=provider,
            model=model,
        )
