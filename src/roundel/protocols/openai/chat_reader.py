"""Reads Chat Completions, as real servers send them."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct, convert, defstruct, json

from roundel.chat.builder import Draft, ReplyBuilder, parse_arguments
from roundel.content.messages import FinishReason
from roundel.errors import ProviderError
from roundel.protocols.failures import UNREADABLE, provider_error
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
_MAX_PARSES = 8
_MAX_NAME = 128


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | Json | None = None


class _Fragment(Struct, gc=False):
    index: int | None = None
    id: str | int | None = None
    type: str | None = None
    function: _Function | None = None
    extra_content: Json | None = None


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
    tool_calls: list[_Fragment] | None = None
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
    """A `Reasoning` part's `opaque` names the field that it came in, and a call's is its `extra_content`."""

    def __init__(self, reply: ReplyBuilder, provider: str, model: str, max_tokens: int | None = None) -> None:
        super().__init__(reply, provider, model, max_tokens)
        self._words: list[str] = []
        self._expects_words = False
        self._calls: _Calls | None = None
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
        if chunk.error or name == b"error" or (chunk.message and not chunk.choices and name != b"ping"):
            self._write_words()
            raise provider_error(data)
        for choice in chunk.choices or ():
            if choice.index:  # a second answer, which `n` in extra_body asked for
                continue
            if delta := choice.delta:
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
        if chunk.error or not chunk.choices or not (message := chunk.choices[0].message):
            raise provider_error(body)
        for index, call in enumerate(message.tool_calls or ()):
            call.index = index
        chunk.choices = [_Choice(0, message, None, chunk.choices[0].finish_reason or "stop", chunk.choices[0].error)]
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
        words = delta.reasoning_content or delta.reasoning
        words = words or "".join(text for each in details if type(text := each.get("text", each.get("summary"))) is str)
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
        for annotation in convert(delta.annotations, list[_Annotation]) if delta.annotations else ():
            if annotation.url_citation:
                self._count_item()
                self._reply.cite(annotation.url_citation.read(0))
        if delta.refusal:
            self._reply.text(delta.refusal)
            self._reason = "refusal"
        for fragment in delta.tool_calls or ():
            self._calls = self._calls or _Calls(self._reply)
            if self._calls.read(fragment):
                self._count_item()
        self._extra_content = delta.extra_content or self._extra_content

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
        if usage := chunk.usage or groq.usage:
            self._usage = usage.read(self._provider, self._model)

    def _reason_so_far(self) -> FinishReason | None:
        return self._reason

    def _close(self) -> None:
        if self._thought and self._details:
            self._thought.opaque = {"field": "reasoning_details", "details": _joined(self._details)}
        if self._calls:
            self._calls.close(self._extra_content)


def _joined(details: list[Json]) -> list[Json]:
    """OpenRouter's reasoning blocks, whole again: it streams each in pieces, with the signature on the last."""
    blocks: list[tuple[Json, str, list[str]]] = []
    for piece in details:
        field = "summary" if piece.get("type") == "reasoning.summary" else "text"
        last = blocks[-1][0] if blocks else {}
        same = all(last.get(key) == piece.get(key) for key in ("type", "index")) and not last.get("signature")
        if not (same and piece.get("type") in ("reasoning.text", "reasoning.summary")):
            blocks.append((dict(piece), field, []))
        blocks[-1][0].update({key: value for key, value in piece.items() if value})
        if type(words := piece.get(field)) is str:
            blocks[-1][2].append(words)
    return [{**block, field: "".join(words)} if words else block for block, field, words in blocks]


class _Call:
    __slots__ = ("draft", "early", "extra_content", "id", "index", "named_again", "parses")

    def __init__(self, id: str | None, index: int | None) -> None:
        self.id, self.index = id, index
        self.draft: Draft | None = None  # None until the name has come
        self.early: list[str] = []
        self.extra_content: Json | None = None
        self.named_again = False
        self.parses = 0

    def whole_arguments(self) -> Json | None:
        """The arguments, if they are complete. Parsing is rationed, so that no stream can make it quadratic."""
        if not (self.draft and self.draft.pieces and self.draft.pieces[-1].rstrip().endswith("}")):
            return None
        self.parses += 1
        return parse_arguments("".join(self.draft.pieces)) if self.parses <= _MAX_PARSES else None


