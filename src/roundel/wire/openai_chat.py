"""OpenAI's Chat Completions format: the request we send, and the stream we read."""

from collections.abc import Sequence
from typing import Any

from msgspec import DecodeError, Struct, json

from roundel.chat.builder import Draft, ReplyBuilder
from roundel.chat.exchange import FinishReason, Response, Usage
from roundel.chat.messages import Media, Message, Part, Text
from roundel.chat.options import ChatOptions, ToolSpec
from roundel.chat.output import output_format
from roundel.errors import ProviderConnectionError, ProviderError
from roundel.wire.failures import provider_error
from roundel.wire.sse import Event

Json = dict[str, Any]
_SAME_NAME = ("temperature", "top_p", "max_tokens", "seed", "frequency_penalty", "presence_penalty", "reasoning_effort")
_FINISH: dict[str, FinishReason] = {"length": "length", "content_filter": "refusal"}


def request_body(model: str, messages: Sequence[Message], options: ChatOptions, tools: Sequence[ToolSpec]) -> Json:
    """A streaming request."""
    system = [{"role": "system", "content": options.instructions}] if options.instructions else []
    body: Json = {
        "model": model,
        "messages": system + _messages(messages),
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    for name in _SAME_NAME:
        if (value := getattr(options, name)) is not None:
            body[name] = value
    if options.stop:
        body["stop"] = options.stop
    if tools:
        body["tools"] = [
            {"type": "function", "function": {"name": t.name, "description": t.description, "parameters": t.schema}}
            for t in tools
        ]
        if choice := options.tool_choice:
            named = {"type": "function", "function": {"name": choice}}
            body["tool_choice"] = choice if choice in ("auto", "none", "required") else named
        if options.parallel_tool_calls is not None:
            body["parallel_tool_calls"] = options.parallel_tool_calls
    if output := output_format(options.response_format):
        schema = {"type": "json_schema", "json_schema": {"name": output.name, "schema": output.schema}}
        body["response_format"] = schema if output.schema else {"type": "json_object"}
    return body


def _messages(messages: Sequence[Message]) -> list[Json]:
    sent: list[Json] = []
    for message in messages:
        if type(message.content) is str:
            sent.append({"role": message.role, "content": message.content})
        elif message.role == "tool":
            sent += [{"role": "tool", "tool_call_id": r.call_id, "content": r.content} for r in message.tool_results]
        elif calls := message.tool_calls:
            functions = [
                {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments_json}}
                for c in calls
            ]
            sent.append({"role": "assistant", "content": message.text or None, "tool_calls": functions})
        elif message.role == "user":
            sent.append({"role": "user", "content": [part for p in message.parts if (part := _part(p))]})
        else:
            sent.append({"role": message.role, "content": message.text})
    return sent


def _part(part: Part) -> Json | None:
    if type(part) is Text:
        return {"type": "text", "text": part.text}
    if type(part) is Media and part.kind == "image" and not part.file_id:
        return {"type": "image_url", "image_url": {"url": part.url or f"data:{part.media_type};base64,{part.data}"}}
    return None


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class _Call(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Chunk(Struct, gc=False):
    id: str | None = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = json.Decoder(_Chunk).decode


class ChunkReader:
    """Reads one streamed completion into a reply."""

    def __init__(self, reply: ReplyBuilder, provider: str, model: str) -> None:
        self._reply, self._provider, self._model = reply, provider, model
        self._calls: dict[int | None, Draft] = {}
        self._finish: FinishReason | None = None
        self._usage: Usage | None = None
        self._id: str | None = None

    def read(self, events: Sequence[Event]) -> None:
        text = self._reply.text
        for name, data in events:
            try:
                chunk = _decode_chunk(data)
            except (DecodeError, RecursionError, UnicodeDecodeError) as error:
                if name == b"error":
                    raise provider_error(data) from None
                if data.strip() in (b"[DONE]", b""):
                    continue
                raise ProviderError(f"The model's server sent a malformed chunk: {error}") from error
            if chunk.error or name == b"error":
                raise provider_error(data)
            for choice in chunk.choices or ():
                if delta := choice.delta:
                    if delta.reasoning_content:
                        self._reply.reasoning(delta.reasoning_content)
                    if delta.content:
                        text(delta.content)
                    if delta.refusal:
                        text(delta.refusal)
                        self._finish = "refusal"
                    for call in delta.tool_calls or ():
                        self._read_call(call)
                if choice.finish_reason:
                    self._finish, self._id = self._finish or _FINISH.get(choice.finish_reason, "stop"), chunk.id
            if used := chunk.usage:
                self._usage = Usage(
                    used.prompt_tokens or 0, used.completion_tokens or 0, provider=self._provider, model=self._model
                )

    def _read_call(self, call: _Call) -> None:
        function = call.function or _Function()
        if call.index not in self._calls:
            self._calls[call.index] = self._reply.call(function.name or "", call.id)
        self._reply.arguments(self._calls[call.index], function.arguments or "")

    def finish(self) -> Response[Any]:
        if self._finish is None:
            raise ProviderConnectionError("The model's stream ended before its reply did.")
        return self._reply.finish(self._finish, usage=self._usage, response_id=self._id)
