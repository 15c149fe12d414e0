"""Reads what requests to Chat Completions and Responses have in common: content, tools and the answer's format."""

import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Annotated, TypeAlias

from msgspec import Meta, Struct

from roundel.chat.builder import parse_arguments
from roundel.chat.options import ToolSpec
from roundel.chat.output import OutputFormat
from roundel.content.messages import Media, MediaKind, Message, Text, ToolCall, ToolResult
from roundel.protocols.openai.server import Json, ParameterError, unsupported
from roundel.tools.tool import VALID_NAME

Admit: TypeAlias = Callable[[Iterable[Text | Media | None]], Awaitable[list[Text | Media]]]
"""Decides which of a client's parts may reach the model. None stands for a part of an unknown type."""

Temperature: TypeAlias = Annotated[float, Meta(ge=0, le=2)]
Fraction: TypeAlias = Annotated[float, Meta(ge=0, le=1)]
Count: TypeAlias = Annotated[int, Meta(ge=1, lt=1 << 31)]
_DATA_URL = re.compile(r"data:([^,]{1,200});base64,")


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
        url = part.image_url.url if isinstance(part.image_url, _Url) else part.image_url
        return _media("image", url, part)
    if part.type == "input_audio" and part.input_audio:
        audio = part.input_audio
        subtype = "mpeg" if audio.format == "mp3" else audio.format
        return Media("audio", f"audio/{subtype}", audio.data)
    if part.type in ("file", "input_file"):
        file = part.file or part
        return _media("document", file.file_data or file.file_url, file)
    return None


def _media(kind: MediaKind, source: str | None, file: _File) -> Media:
    if not source:
        return Media(kind, file_id=file.file_id, name=file.filename)
    inline = _DATA_URL.match(source)
    if inline:
        return Media(kind, inline[1], source[inline.end() :], name=file.filename)
    if file.file_data:  # bare base64, which OpenAI takes for PDF files
        return Media(kind, "application/pdf", source, name=file.filename)
    return Media(kind, url=source, name=file.filename)


async def read_content(content: Content, admit: Admit) -> list[Text | Media]:
    """The parts that the model may see."""
    if isinstance(content, list):
        return await admit(map(_read_part, content))
    return [Text(content or "")]


def text_of(parts: Iterable[Text | Media]) -> str:
    """The text among the parts, for roles that can have nothing else."""
    return "\n".join(part.text for part in parts if type(part) is Text)


def result_message(call_id: str, parts: Sequence[Text | Media]) -> Message:
    """The result of one of the caller's calls."""
    media = tuple(part for part in parts if type(part) is Media)
    return Message("tool", [ToolResult(call_id, text_of(parts), media=media)])


def read_call(id: str, name: str, arguments: str) -> ToolCall:
    """An earlier call in the caller's transcript. It is only history, and is never run."""
    return ToolCall(id, name, parse_arguments(arguments) or {})


def check_results(messages: Iterable[Message], param: str, awaited: Iterable[str] = (), *, every: bool = True) -> None:
    """Refuse a result that answers no call, and with `every` a call with no result. `awaited` calls came earlier."""
    unanswered = dict.fromkeys(awaited)  # as an ordered set
    for message in messages:
        if type(message.content) is str:
            continue
        for call in message.tool_calls:
            unanswered[call.id] = None
        for result in message.tool_results:
            if result.call_id not in unanswered:
                raise ParameterError(param, f"No tool call awaits the output for {result.call_id[:100]!r}.")
            del unanswered[result.call_id]
    if unanswered and every:
        first = next(iter(unanswered))
        raise ParameterError(param, f"No tool output was found for the call {first[:100]!r}.")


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
    specs = [_read_tool(entry, f"tools[{index}]") for index, entry in enumerate(tools or ())]
    tool_choice = _read_tool_choice(choice, specs)
    if not specs:
        return {}
    return {"tools": specs, "tool_choice": tool_choice, "parallel_tool_calls": parallel}


def _read_tool(entry: ToolEntry, param: str) -> ToolSpec:
    if entry.type != "function":
        raise unsupported(f"{param}.type", 'Only tools of type "function" can be declared.')
    function = entry.function or entry
    if not VALID_NAME.fullmatch(function.name):
        raise ParameterError(param, "Its name must have 1 to 64 letters, digits, _ or -.")
    return ToolSpec(function.name, function.description or "", function.parameters, strict=function.strict)


def _read_tool_choice(choice: str | ToolEntry | None, specs: Sequence[ToolSpec]) -> str | None:
    if not isinstance(choice, ToolEntry):
        if choice in (None, "auto", "none") or (choice == "required" and specs):
            return choice
        raise ParameterError("tool_choice", 'It is "auto", "none" or, with tools, "required" or a function.')
    if choice.type != "function":
        raise unsupported("tool_choice", 'Use "auto", "none", "required" or one function.')
    name = (choice.function or choice).name
    if not any(spec.name == name for spec in specs):
        raise ParameterError("tool_choice", "It names a function that is not in tools.")
    return name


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
