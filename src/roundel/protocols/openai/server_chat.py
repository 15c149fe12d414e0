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
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: shared.Content = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str = ""
    function_call: _Called | None = None


class _Reasoning(Struct):
    effort: str | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class ChatRequest(Struct):
    """The parameters that we honour. `functions` and `function_call` are the legacy form of tools.

    `reasoning` is not OpenAI's, but it is how LibreChat sends the effort to any other server.
    """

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
    functions: list[shared.Function] | None = None
    function_call: str | shared.Function | None = None
    reasoning: _Reasoning | None = None

    @property
    def is_legacy(self) -> bool:
        """Whether the caller expects a `function_call` in place of `tool_calls`."""
        return bool(self.functions)

    def options(self) -> ChatOptions:
        return ChatOptions(
            temperature=self.temperature,
            top_p=self.top_p,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            seed=self.seed,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            reasoning_effort=self.reasoning_effort or (self.reasoning.effort if self.reasoning else None),
            stop=self.stop or (),
            response_format=shared.read_format(self.response_format, "response_format"),
            **self._read_tools(),
        )

    def _read_tools(self) -> Json:
        if not self.functions:
            if self.function_call not in (None, "auto", "none"):
                raise shared.ParameterError("function_call", "It needs functions.")
            return shared.read_tools(self.tools, self.tool_choice, self.parallel_tool_calls)
        if self.tools:
            raise shared.ParameterError("functions", "Send either functions or tools.")
        tools = [shared.ToolEntry(type="function", function=each) for each in self.functions]
        choice = self.function_call
        if isinstance(choice, shared.Function):
            choice = shared.ToolEntry(type="function", function=choice)
        return shared.read_tools(tools, choice, False)  # the form has room for one call

    async def read_messages(self, admit: Admit) -> list[Message]:
        messages = [
            Message(m.role, m.content)
            if type(m.content) is str and m.role in ("user", "assistant") and not m.tool_calls and not m.function_call
            else await _read_message(m, index, admit)
            for index, m in enumerate(self.messages)
        ]
        shared.check_results(messages, "messages")
        return messages


async def _read_message(given: _Message, index: int, admit: Admit) -> Message:
    if given.content is None and given.role not in ("assistant", "function"):
        raise shared.ParameterError(f"messages[{index}].content", "It is required.")
    parts = await shared.read_content(given.content or given.refusal, admit)
    if given.role == "tool":
        return shared.result_message(given.tool_call_id, parts)
    if given.role == "function":
        return shared.result_message(_legacy_id(index - 1), parts)
    if given.role == "user":
        return Message("user", parts)
    text = shared.text_of(parts)
    if given.role != "assistant":
        return Message("system", text)
    calls: list[Part] = [shared.read_call(c.id, c.function.name, c.function.arguments) for c in given.tool_calls or ()]
    if given.function_call and not calls:
        calls = [shared.read_call(_legacy_id(index), given.function_call.name, given.function_call.arguments)]
    return Message("assistant", [Text(text), *calls] if text and calls else calls or text)


def _legacy_id(index: int) -> str:
    """A `function_call` has no id. Its result is the next message."""
    return f"function_call_{index}"


def completion_head(id: str, model: str, kind: str) -> Json:
    """The fields that a completion and each of its chunks begin with."""
    return {"id": f"chatcmpl-{id}", "object": kind, "created": int(time.time()), "model": model}


def completion(response: Response[Any], *, is_legacy: bool) -> Json:
    """The rest of a whole completion."""
    calls = response.tool_calls
    message: Json = {"role": "assistant", "content": response.text or (None if calls else ""), "refusal": None}
    if calls and is_legacy:
        message["function_call"] = _write_call(calls[0])["function"]
    elif calls:
        message["tool_calls"] = [_write_call(call) for call in calls]
    answer = next((m for m in reversed(response.messages) if m.role == "assistant" and m.text), None)
    if answer and answer.citations and response.text:
        message["annotations"] = [chat_annotation(each) for each in answer.citations]
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(response, is_legacy)}
    return {"choices": [choice], "usage": _write_usage(response)}


class ChunkWriter(AnswerWriter):
    """Streams one completion. The caller's calls come at the end: until then, the agent may take one as its own."""

    def __init__(self, head: Json, *, usage: bool, is_legacy: bool) -> None:
        super().__init__()
        self._is_legacy = is_legacy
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
        if calls and self._is_legacy:
            self._chunk({"function_call": _write_call(calls[0])["function"]})
        else:
            for index, call in enumerate(calls):
                self._chunk({"tool_calls": [{"index": index, **_write_call(call)}]})
        self._chunk({}, _finish_reason(response, self._is_legacy))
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


def _finish_reason(response: Response[Any], is_legacy: bool) -> str:
    if response.tool_calls:
        return "function_call" if is_legacy else "tool_calls"
    return _FINISH.get(response.finish_reason, "stop")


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
