"""An agent as a tool, and a turn's outcome as that tool's result."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal
from urllib.parse import quote

from mcp_types import (
    AudioContent,
    BlobResourceContents,
    CallToolResult,
    ContentBlock,
    EmbeddedResource,
    ImageContent,
    TextContent,
    Tool,
)
from msgspec import Meta, Struct, json, to_builtins

from roundel.agents.subagent import tool_name
from roundel.chat.updates import MODEL_RETRY, MODEL_SILENT
from roundel.content.messages import Citation, Media, Message
from roundel.hosting.endpoints.mcp.transcript import files_of, is_by_staff
from roundel.hosting.endpoints.mcp.turn import WORKING, Outcome

Status = Literal["finished", "waiting", "paused", "stopped", "failed"]

_MORE_TO_COME = ("waiting", "taken_over", WORKING.code)
_ADVICE: dict[Status, str] = {
    "waiting": "Call again later with only thread_id to read what follows.",
    "paused": "The user has not answered the agent's question. Call again with only thread_id to ask them again.",
}
_CUT_SHORT = {"length": "The answer was cut off at the token limit.", "refusal": "The model refused to answer."}


class Arguments(Struct, forbid_unknown_fields=True):
    message: str | None = None
    thread_id: str | None = None


class Source(Struct, omit_defaults=True, frozen=True):
    title: str | None = None
    url: str | None = None
    document_id: str | None = None
    heading: str | None = None
    page: int | None = None
    quote: str | None = None


class Remark(Struct, frozen=True):
    code: str
    message: str


class Result(Struct, omit_defaults=True):
    thread_id: str
    status: Status
    text: str
    earlier: Annotated[list[str], Meta(description="What was said since your last message, before this one.")] = []
    citations: list[Source] = []
    notices: list[Remark] = []
    error: Annotated[str | None, Meta(description="The code of a failure, which text explains.")] = None


def _schema_of(kind: type) -> dict[str, Any]:
    _, components = json.schema_components([kind])
    own = components.pop(kind.__name__)
    return {**own, "$defs": components}


_OUTPUT = _schema_of(Result)
# By hand, since the models behind some clients refuse a schema with `anyOf`.
_INPUT = {
    "type": "object",
    "properties": {
        "message": {
            "type": "string",
            "description": "What to say to the agent. Leave it out only to read the news of a thread that is waiting.",
        },
        "thread_id": {
            "type": "string",
            "description": "From an earlier result, to continue that conversation. Leave it out for a new one.",
        },
    },
    "additionalProperties": False,
}


def name_of(identity: str) -> str:
    """The tool of the agent that has this identity. An unnamed one is kept under a path, which makes a poor name."""
    if identity.startswith("/"):
        return "agent"
    return tool_name(identity, marked=tool_name(identity) != identity)


def write_tool(identity: str, description: str | None) -> Tool:
    name = name_of(identity)
    description = description or f"Talk to the agent {name}."
    return Tool(name=name, description=description, input_schema=_INPUT, output_schema=_OUTPUT)


def write_result(thread_id: str, outcome: Outcome) -> CallToolResult:
    """The result says everything twice: some clients show their model only text, and some only structured content."""
    result = _structured_result(thread_id, outcome)
    blocks = [f"Said since your last message: {text}" for text in result.earlier]
    if result.text:
        blocks.append(result.text)
    footer = [f"Source: {_describe(source)}" for source in result.citations]
    footer += [notice.message for notice in result.notices]
    blocks.append("\n".join([*footer, f"thread_id: {thread_id}"]))
    content: list[ContentBlock] = [TextContent(text=block) for block in blocks]
    content += [_write_file(file) for message in [*outcome.earlier, *outcome.answer] for file in files_of(message)]
    return CallToolResult(
        content=content,
        structured_content=to_builtins(result),
        is_error=result.error is not None,
    )


def _write_file(file: Media) -> ContentBlock:
    name = file.name or file.kind
    if file.data is None:
        return TextContent(text=f"Attachment: {name}, {file.url or 'which only the provider of the model has'}")
    media_type = file.media_type or "application/octet-stream"
    if file.kind == "image":
        return ImageContent(data=file.data, mime_type=media_type)
    if file.kind == "audio":
        return AudioContent(data=file.data, mime_type=media_type)
    blob = BlobResourceContents(uri=f"attachment:{quote(name, safe='')}", mime_type=media_type, blob=file.data)
    return EmbeddedResource(resource=blob)


def _structured_result(thread_id: str, outcome: Outcome) -> Result:
    ending = outcome.ending
    earlier = [_words(message) for message in outcome.earlier if message.text]
    if ending.status == "cancelled":
        return Result(thread_id, "stopped", "The run was cancelled.", earlier, error="cancelled")
    if ending.status != "finished":
        return Result(thread_id, "failed", ending.message or "", earlier, error=ending.code)
    notices = [
        Remark(each.code, each.message) for each in outcome.notices if each.code not in (MODEL_SILENT, MODEL_RETRY)
    ]
    if ending.finish_reason in _CUT_SHORT:
        notices.append(Remark(ending.finish_reason, _CUT_SHORT[ending.finish_reason]))
    status: Status = "finished"
    if outcome.approvals:
        status = "paused"
    elif any(notice.code in _MORE_TO_COME for notice in notices):
        status = "waiting"
    if status in _ADVICE:
        notices.append(Remark("call_again", _ADVICE[status]))
    text = "\n\n".join(_words(message) for message in outcome.answer if message.text)
    sources = _sources([*outcome.earlier, *outcome.answer])
    return Result(thread_id, status, text, earlier, sources, list(dict.fromkeys(notices)))


def _words(message: Message) -> str:
    if is_by_staff(message):
        return f"{message.author}: {message.text}"
    return message.text


def _sources(messages: Sequence[Message]) -> list[Source]:
    return list(dict.fromkeys(_source(citation) for message in messages for citation in message.citations))


def _source(cited: Citation) -> Source:
    return Source(cited.title, cited.url, cited.document_id, cited.heading, cited.page, cited.quote)


def _describe(source: Source) -> str:
    page = f"page {source.page}" if source.page else None
    return ", ".join(filter(None, [source.title or source.document_id, source.heading, page, source.url]))
