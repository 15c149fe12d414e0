"""The server's side of OpenAI's formats: what Chat Completions and Responses have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, TypeAlias, TypeVar

from msgspec import Meta, Struct, ValidationError, convert

from roundel.chat.builder import parse_arguments
from roundel.chat.exchange import Response
from roundel.chat.options import ToolSpec
from roundel.chat.output import OutputFormat
from roundel.chat.updates import MODEL_RETRY, MODEL_SILENT, MessageDone, Notice, TextDelta, Update
from roundel.content.messages import Citation, Media, MediaKind, Message, Text, ToolCall, ToolResult
from roundel.errors import RequestError
from roundel.sessions.runs import Ending
from roundel.tools.tool import VALID_NAME

T = TypeVar("T")
Json: TypeAlias = dict[str, Any]
Admit: TypeAlias = Callable[[Iterable[Text | Media | None]], Awaitable[list[Text | Media]]]
"""Decides which of a client's parts may reach the model. None stands for a part of an unknown type."""

Temperature: TypeAlias = Annotated[float, Meta(ge=0, le=2)]
Fraction: TypeAlias = Annotated[float, Meta(ge=0, le=1)]
Count: TypeAlias = Annotated[int, Meta(ge=1, lt=1 << 31)]

# These steer billing, caching and logging at OpenAI, and never the answer.
_IGNORED = frozenset(
    {
        "metadata",
        "prediction",
        "safety_identifier",
        "service_tier",
        "storage_routing",
        "store",
        "stream_options",
        "user",
    }
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)
# Parameters that we cannot honour, with the value at which each asks for nothing.
_NEUTRAL: Json = {
    "background": False,
    "logit_bias": {},
    "logprobs": False,
    "modalities": ["text"],
    "n": 1,
    "top_logprobs": 0,
    "truncation": "disabled",
    "verbosity": "medium",
}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ERROR_CODES = {
    "agent_not_found": "model_not_found",
    "context_overflow": "context_length_exceeded",
    "unauthenticated": "invalid_api_key",
}
_DATA_URL = re.compile(r"data:([^,]{1,200});base64,")


class ParameterError(RequestError):
    """Refuses a request because of one parameter, which the error's `param` names."""

    def __init__(self, param: str, problem: str, code: str = "invalid_request") -> None:
        self.param = param[:200]
        super().__init__(400, code, f"{self.param}: {problem}")


def unsupported(param: str, advice: str = "Leave it out.") -> ParameterError:
    """The refusal of a parameter that would change the answer, and that we cannot honour."""
    return ParameterError(param, f"This model cannot honour it. {advice}", "unsupported_parameter")


def error_object(status: int, code: str | None, message: str | None, param: str | None = None) -> Json:
    """An error, under OpenAI's code where it has one for the case."""
    kind = "server_error" if status >= 500 else _ERROR_TYPES.get(status, "invalid_request_error")
    return {"message": message, "type": kind, "param": param, "code": _ERROR_CODES.get(code or "", code)}


def ending_error(ending: Ending) -> tuple[int, Json]:
    """The HTTP status and the error of a run that did not finish."""
    if ending.status == "cancelled":
        return 503, error_object(503, "cancelled", "The run was cancelled.")
    return ending.http_status, error_object(ending.http_status, ending.code, ending.message)


def refuse_others(given: Mapping[str, Any], known: Sequence[str], prefix: str = "") -> None:
    """Refuse the first parameter that is not `known`, unless it has no effect on the answer."""
    for name, value in given.items():
        if name not in known and name not in _IGNORED and value not in (None, [], _NEUTRAL.get(name)):
            raise unsupported(prefix + name)


def read_body(body: Json, kind: type[T]) -> T:
    """A request as its struct, whose fields are the parameters that we honour."""
    refuse_others(body, kind.__struct_fields__)  # type: ignore[attr-defined]
    try:
        return convert(body, kind)
    except ValidationError as error:
        problem, at, path = str(error).rpartition(" - at `$.")
        if not at:  # a missing field at the top, which the text names
            raise ParameterError(path.split("`")[-2], "It is required.") from None
        raise ParameterError(path.rstrip("`"), f"{problem[:200]}.") from None


