"""Writes a run as a Responses API object, and as the events that build it."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from msgspec import json

from roundel.chat.exchange import Response
from roundel.content.approvals import Approval
from roundel.content.messages import Citation
from roundel.content.usage import Usage
from roundel.protocols.openai.server import Json, ending_error
from roundel.protocols.openai.server_answer import AnswerWriter
from roundel.protocols.openai.server_citations import response_annotation
from roundel.sessions.runs import Ending

_encode = json.Encoder().encode
_INCOMPLETE = {"length": "max_output_tokens", "refusal": "content_filter"}
_BEGUN: Json = {"status": "in_progress", "error": None, "incomplete_details": None, "output": [], "usage": None}
_DELTA = (
    b'event: response.output_text.delta\ndata: {"type":"response.output_text.delta","sequence_number":%d,'
    b'%b,"delta":%b,"logprobs":[]}\n\n'
)
_RESPONSE_KEY = slice(len("resp_"), len("resp_") + 48)
_ITEM_ID = re.compile(r"(msg|fc|mcpr)_(?:([0-9a-f]{48})_)?(.+)")


class ItemId(NamedTuple):
    """An output item's id. It includes part of its response's id, so that a client can refer to it by this alone."""

    kind: str
    response: str | None
    own: str

    def __str__(self) -> str:
        return "_".join(filter(None, self))

    @classmethod
    def parse(cls, id: str) -> Self | None:
        parts = _ITEM_ID.fullmatch(id)
        return cls(*parts.groups()) if parts else None


def new_response(id: str, model: str, created_at: int) -> Json:
    """A response with no output yet."""
    return {"id": id, "object": "response", "created_at": created_at, "model": model, **_BEGUN}


def at_its_start(response: Json) -> Json:
    """The response as it was before it had any output."""
    return response | _BEGUN


def as_failed(response: Json, ending: Ending) -> Json:
    """The response, marked as one whose run did not finish."""
    status, error = ending_error(ending)
    code = "server_error" if status >= 500 else "invalid_prompt"  # the format has a closed list of these
    return response | {"status": ending.status, "error": {"code": code, "message": error["message"]}}


class ResponseWriter(AnswerWriter):
    """Builds one response. Unless it `streams`, it writes no events.

    The caller's calls come at the end: until then, the agent may take one as its own. A response from
    store format 1 `has_plain_ids`: its items' ids do not name it.
    """

    def __init__(self, response: Json, *, streams: bool = False, has_plain_ids: bool = False) -> None:
        super().__init__()
        self.response = response
        self._streams = streams
        self._key_in_ids = None if has_plain_ids else response["id"][_RESPONSE_KEY]
        self._output: list[Json] = []
        self._text_pieces: list[str] = []
        self._place: Json = {}  # of the open message's text
        self._place_json = b""
        self._sequence = 0

    def start(self) -> None:
        self._event("response.created", {"response": self.response})
        self._event("response.in_progress", {"response": self.response})

    def _still_waiting(self, fields: Json) -> None:
        self._event("response.in_progress", {"response": self.response | fields})

    def conclude(self, ending: Ending, reply: Response[Any]) -> None:
        """Fill in `self.response` from the end of its run."""
        if ending.status != "finished":
            self._finish_text(None)
            self.response = as_failed(self.response | {"output": self._output}, ending)
            return
        self._finish_text(reply)
        for call in reply.tool_calls:
            item = {"id": self._item_id("fc", call.id), "type": "function_call", "status": "completed"}
            self._write_item({**item, "call_id": call.id, "name": call.name, "arguments": call.arguments_json})
        for approval in reply.approvals:
            self._write_item(_approval_request(self._item_id("mcpr", approval.id), approval, self.response["model"]))
        reason = _INCOMPLETE.get(reply.finish_reason)
        self.response = self.response | {
            "status": "incomplete" if reason else "completed",
            "incomplete_details": {"reason": reason} if reason else None,
            "output": self._output,
            "usage": _write_usage(reply.usage),
        }

    def end(self, ending: Ending, response: Response[Any]) -> None:
        self.conclude(ending, response)
        self._send_terminal_event(ending)

    def _send_terminal_event(self, ending: Ending) -> None:
        if ending.status == "finished":
            self._event(f"response.{self.response['status']}", {"response": self.response})
            return
        # The official SDKs raise on an event with `error`, and pass over `response.failed` in silence.
        _, error = ending_error(ending)
        self._event("error", {"code": error["code"], "message": error["message"], "param": None, "error": error})
        self._event("response.failed", {"response": as_failed(self.response, ending)})

    def replay(self, response: Json) -> None:
        """Send the rest of the events of a response that finished earlier."""
        for item in response["output"]:
            self._write_item(item)
        self.response = response
        self._send_terminal_event(Ending("finished"))

    def _write_item(self, item: Json) -> None:
        if item["type"] == "message":
            self._open_item(item["id"])
            part = item["content"][0]
            self._delta(part["text"])
            self._close_with(part["annotations"], whole=item["status"] == "completed")
            return
        place = {"item_id": item["id"], "output_index": len(self._output)}
        if item["type"] == "function_call":
            self._item_added(item | {"status": "in_progress", "arguments": ""})
            self._event("response.function_call_arguments.delta", {**place, "delta": item["arguments"]})
            done = {**place, "name": item["name"], "arguments": item["arguments"]}
            self._event("response.function_call_arguments.done", done)
        else:
            self._item_added(item)
        self._item_done(item)

    def _item_id(self, kind: str, own: str) -> str:
        return str(ItemId(kind, self._key_in_ids, own))

    def _open(self, message_id: str) -> None:
        self._open_item(self._item_id("msg", message_id))

    def _open_item(self, id: str) -> None:
        self._place = {"item_id": id, "output_index": len(self._output), "content_index": 0}
        self._place_json = _encode(self._place)[1:-1]  # without its braces, for each delta
        self._text_pieces = []
        self._item_added(self._message("in_progress", []))
        self._event("response.content_part.added", {**self._place, "part": _text_part("")})

    def _delta(self, text: str) -> None:
        self._text_pieces.append(text)
        if self._streams:
            self._send(_DELTA % (self._sequence, self._place_json, _encode(text)))
            self._sequence += 1

    def _close(self, citations: Sequence[Citation], *, whole: bool) -> None:
        self._close_with([response_annotation(each) for each in citations], whole=whole)

    def _close_with(self, annotations: list[Json], *, whole: bool) -> None:
        for index, annotation in enumerate(annotations):
            added = {**self._place, "annotation_index": index, "annotation": annotation}
            self._event("response.output_text.annotation.added", added)
        part = _text_part("".join(self._text_pieces)) | {"annotations": annotations}
        self._event("response.output_text.done", {**self._place, "text": part["text"], "logprobs": []})
        self._event("response.content_part.done", {**self._place, "part": part})
        self._item_done(self._message("completed" if whole else "incomplete", [part]))

    def _message(self, status: str, parts: list[Json]) -> Json:
        return {
            "id": self._place["item_id"],
            "type": "message",
            "role": "assistant",
            "status": status,
            "content": parts,
        }

    def _item_added(self, item: Json) -> None:
        self._event("response.output_item.added", {"output_index": len(self._output), "item": item})

    def _item_done(self, item: Json) -> None:
        self._event("response.output_item.done", {"output_index": len(self._output), "item": item})
        self._output.append(item)

    def _event(self, kind: str, fields: Json) -> None:
        if self._streams:
            data = _encode({"type": kind, "sequence_number": self._sequence, **fields})
            self._send(b"event: %b\ndata: %b\n\n" % (kind.encode(), data))
            self._sequence += 1


def _text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _approval_request(id: str, approval: Approval, model: str) -> Json:
    """The API's only approval item is made for MCP servers, so the agent stands as the server."""
    item = {"id": id, "type": "mcp_approval_request", "server_label": model}
    if approval.call:
        return item | {"name": approval.call.name, "arguments": approval.call.arguments_json}
    return item | {"name": "confirm", "arguments": _encode({"message": approval.message}).decode()}


def _write_usage(usage: Usage) -> Json:
    details = {"cached_tokens": usage.cached_input_tokens, "cache_write_tokens": usage.cache_write_tokens}
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": details,
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.total_tokens,
    }
