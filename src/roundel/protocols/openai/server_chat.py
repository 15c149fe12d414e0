"""Chat Completions as a server speaks it: the request we read, and the completion we write."""

import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, json

from roundel.chat.exchange import Response
from roundel.chat.options import ChatOptions
from roundel.content.messages import Citation, Message, Part, Text, ToolCall
from roundel.protocols.openai import server as shared
from roundel.protocols.openai.server import Admit, AnswerWriter, Json
from roundel.protocols.openai.server_citations import chat_annotation
from roundel.sessions.runs import Ending

_encode = json.Encoder().encode
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_FINISH = {"length": "length", "refusal": "content_filter"}


class _Called(Struct):
    name: str
    arguments: str = ""


class _Call(Struct):
    id: str
    function: _Called


class _Message(Struct, gc=False):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: shared.Content = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str = ""


class _StreamOptions(Struct):
    include_usage: bool | None = None


class ChatRequest(Struct):
    """The parameters that we honour."""

    messages: Annotated[list[_Message], Meta(min_length=1)]
    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    temperature: shared.Temperature | None = None
    top_p: shared.Fraction | None = None
    max_tokens: shared.Count | None = None
    max_completion_tokens: shared.Count | None = None
    seed: int | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    reasoning_effort: str | None = None
    stop: str | list[str] | None = None
    tools: list[shared.ToolEntry] | None = None
    tool_choice: str | shared.ToolEntry | None = None
    parallel_tool_calls: bool | None = None
    response_format: shared.Format | None = None

    def options(self) -> ChatOptions:
        return ChatOptions(
            temperature=self.temperature,
            top_p=self.top_p,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            seed=self.seed,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            reasoning_effort=self.reasoning_effort,
            stop=self.stop or (),
            response_format=shared.read_format(self.response_format, "response_format"),
            **shared.read_tools(self.tools, self.tool_choice, self.parallel_tool_calls),
        )

    def parameter(self, option: str) -> str:
        """The name that the caller gave one of the options."""
        return "max_completion_tokens" if option == "max_tokens" and self.max_completion_tokens else option

    async def read_messages(self, admit: Admit) -> list[Message]:
        messages = [
            Message(m.role, m.content)
            if type(m.content) is str and m.role in ("user", "assistant") and not m.tool_calls
            else await _read_message(m, index, admit)
            for index, m in enumerate(self.messages)
        ]
        shared.check_results(messages, "messages")
        return messages


async def _read_message(given: _Message, index: int, admit: Admit) -> Message:
    if given.content is None and given.role != "assistant":
        raise shared.ParameterError(f"messages[{index}].content", "It is required.")
    parts = await shared.read_content(given.content or given.refusal, admit)
    if given.role == "tool":
        return shared.result_message(given.tool_call_id, parts)
    if given.role == "user":
        return Message("user", parts)
    text = shared.text_of(parts)
    if given.role != "assistant":
        return Message("system", text)
    calls: list[Part] = [shared.read_call(c.id, c.function.name, c.function.arguments) for c in given.tool_calls or ()]
    return Message("assistant", [Text(text), *calls] if text and calls else calls or text)


def completion_head(id: str, model: str, kind: str) -> Json:
    """The fields that a completion and each of its chunks begin with."""
    return {"id": f"chatcmpl-{id}", "object": kind, "created": int(time.time()), "model": model}


def completion(response: Response[Any]) -> Json:
    """The rest of a whole completion."""
    calls = response.tool_calls
    message: Json = {"role": "assistant", "content": response.text or (None if calls else ""), "refusal": None}
    if calls:
        message["tool_calls"] = [_write_call(call) for call in calls]
    answer = next((m for m in reversed(response.messages) if m.role == "assistant" and m.text), None)
    if answer and answer.citations and response.text:
        message["annotations"] = [chat_annotation(each) for each in answer.citations]
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(response, calls)}
    return {"choices": [choice], "usage": _write_usage(response)}


class ChunkWriter(AnswerWriter):
    """Streams one completion. The caller's calls come at the end: until then, the agent may take one as its own."""

    def __init__(self, head: Json, *, usage: bool) -> None:
        super().__init__()
        self._head, self._usage = head | {"usage": None} if usage else head, usage
        self._before = b'data: %b,"choices":[{"index":0,"delta":' % _encode(self._head)[:-1]
        self._length = 0  # of the text so far
        self._opened_at = 0
        self._annotations: list[Json] = []

    def start(self, extra: Json) -> None:
        choice = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        self._send(b"data: %b\n\n" % _encode({**self._head, "choices": [choice], **extra}))

    def end(self, ending: Ending, response: Response[Any]) -> None:
        if ending.status != "finished":
            self._finish_text(None)
            return self._send(b"data: %b\n\n" % _encode({"error": shared.ending_error(ending)[1]}))
        self._finish_text(response)
        if self._annotations:  # all at once, since the official SDK cannot join two lists of them
            self._chunk({"annotations": self._annotations})
        calls = response.tool_calls
        for index, call in enumerate(calls):
            self._chunk({"tool_calls": [{"index": index, **_write_call(call)}]})
        self._chunk({}, _finish_reason(response, calls))
        if self._usage:
            self._send(b"data: %b\n\n" % _encode({**self._head, "choices": [], "usage": _write_usage(response)}))
        return self._send(b"data: [DONE]\n\n")

    def _open(self, message_id: str) -> None:
        if self._spoke:  # a completion is one message, and an agent may say several
            self._delta("\n\n")
        self._opened_at = self._length

    def _close(self, citations: Sequence[Citation], *, whole: bool) -> None:
        self._annotations += [chat_annotation(each, self._opened_at) for each in citations]

    def _delta(self, text: str) -> None:
        self._length += len(text)
        self._send(b'%b{"content":%b},"finish_reason":null}]}\n\n' % (self._before, _encode(text)))

    def _still_waiting(self, fields: Json) -> None:
        choice = {"index": 0, "delta": {}, "finish_reason": None}
        self._send(b"data: %b\n\n" % _encode({**self._head, "choices": [choice], **fields}))

    def _chunk(self, delta: Json, finish: str | None = None) -> None:
        self._send(b'%b%b,"finish_reason":%b}]}\n\n' % (self._before, _encode(delta), _encode(finish)))


def _finish_reason(response: Response[Any], calls: Sequence[ToolCall]) -> str:
    return "tool_calls" if calls else _FINISH.get(response.finish_reason, "stop")


def _write_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments_json}}


def _write_usage(response: Response[Any]) -> Json:
    usage = response.usage
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_input_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
