"""Between MCP's names, schemas and results, and ours."""

import hashlib
import logging
import re
from typing import Any

from msgspec import json

from roundel.chat.messages import Media, Text
from roundel.errors import ToolError, needs_extra
from roundel.tools.tool import VALID_NAME, Arguments

with needs_extra("mcp"):
    import mcp_types as types
    from jsonschema import Draft202012Validator, exceptions, validators  # type: ignore[import-untyped]
    from referencing import Registry

log = logging.getLogger("roundel.mcp")

# What the providers take. Anything else would be stored, and then fail every later turn of the thread.
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def model_name(name: str, taken: set[str]) -> str:
    """A name that providers accept. MCP's may be longer, and may hold dots."""
    if VALID_NAME.fullmatch(name):
        return name
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if VALID_NAME.fullmatch(plain) and plain not in taken:
        return plain
    return f"{plain[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def check_arguments(schema: dict[str, Any], arguments: Arguments) -> None:
    """Refuse arguments that do not fit, before anyone is asked to approve them."""
    try:
        # With a registry of its own, the validator fetches no `$ref` from the network.
        validator = validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())
        problem = exceptions.best_match(validator.iter_errors(arguments))
    except Exception as error:
        log.debug("A tool's schema cannot be checked here, so its server must: %s", error)
        return
    if problem:
        where = ".".join(map(str, problem.absolute_path))
        raise ToolError(f"Invalid arguments: {where and where + ': '}{problem.message[:500]}")


def read_result(result: types.CallToolResult) -> str | list[Text | Media]:
    """What the model is shown. Raises `ToolError` for a result that reports a failure."""
    parts = [_part(block) for block in result.content]
    if result.structured_content is not None and not any(isinstance(b, types.TextContent) for b in result.content):
        parts.append(Text(json.encode(result.structured_content).decode()))
    text = "\n".join(part.text for part in parts if isinstance(part, Text))
    if result.is_error:
        raise ToolError(text or "The tool failed, and gave no reason.")
    return parts if any(isinstance(part, Media) for part in parts) else text


def _part(block: types.ContentBlock) -> Text | Media:
    if isinstance(block, types.TextContent):
        return Text(block.text)
    if isinstance(block, types.ImageContent | types.AudioContent):
        return _media(block.mime_type, block.data)
    if isinstance(block, types.EmbeddedResource):
        held = block.resource
        return Text(held.text) if isinstance(held, types.TextResourceContents) else _media(held.mime_type, held.blob)
    return Text(block.model_dump_json(include={"type", "uri", "name", "description"}, exclude_none=True))


def _media(media_type: str | None, data: str) -> Text | Media:
    if media_type in _IMAGES:
        return Media("image", media_type, data)
    if media_type == "application/pdf":
        return Media("document", media_type, data)
    return Text(f"[The tool returned {media_type or 'binary'} data, which cannot be shown.]")
