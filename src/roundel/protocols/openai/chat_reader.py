"""Reads Chat Completions, as real servers send them."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct, convert, defstruct, json

from roundel.chat.builder import Draft, ReplyBuilder
from roundel.content.messages import FinishReason
from roundel.errors import ProviderError
from roundel.protocols.failures import UNREADABLE, provider_error
from roundel.protocols.openai.chat_calls import CallAssembler, Fragment
from roundel.protocols.prompt import Json
from roundel.protocols.reader import OpenAIAnnotation, OpenAIUsage, Reader
from roundel.protocols.sse import Event

_FINISH: dict[str, FinishReason] = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "content_filter": "refusal",
    "prohibited_content": "refusal",
    "recitation": "refusal",
    "safety": "refusal",
}
_FAILED = ("error", "abort", "insufficient_system_resource", "function_call_filter", "malformed_function_call")


class _Part(Struct, gc=False):
    text: str | None = None
    thinking: "str | list[_Part] | None" = None
    signature: str | None = None


class _Annotation(Struct, gc=False):
    url_citation: OpenAIAnnotation | None = None


class _Delta(Struct, gc=False):
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[Json] | None = None
    refusal: str | None = None
    tool_calls: list[Fragment] | None = None
    annotations: Any = None
    extra_content: Json | None = None


class _Choice(Struct, gc=False):
    index: int | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    error: Any = None


class _Groq(Struct, gc=False):
    usage: OpenAIUsage | None = None
    error: Any = None


class _Head(Struct, gc=False):
    """What every chunk repeats, and so is read only from the one that ends the reply."""

    id: Any = None
    model: Any = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: OpenAIUsage | None = None
    x_groq: _Groq | None = None
    error: Any = None
    message: Any = None


def _having_only(whole: type[Struct], name: str, kind: object, **others: object) -> Any:
    """A type that decodes like `whole`, if it has this field and the rest are absent, null or of the `others` kinds."""
    rest = [(each, others.get(each), None) for each in whole.__struct_fields__ if each != name]
    return defstruct(whole.__name__, [(name, kind), *rest], gc=False)


# Nearly every chunk has only words. The decoder can see that much sooner than a dozen tests in Python.
_WordsDelta = _having_only(_Delta, "content", str)
_WordsChoice = _having_only(_Choice, "delta", _WordsDelta, index=Literal[0])
_WordsChunk = _having_only(_Chunk, "choices", tuple[_WordsChoice])  # type: ignore[valid-type]

_decode_words = json.Decoder(_WordsChunk).decode
_decode_chunk = json.Decoder(_Chunk).decode
_decode_head = json.Decoder(_Head).decode


class ChatReader(Reader):
    """Reads one Chat Completions response.

    A `Reasoning` part's `opaque` names the field that it came in, and a call's is its `extra_content`.
    """

    def __init__(self, reply: ReplyBuilder, provider: str, model: str, max_tokens: int | None = None) -> None:
        super().__init__(reply, provider, model, max_tokens)
        self._words: list[str] = []
        self._expects_words = False
        self._calls: CallAssembler | None = None
        self._thought: Draft | None = None
        self._details: list[Json] = []
        self._extra_content: Json | None = None

    def _read(self, events: Sequence[Event]) -> None:
        words = self._words
        for name, data in events:
            if self._expects_words and not name:
                try:
                    words.append(_decode_words(data).choices[0].delta.content)
                    continue
                except UNREADABLE:
                    self._expects_words = False
            self._read_event(name, data)
            if self.ended:
                return
        self._write_words()
        if self._calls:
            self._calls.write_arguments()

    def _read_event(self, name: bytes, data: bytes) -> None:
        if data.strip() == b"[DONE]" and name != b"error":
            self._write_words()
            self._end()
            return
        try:
            chunk = _decode_chunk(data)
        except UNREADABLE as error:
            self._write_words()
            self._skip_unreadable(name, data, error)
            return
        is_bare_error = chunk.message and not chunk.choices and name != b"ping"
        if chunk.error or name == b"error" or is_bare_error:
            self._write_words()
            raise provider_error(data)
        for choice in chunk.choices or ():
            if choice.index:  # a second answer, which `n` in extra_body asked for
                continue
            delta = choice.delta
            if delta:
                if delta.reasoning_content or delta.reasoning or delta.reasoning_details:
                    self._read_reasoning(delta)
                if type(delta.content) is list:
                    self._read_parts(delta.content)
                elif type(delta.content) is str and delta.content:
                    self._words.append(delta.content)
                    self._expects_words = True
                if delta.tool_calls or delta.refusal or delta.extra_content or delta.annotations:
                    self._read_rest(delta)
            if choice.finish_reason or choice.error:
                self._read_finish(choice)
                self._read_head(data)
        if chunk.usage or chunk.x_groq:
            self._read_usage(chunk)

    def _write_words(self) -> None:
        """Text that arrived together goes on as one update, since every layer above pays for each."""
        if self._words:
            text = "".join(self._words)
            self._words.clear()
            self._reply.text(text)

    def _read_whole(self, body: bytes) -> None:
        chunk = _decode_chunk(body)
        if chunk.error or not chunk.choices:
            raise provider_error(body)
        choice = chunk.choices[0]
        if not choice.message:
            raise provider_error(body)
        for index, call in enumerate(choice.message.tool_calls or ()):
            call.index = index
        # The whole message is then read as the only chunk of a stream.
        reason = choice.finish_reason or "stop"
        chunk.choices = [_Choice(index=0, delta=choice.message, finish_reason=reason, error=choice.error)]
        self._read([(b"", json.encode(chunk))])
        self._read_head(body)
        self._end()

    def _read_head(self, data: bytes) -> None:
        head = _decode_head(data)
        self._identify(head.id, head.model)

    def _read_reasoning(self, delta: _Delta) -> None:
        self._write_words()
        details = delta.reasoning_details or ()
        # Servers that send several of these fields repeat the same words in each.
        words = delta.reasoning_content or delta.reasoning or _words_in(details)
        if words or not self._thought:
            field = "reasoning_content" if delta.reasoning_content else "reasoning"
            self._thought = self._reply.reasoning(words)
            self._thought.opaque = self._thought.opaque or {"field": field}
        self._details += details

    def _read_parts(self, parts: list[_Part]) -> None:
        """Mistral's content. A signature ends the block of thinking that it signs."""
        self._write_words()
        for part in parts:
            if part.thinking or part.signature:
                thinking = part.thinking or ""
                words = thinking if isinstance(thinking, str) else "".join(each.text or "" for each in thinking)
                signed = bool(self._thought and "signature" in self._thought.opaque)
                self._thought = self._reply.reasoning(words, new=signed and bool(words))
                self._thought.opaque = self._thought.opaque or {"field": "content"}
                if part.signature:
                    self._count_item()
                    self._thought.opaque["signature"] = part.signature
            self._reply.text(part.text or "")

    def _read_rest(self, delta: _Delta) -> None:
        if self._words:
            self._write_words()
        if delta.annotations:
            self._read_annotations(delta.annotations)
        if delta.refusal:
            self._reply.text(delta.refusal)
            self._reason = "refusal"
        for fragment in delta.tool_calls or ():
            self._calls = self._calls or CallAssembler(self._reply)
            if self._calls.read(fragment):
                self._count_item()
        self._extra_content = delta.extra_content or self._extra_content

    def _read_annotations(self, annotations: object) -> None:
        for annotation in convert(annotations, list[_Annotation]):
            if annotation.url_citation:
                self._count_item()
                self._reply.cite(annotation.url_citation.read(0))

    def _read_finish(self, choice: _Choice) -> None:
        self._write_words()
        if choice.error:
            raise provider_error(json.encode({"error": choice.error}))
        reason = (choice.finish_reason or "").partition(":")[0].lower()
        if reason in _FAILED:
            raise ProviderError(f"The model's server gave up on its reply: {choice.finish_reason}")
        if self._reason in (None, "stop"):
            self._reason = _FINISH.get(reason, "stop")

    def _read_usage(self, chunk: _Chunk) -> None:
        groq = chunk.x_groq or _Groq()
        if groq.error:
            raise provider_error(json.encode({"error": groq.error}))
        usage = chunk.usage or groq.usage
        if usage:
            self._usage = usage.read(self._provider, self._model)

    def _reason_so_far(self) -> FinishReason | None:
        return self._reason

    def _close(self) -> None:
        if self._thought and self._details:
            self._thought.opaque = {"field": "reasoning_details", "details": _joined(self._details)}
        if self._calls:
            self._calls.close(self._extra_content)


def _words_in(details: Sequence[Json]) -> str:
    texts = [piece.get("text", piece.get("summary")) for piece in details]
    return "".join(text for text in texts if type(text) is str)


def _joined(details: list[Json]) -> list[Json]:
    """OpenRouter's reasoning blocks, whole again: it streams each in pieces, with the signature on the last."""
    blocks: list[list[Json]] = []
    for piece in details:
        if blocks and _continues(blocks[-1], piece):
            blocks[-1].append(piece)
        else:
            blocks.append([piece])
    return [_whole_block(pieces) for pieces in blocks]


def _continues(block: list[Json], piece: Json) -> bool:
    if piece.get("type") not in ("reasoning.text", "reasoning.summary") or block[-1].get("signature"):
        return False
    return all(block[0].get(key) == piece.get(key) for key in ("type", "index"))


def _whole_block(pieces: list[Json]) -> Json:
    block = dict(pieces[0])
    for piece in pieces:
        block.update({key: value for key, value in piece.items() if value})
    field = "summary" if block.get("type") == "reasoning.summary" else "text"
    words = [piece[field] for piece in pieces if type(piece.get(field)) is str]
    if words:
        block[field] = "".join(words)
    return block