class _Url(Struct):
    url: str


class _Audio(Struct):
    data: str
    format: str


class _File(Struct, kw_only=True):
    file_data: str | None = None
    file_id: str | None = None
    file_url: str | None = None
    filename: str | None = None


class ContentPart(_File):
    """A part of a message in either format."""

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | _Url | None = None
    input_audio: _Audio | None = None
    file: _File | None = None


Content: TypeAlias = str | list[ContentPart] | None


def _read_part(part: ContentPart) -> Text | Media | None:
    if part.type in ("text", "input_text", "output_text", "refusal"):
        return Text(part.text or part.refusal or "")
    if part.type in ("image_url", "input_image"):
        return _media("image", part.image_url.url if isinstance(part.image_url, _Url) else part.image_url, part)
    if part.type == "input_audio" and (audio := part.input_audio):
        return Media("audio", "audio/mpeg" if audio.format == "mp3" else f"audio/{audio.format}", audio.data)
    if part.type in ("file", "input_file"):
        file = part.file or part
        return _media("document", file.file_data or file.file_url, file)
    return None


def _media(kind: MediaKind, source: str | None, file: _File) -> Media:
    if not source:
        return Media(kind, file_id=file.file_id, name=file.filename)
    if inline := _DATA_URL.match(source):
        return Media(kind, inline[1], source[inline.end() :], name=file.filename)
    if file.file_data:  # bare base64, which OpenAI takes for PDF files
        return Media(kind, "application/pdf", source, name=file.filename)
    return Media(kind, url=source, name=file.filename)


async def read_content(content: Content, admit: Admit) -> list[Text | Media]:
    """The parts that the model may see."""
    return await admit(map(_read_part, content)) if isinstance(content, list) else [Text(content or "")]


def text_of(parts: Iterable[Text | Media]) -> str:
    """The text among the parts, for roles that can have nothing else."""
    return "\n".join(part.text for part in parts if type(part) is Text)


def result_message(call_id: str, parts: Sequence[Text | Media]) -> Message:
    """The result of one of the caller's calls."""
    return Message("tool", [ToolResult(call_id, text_of(parts), media=tuple(p for p in parts if type(p) is Media))])


def read_call(id: str, name: str, arguments: str) -> ToolCall:
    """An earlier call in the caller's transcript. It is only history, and is never run."""
    return ToolCall(id, name, parse_arguments(arguments) or {})


def check_results(messages: Iterable[Message], param: str, awaited: Iterable[str] = (), *, every: bool = True) -> None:
    """Refuse a result that answers no call, and with `every` a call with no result. `awaited` calls came earlier."""
    open = dict.fromkeys(awaited)
    for message in messages:
        if type(message.content) is not str:
            open.update((call.id, None) for call in message.tool_calls)
            for result in message.tool_results:
                if result.call_id not in open:
                    raise ParameterError(param, f"No tool call awaits the output for {result.call_id[:100]!r}.")
                del open[result.call_id]
    if open and every:
        raise ParameterError(param, f"No tool output was found for the call {next(iter(open))[:100]!r}.")


class Function(Struct, kw_only=True):
    """A function that the caller declares or chooses."""

    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class ToolEntry(Function):
    """A tool or a tool choice. Chat Completions nests the function's fields, and Responses does not."""

    type: str
    function: Function | None = None


def read_tools(tools: Sequence[ToolEntry] | None, choice: str | ToolEntry | None, parallel: bool | None) -> Json:
    """The options that declare the caller's tools. A caller can force only a tool of its own."""
    specs = []
    for index, entry in enumerate(tools or ()):
        if entry.type != "function":
            raise unsupported(f"tools[{index}].type", 'Only tools of type "function" can be declared.')
        function = entry.function or entry
        if not VALID_NAME.fullmatch(function.name):
            raise ParameterError(f"tools[{index}]", "Its name must have 1 to 64 letters, digits, _ or -.")
        specs.append(ToolSpec(function.name, function.description or "", function.parameters, strict=function.strict))
    if isinstance(choice, ToolEntry):
        if choice.type != "function":
            raise unsupported("tool_choice", 'Use "auto", "none", "required" or one function.')
        choice = (choice.function or choice).name
        if not any(spec.name == choice for spec in specs):
            raise ParameterError("tool_choice", "It names a function that is not in tools.")
    elif choice not in (None, "auto", "none") and not (choice == "required" and specs):
        raise ParameterError("tool_choice", 'It is "auto", "none" or, with tools, "required" or a function.')
    return {"tools": specs, "tool_choice": choice, "parallel_tool_calls": parallel} if specs else {}


