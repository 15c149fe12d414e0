"""Reads a reply from OpenAI's Responses API."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import UNSET, Struct, UnsetType, convert, json, to_builtins

from roundel.chat.builder import Draft, ReplyBuilder
from roundel.content.messages import FinishReason
from roundel.errors import ProviderError
from roundel.protocols.failures import UNREADABLE, provider_error
from roundel.protocols.prompt import Json
from roundel.protocols.reader import OpenAIAnnotation, OpenAIUsage, Reader
from roundel.protocols.sse import Event


class _Event(Struct, gc=False):
    """New kinds of event appear all the time, so what only some of them hold is checked where it is used."""

    type: str = ""
    delta: Any = None
    output_index: int | None = None
    item_id: str | None = None
    summary_index: int | None = None
    item: Any = None
    response: Any = None
    error: Any = None


class _Piece(Struct, omit_defaults=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    annotations: list[OpenAIAnnotation] | None = None


class _Item(Struct):
    type: str
    id: str | None = None
    phase: str | None = None
    content: list[_Piece] | None = None
    summary: list[_Piece] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None


class _Incomplete(Struct):
    reason: str | None = None


class _Response(Struct):
    id: str | None = None
    model: Any = None
    status: str | None = None
    output: list[Json] | None = None
    usage: OpenAIUsage | None = None
    incomplete_details: _Incomplete | UnsetType | None = UNSET
    error: Any = None


@dataclass(slots=True)
class _Open:
    """An output item that is arriving."""

    item: _Item
    draft: Draft | None = None
    is_done: bool = False
    has_content: bool = False
    """Whether any of its content has gone into the reply."""
    offset: int = 0
    """Where a message's text begins in the reply's."""


_decode_event = json.Decoder(_Event).decode
_KIND_OF_DELTA = {
    "response.output_text.delta": "message",
    "response.refusal.delta": "message",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.function_call_arguments.delta": "function_call",
}
_STEPS = {
    "web_search_call": "web_search",
    "file_search_call": "file_search",
    "code_interpreter_call": "code_execution",
    "image_generation_call": "image_generation",
    "mcp_call": "mcp",
    "mcp_list_tools": "mcp",
}
"""The items that record a tool which the server ran itself, with our name for that tool."""
_PLAIN_KINDS = {"message", "function_call"}  # a reply of only these goes back without ids
_KINDS = ("message", "reasoning", "function_call", *_STEPS)
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")


class ResponsesReader(Reader):
    """A `Reasoning` part's `opaque` is the item to send back, and a call's holds the server's ids for it.

    Text has no `opaque`, so a message's id and phase, where they matter, are kept in an empty `Reasoning` before it.
    """

    def __init__(self, reply: ReplyBuilder, provider: str, model: str, max_tokens: int | None = None) -> None:
        super().__init__(reply, provider, model, max_tokens)
        self._known: dict[tuple[str, int | str], _Open] = {}  # by kind, with each of its index, id and call id
        self._latest: dict[str, _Open] = {}  # by kind

    def _read(self, events: Sequence[Event]) -> None:
        for name, data in events:
            try:
                event = _decode_event(data)
            except UNREADABLE as error:
                if data.strip() != b"[DONE]":
                    self._skip_unreadable(name, data, error)
                continue
            event_type = event.type or name.decode()
            if event_type == "response.output_text.delta" and type(event.delta) is str and self._continues_text(event):
                self._reply.text(event.delta)
                continue
            if event_type in _KIND_OF_DELTA:
                self._read_delta(event_type, event)
            elif event_type == "response.output_item.added":
                self._read_item(event.item, event.output_index, done=False)
            elif event_type == "response.output_item.done":
                self._read_item(event.item, event.output_index, done=True)
            elif event_type == "response.reasoning_summary_part.added" and event.summary_index:
                self._add(self._find("reasoning", event.output_index, event.item_id), "\n\n")
            elif event_type in _ENDINGS:
                self._read_response(convert(event.response or {}, _Response), event_type.removeprefix("response."))
                return
            elif event_type == "error" or name == b"error" or event.error:
                raise provider_error(data)

    def _read_whole(self, body: bytes) -> None:
        response = json.decode(body, type=_Response)
        if response.output is None:
            raise provider_error(body)
        self._read_response(response, "completed")

    def _continues_text(self, event: _Event) -> bool:
        """Whether the event is for the message that is being written, as nearly all are."""
        opened = self._latest.get("message")
        if opened is None or opened.is_done:
            return False
        return opened.has_content and opened.item.id == (event.item_id or "")

    def _read_delta(self, event_type: str, event: _Event) -> None:
        if event_type == "response.refusal.delta":
            self._reason = "refusal"
        delta = event.delta
        if type(delta) is not str:
            delta = convert(delta, str | None)  # raises unless it is null
        self._add(self._find(_KIND_OF_DELTA[event_type], event.output_index, event.item_id), delta)

    def _find(self, kind: str, index: int | None, id: str | None) -> _Open:
        """The open item that an event is for, which is begun if need be.

        Some servers leave out the index, and some change the id as they go.
        """
        found = self._named(kind, index, id) or self._latest.get(kind)
        if found and not found.is_done:
            return found
        return self._begin(_Item(kind, id), index)

    def _named(self, kind: str, index: int | None, id: str | None) -> _Open | None:
        found = self._known.get((kind, id or ""))
        if found is None and index is not None:
            return self._known.get((kind, index))
        return found

    def _begin(self, item: _Item, index: int | None) -> _Open:
        self._count_item()
        opened = _Open(item)
        self._latest[item.type] = opened
        for key in (index, item.id or None, item.call_id or None):
            if key is not None:
                self._known[item.type, key] = opened
        return opened

    def _read_item(self, given: object, index: int | None, *, done: bool) -> None:
        if not isinstance(given, dict) or given.get("type") not in _KINDS:
            return
        step = _STEPS.get(given["type"])
        # A step's other fields may have the names of an _Item's, with other types.
        fields = {"type": given["type"], "id": given.get("id")} if step else given
        item = convert(fields, _Item)
        if not done:
            opened = self._begin(item, index)
            if step:
                opened.draft = self._reply.step(step)
            elif item.name:
                self._call(opened)
            return
        opened = self._named(item.type, index, item.id or item.call_id) or self._find(item.type, index, item.id)
        if opened.is_done:
            opened = self._begin(item, index)
        if step:
            opened.is_done = True
            opened.draft = opened.draft or self._reply.step(step)
            opened.draft.opaque = given
            self._reply.end_step()
        else:
            self._complete(opened, item)

    def _complete(self, opened: _Open, item: _Item) -> None:
        """Take from the finished item whatever was not streamed."""
        opened.item = item
        opened.is_done = True
        pieces = item.summary or item.content or ()
        if any(piece.refusal for piece in pieces):
            self._reason = "refusal"
        if item.type == "function_call":
            self._call(opened)
        if not opened.has_content:
            texts = [piece.text or piece.refusal or "" for piece in pieces]
            separator = "\n\n" if item.summary else ""
            self._add(opened, item.arguments or separator.join(texts))
        if item.type == "reasoning":
            kept = {"id": item.id, "summary": item.summary or [], "encrypted_content": item.encrypted_content}
            opened.draft = opened.draft or self._reply.reasoning(new=True)
            opened.draft.opaque = {"type": "reasoning", **to_builtins(kept)}
        elif item.type == "message":
            self._cite(pieces, opened.offset)
            if opened.draft:
                opened.draft.opaque = _heading(item)

    def _cite(self, pieces: Sequence[_Piece], offset: int) -> None:
        for piece in pieces:
            for annotation in piece.annotations or ():
                self._count_item()
                self._reply.cite(annotation.read(offset))
            offset += len(piece.text or "")

    def _add(self, opened: _Open, delta: str | None) -> None:
        if not delta:
            return
        item = opened.item
        is_first = not opened.has_content
        opened.has_content = True
        if item.type == "message":
            if is_first:
                self._begin_text(opened)
            self._reply.text(delta)
        elif item.type == "reasoning":
            opened.draft = self._reply.reasoning(delta, new=is_first)
        elif opened.draft or item.name:
            self._reply.arguments(self._call(opened), delta)
        else:
            opened.has_content = False  # the name is still to come, and the finished item repeats the arguments

    def _begin_text(self, opened: _Open) -> None:
        opened.offset = self._reply.text_length()
        if opened.item.phase or not self._latest.keys() <= _PLAIN_KINDS:
            opened.draft = self._reply.reasoning(new=True)
            opened.draft.opaque = _heading(opened.item)

    def _call(self, opened: _Open) -> Draft:
        item = opened.item
        opened.draft = opened.draft or self._reply.call(item.name or "", item.call_id)
        opened.draft.opaque = {"id": item.id, "call_id": item.call_id}
        return opened.draft

    def _read_response(self, response: _Response, status: str) -> None:
        if status == "completed" and response.status:
            status = response.status
        if response.error:
            raise provider_error(json.encode({"error": response.error}))
        if status not in ("completed", "incomplete"):
            raise ProviderError(f"The model's server did not complete its reply: its status is {status}.")
        self._read_unfinished_items(response.output or [])
        self._identify(response.id, response.model)
        if response.usage:
            self._usage = response.usage.read(self._provider, self._model)
        self._end(self._finish_reason(response, status))

    def _read_unfinished_items(self, output: list[Json]) -> None:
        """Take from the final response the items that were never streamed, or never marked as done."""
        streamed_kinds = set(self._latest)
        for index, given in enumerate(output):
            kind = str(given.get("type"))
            id = given.get("id") or given.get("call_id")
            opened = self._named(kind, None, id) if type(id) is str else None
            if kind not in streamed_kinds or (opened and not opened.is_done):
                self._read_item(given, None if opened else index, done=True)

    def _finish_reason(self, response: _Response, status: str) -> FinishReason:
        details = response.incomplete_details
        if status == "incomplete":
            return "refusal" if details and details.reason == "content_filter" else "length"
        # llama.cpp calls every reply complete, and has no field to say otherwise, so only the count tells.
        is_used_up = self._usage and self._max_tokens and self._usage.output_tokens >= self._max_tokens
        return "length" if is_used_up and details is UNSET else "stop"


def _heading(message: _Item) -> Json:
    """The fields that must go back with a message's text."""
    heading = {"type": "message", "id": message.id}
    if message.phase:
        heading["phase"] = message.phase
    return heading
