"""Chat Completions as a server speaks it: the request we read, and the completion we write."""

import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, json

from roundel.chat.exchange import Response
from roundel.chat.options import ChatOptions
from roundel.content.messages import Citation, Message, Part, Text, ToolCall
from roundel.protocols.openai import server_input as shared
from roundel.protocols.openai.server import Json, ParameterError, ending_error
from roundel.protocols.openai.server_answer import AnswerWriter, last_answer
from roundel.protocols.openai.server_citations import chat_annotation
from roundel.protocols.openai.server_input import Admit
from roundel.sessions.runs import Ending

_encode = json.Encoder().encode
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_FINISH_REASONS = {"length": "length", "refusal": "content_filter"}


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
        reasoning = self.reasoning or _Reasoning()
        return ChatOptions(
            temperature=self.temperature,
            top_p=self.top_p,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            seed=self.seed,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            reasoning_effort=self.reasoning_effort or reasoning.effort,
            stop=self.stop or (),
            response_format=shared.read_format(self.response_format, "response_format"),
            **self._read_tools(),
        )

    def _read_tools(self) -> Json:
        if not self.functions:
            if self.function_call not in (None, "auto", "none"):
                raise ParameterError("function_call", "It needs functions.")
            return shared.read_tools(self.tools, self.tool_choice, self.parallel_tool_calls)
        if self.tools:
            raise ParameterError("functions", "Send either functions or tools.")
        tools = [shared.ToolEntry(type="function", function=each) for each in self.functions]
        choice = self.function_call
        if isinstance(choice, shared.Function):
            choice = shared.ToolEntry(type="function", function=choice)
        return shared.read_tools(tools, choice, False)  # the form has room for one call

    async def read_messages(self, admit: Admit) -> list[Message]:
        messages = []
        for index, given in enumerate(self.messages):
            has_calls = given.tool_calls or given.function_call
            # Most of a long transcript is plain text, which is not worth an await for each message.
            if type(given.content) is str and given.role in ("user", "assistant") and not has_calls:
                messages.append(Message(given.role, given.content))
            else:
                messages.append(await _read_message(given, index, admit))
        shared.check_results(messages, "messages")
        return messages


async def _read_message(given: _Message, index: int, admit: Admit) -> Message:
    if given.content is None and given.role not in ("assistant", "function"):
        raise ParameterError(f"messages[{index}].content", "It is required.")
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
    calls = _read_calls(given, index)
    if not calls:
        return Message("assistant", text)
    if not text:
        return Message("assistant", calls)
    return Message("assistant", [Text(text), *calls])


def _read_calls(given: _Message, index: int) -> list[Part]:
    if given.tool_calls:
        return [shared.read_call(call.id, call.function.name, call.function.arguments) for call in given.tool_calls]
    if given.function_call:
        return [shared.read_call(_legacy_id(index), given.function_call.name, given.function_call.arguments)]
    return []


def _legacy_id(index: int) -> str:
    """A `function_call` has no id. Its result is the next message."""
    return f"function_call_{index}"


def completion_head(id: str, model: str, kind: str) -> Json:
    """The fields that a completion and each of its chunks begin with."""
    return {"id": f"chatcmpl-{id}", "object": kind, "created": int(time.time()), "model": model}


def completion(response: Response[Any], *, is_legacy: bool) -> Json:
    """The rest of a whole completion."""
    calls = response.tool_calls
    message: Json = {"role": "assistant", "content": response.text, "refusal": None}
    if calls and not response.text:
        message["content"] = None
    if calls and is_legacy:
        message["function_call"] = _write_call(calls[0])["function"]
    elif calls:
        message["tool_calls"] = [_write_call(call) for call in calls]
    answer = last_answer(response)
    if answer and answer.citations and response.text:
        message["annotations"] = [chat_annotation(each) for each in answer.citations]
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(response, is_legacy)}
    return {"choices": [choice], "usage": _write_usage(response)}


class ChunkWriter(AnswerWriter):
    """Streams one completion. The caller's calls come at the end: until then, the agent may take one as its own."""

    def __init__(self, head: Json, *, usage: bool, is_legacy: bool) -> None:
        super().__init__()
        self._is_legacy = is_legacy
        self._includes_usage = usage
        self._head = head | {"usage": None} if usage else head
        # A chunk up to its delta, encoded once for all the tokens.
        self._prefix = b'data: %b,"choices":[{"index":0,"delta":' % _encode(self._head).removesuffix(b"}")
        self._length = 0  # of the text so far
        self._opened_at = 0  # where in that text the current message begins
        self._annotations: list[Json] = []

    def start(self, extra: Json) -> None:
        choice = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        self._send_json({**self._head, "choices": [choice], **extra})

    def end(self, ending: Ending, response: Response[Any]) -> None:
        if ending.status != "finished":
            self._finish_text(None)
            _, error = ending_error(ending)
            self._send_json({"error": error})
            return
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
        if self._includes_usage:
            self._send_json({**self._head, "choices": [], "usage": _write_usage(response)})
        self._send(b"data: [DONE]\n\n")

    def _open(self, message_id: str) -> None:
        if self._has_spoken:  # a completion is one message, and an agent may say several
            self._delta("\n\n")
        self._opened_at = self._length

    def _close(self, citations: Sequence[Citation], *, whole: bool) -> None:
        self._annotations += [chat_annotation(each, self._opened_at) for each in citations]

    def _delta(self, text: str) -> None:
        self._length += len(text)
        self._send(b'%b{"content":%b},"finish_reason":null}]}\n\n' % (self._prefix, _encode(text)))

    def _still_waiting(self, fields: Json) -> None:
        choice = {"index": 0, "delta": {}, "finish_reason": None}
        self._send_json({**self._head, "choices": [choice], **fields})

    def _send_json(self, value: Json) -> None:
        self._send(b"data: %b\n\n" % _encode(value))

    def _chunk(self, delta: Json, finish: str | None = None) -> None:
        self._send(b'%b%b,"finish_reason":%b}]}\n\n' % (self._prefix, _encode(delta), _encode(finish)))


def _finish_reason(response: Response[Any], is_legacy: bool) -> str:
    if response.tool_calls:
        return "function_call" if is_legacy else "tool_calls"
    return _FINISH_REASONS.get(response.finish_reason, "stop")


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