class _Calls:
    """Decides which call each fragment belongs to. Servers omit, repeat and reuse both ids and indexes."""

    def __init__(self, reply: ReplyBuilder) -> None:
        self._reply = reply
        self._all: list[_Call] = []
        self._known: dict[tuple[str | None, int | None], _Call] = {}
        self._latest: _Call | None = None
        self._arguments: list[str] = []  # more of the latest call's, which have arrived together

    def read(self, fragment: _Fragment) -> bool:
        """Add a fragment, and say whether it began a call."""
        function = fragment.function or _Function()
        given = function.arguments
        latest = self._latest
        only_adds = type(given) is str and not (fragment.id or function.name or fragment.extra_content)
        if only_adds and latest and latest.index == fragment.index and not latest.named_again:
            self._arguments.append(given)  # type: ignore[arg-type]
            return False
        self.write_arguments()
        id = str(fragment.id) if fragment.id else None
        name = function.name or ""
        arguments = json.encode(given).decode() if isinstance(given, dict) else given or ""
        found = self._find(id, fragment.index, name)
        if found and (draft := found.draft):
            found.named_again |= bool(name)
            if name and name != draft.name:
                if draft.pieces or fragment.type or fragment.index is None or len(draft.name) > _MAX_NAME:
                    found = None
                else:
                    draft.name += name
            elif found.named_again and arguments.lstrip()[:1] == "{" and (whole := found.whole_arguments()) is not None:
                if whole == parse_arguments(arguments):
                    arguments = ""  # the same call, said again in full
                else:
                    found, name = None, draft.name
        if not found:
            self._all.append(_Call(id, fragment.index))
        call = found or self._all[-1]
        self._add(call, id, fragment, name, arguments)
        self._latest = call if call.draft and call.index is not None else None
        return not found

    def write_arguments(self) -> None:
        """Pass on what has been gathered, as one update."""
        if self._arguments:
            assert self._latest and self._latest.draft
            arguments = "".join(self._arguments)
            self._arguments.clear()
            self._reply.arguments(self._latest.draft, arguments)

    def _find(self, id: str | None, index: int | None, name: str) -> _Call | None:
        if id and (call := self._known.get((id, index))):
            return call
        call = self._all[-1] if index is None and self._all else self._known.get((None, index))
        if call is None:
            return None if name else self._known.get((id, None)) if id else None
        # A new id begins a new call only together with a name: some servers make one up for every fragment.
        return None if id and name and call.draft and (call.id or call.draft.pieces) else call

    def _add(self, call: _Call, id: str | None, fragment: _Fragment, name: str, arguments: str) -> None:
        call.id, call.extra_content = call.id or id, fragment.extra_content or call.extra_content
        known = self._known
        known[None, call.index] = known[call.id, call.index] = known[call.id, None] = call
        if call.draft:
            self._reply.arguments(call.draft, arguments)
        else:
            call.early.append(arguments)
            if name:
                self._begin(call, name)

    def _begin(self, call: _Call, name: str) -> None:
        call.draft = self._reply.call(name, call.id)
        self._reply.arguments(call.draft, "".join(call.early))

    def close(self, loose_signature: Json | None) -> None:
        """A signature that came outside any call belongs to the first, which is where Gemini looks for it."""
        self.write_arguments()
        for call in self._all:
            if not call.draft and any(call.early):
                self._begin(call, "")  # the model is told that there is no such tool
        loose = loose_signature or next((c.extra_content for c in self._all if not c.draft and c.extra_content), None)
        for call in self._all:
            if call.draft:
                call.draft.opaque, loose = call.extra_content or loose, None