class _Schema(Struct, kw_only=True):
    name: str = "output"
    schema: Json | None = None
    strict: bool | None = None


class Format(_Schema):
    """The form of the answer. Chat Completions nests the schema's fields, and Responses does not."""

    type: str
    json_schema: _Schema | None = None


def read_format(given: Format | None, param: str) -> OutputFormat | None:
    """What the `response_format` option should be."""
    if given is None or given.type == "text":
        return None
    if given.type == "json_object":
        return OutputFormat()
    if given.type != "json_schema":
        raise unsupported(param, 'Its type is "text", "json_object" or "json_schema".')
    named = given.json_schema or given
    if named.schema is None:
        raise ParameterError(param, "A json_schema format needs a schema.")
    return OutputFormat(named.schema, named.name, named.strict)


def write_notices(notices: list[Notice]) -> Json:
    """The format has no place for warnings, so they get a field of our own."""
    return {"roundel_notices": [{"code": each.code, "message": each.message} for each in notices]} if notices else {}


class AnswerWriter(ABC):
    """Picks an agent's text out of its updates, one message at a time. All else that it does stays unseen.

    A writer that was given no updates writes only the final answer.
    """

    def __init__(self) -> None:
        self._frames: list[bytes] = []
        self._speaking: str | None = None
        self._waiting: dict[str, list[str]] = {}  # messages that began while another was being written
        self._done: dict[str, Sequence[Citation]] = {}
        self._spoke = self._ended = False

    def take_frames(self) -> list[bytes]:
        """What has been written since the last time."""
        frames, self._frames = self._frames, []
        return frames

    def _send(self, frame: bytes) -> None:
        self._frames.append(frame)

    @abstractmethod
    def end(self, ending: Ending, response: Response[Any]) -> None:
        """Write the rest of the answer, or why there is none."""

    @abstractmethod
    def _open(self, message_id: str) -> None:
        """Begin a message."""

    @abstractmethod
    def _delta(self, text: str) -> None:
        """Write more of it."""

    @abstractmethod
    def _still_waiting(self, fields: Json) -> None:
        """Write an event that adds nothing to the answer, with these fields."""

    def _close(self, citations: Sequence[Citation], *, whole: bool) -> None:
        """End it."""

    def emit(self, update: Update) -> None:
        if type(update) is TextDelta:
            if update.message_id == self._speaking:
                self._delta(update.text)
            elif update.text and not self._ended:
                self._waiting.setdefault(update.message_id, []).append(update.text)
                self._advance()
        elif type(update) is Notice and update.code in (MODEL_SILENT, MODEL_RETRY):
            self._still_waiting(write_notices([update]))
        elif type(update) is MessageDone:
            if update.message.id == self._speaking:
                self._stop(update.message.citations, whole=not update.message.cut_short)
                self._advance()
            elif update.message.id in self._waiting:
                self._done[update.message.id] = update.message.citations

    def _finish_text(self, response: Response[Any] | None) -> None:
        if response and not self._spoke:
            answer = next((m for m in reversed(response.messages) if m.role == "assistant" and m.text), None)
            if answer:
                self.emit(TextDelta(answer.id, answer.text))
                self.emit(MessageDone(answer))
        while self._speaking:
            self._stop((), whole=False)
            self._advance()
        self._ended = True

    def _advance(self) -> None:
        while self._waiting and self._speaking is None:
            self._speaking = id = next(iter(self._waiting))
            self._open(id)
            self._spoke = True
            self._delta("".join(self._waiting.pop(id)))
            if id in self._done:
                self._stop(self._done[id], whole=True)

    def _stop(self, citations: Sequence[Citation], *, whole: bool) -> None:
        self._close(citations, whole=whole)
        self._speaking = None
