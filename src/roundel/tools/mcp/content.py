"""Converts MCP's names, schemas and results to Roundel's."""

import base64
import hashlib
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec import DecodeError, json

from roundel.content.messages import Media, Text
from roundel.errors import ToolError, needs_extra
from roundel.tools.tool import VALID_NAME

with needs_extra("mcp"):
    import mcp_types as types
    from jsonschema import Draft202012Validator, exceptions, validators  # type: ignore[import-untyped]
    from referencing import Registry

log = logging.getLogger("roundel.mcp")

# What the providers take. Anything else would be stored, and then fail every later turn of the thread.
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_TEXT = re.compile(r"text/|application/(.*\+)?(json|xml|yaml)\b")


def model_name(name: str, taken: set[str]) -> str:
    """A name that providers accept. MCP's may be longer, and may hold dots."""
    if VALID_NAME.fullmatch(name):
        return name
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if VALID_NAME.fullmatch(plain) and plain not in taken:
        return plain
    return f"{plain[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def schema_problem(schema: dict[str, Any], value: Any) -> str | None:
    """Why a value does not fit a server's schema, if it does not."""
    try:
        # With a registry of its own, the validator fetches no `$ref` from the network.
        validator = validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())
        problem = exceptions.best_match(validator.iter_errors(value))
    except Exception as error:
        log.debug("A schema cannot be checked here, so its server must: %s", error)
        return None
    if problem is None:
        return None
    where = ".".join(map(str, problem.absolute_path))
    return f"{where}: {problem.message[:500]}".removeprefix(": ")


def read_result(result: types.CallToolResult) -> str | list[Text | Media]:
    """What the model is shown. Raises `ToolError` for a result that reports a failure."""
    parts = [read_block(block) for block in result.content]
    structured = result.structured_content
    if structured is not None and not _is_repeated(structured, result.content):
        parts.append(Text(json.encode(structured).decode()))
    text = "\n".join(part.text for part in parts if isinstance(part, Text))
    if result.is_error:
        raise ToolError(text or "The tool failed, and gave no reason.")
    if any(isinstance(part, Media) for part in parts):
        return parts
    return text


def _is_repeated(structured: Any, blocks: Sequence[types.ContentBlock]) -> bool:
    """Whether the blocks already hold the structured content.

    SDKs wrap a value that is not an object as `{"result": ...}`, and give each item of a list a block of its own.
    """
    texts = [block.text for block in blocks if isinstance(block, types.TextContent)]
    values = [structured]
    if isinstance(structured, dict) and len(structured) == 1 and structured.keys() <= {"result", "content"}:
        values += structured.values()
    for value in values:
        if any(_text_equals(text, value) for text in texts):
            return True
        if blocks and isinstance(value, list) and len(value) == len(blocks) and all(map(_block_equals, blocks, value)):
            return True
    return False


def _block_equals(block: types.ContentBlock, value: Any) -> bool:
    if isinstance(block, types.TextContent) and _text_equals(block.text, value):
        return True
    if not isinstance(value, dict):
        return False
    given = {name: each for name, each in value.items() if each is not None}
    return bool(given == block.model_dump(mode="json", by_alias=True, exclude_none=True))


def _text_equals(text: str, value: Any) -> bool:
    try:
        return bool(text == value or json.decode(text) == value)
    except (DecodeError, RecursionError):
        return False


def read_block(block: types.ContentBlock) -> Text | Media:
    """One piece of a result or a prompt."""
    if isinstance(block, types.TextContent):
        return Text(block.text)
    if isinstance(block, types.ImageContent | types.AudioContent):
        return _media(block.mime_type, block.data)
    if isinstance(block, types.EmbeddedResource):
        return read_contents(block.resource)
    return Text(block.model_dump_json(include={"type", "uri", "name", "description"}, exclude_none=True))


def read_contents(contents: types.TextResourceContents | types.BlobResourceContents) -> Text | Media:
    """One piece of a resource. Servers send some text files as blobs."""
    if isinstance(contents, types.TextResourceContents):
        return Text(contents.text)
    if _TEXT.match(contents.mime_type or ""):
        with suppress(ValueError):
            return Text(base64.b64decode(contents.blob).decode())
    return _media(contents.mime_type, contents.blob)


def _media(media_type: str | None, data: str) -> Text | Media:
    if media_type in _IMAGES:
        return Media("image", media_type, data)
    if media_type == "application/pdf":
        return Media("document", media_type, data)
    return Text(f"[The tool returned {media_type or 'binary'} data, which cannot be shown.]")
