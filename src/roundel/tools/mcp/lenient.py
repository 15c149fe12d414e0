"""Mends what real servers send before the SDK validates it, so that one flaw does not lose a whole list or result."""

import logging
from typing import Any

from msgspec import json
from pydantic import ValidationError

from roundel.errors import needs_extra

with needs_extra("mcp"):
    from mcp import ClientSession
    from mcp.client import MCPMessage, SendNext
    from mcp_types.methods import validate_server_result

log = logging.getLogger("roundel.mcp")

Json = dict[str, Any]


async def mend_results(message: MCPMessage[ClientSession], call_next: SendNext) -> Json:
    """A middleware of the SDK's client."""
    result = await call_next(message)
    version = message.context.protocol_version
    if version is None or message.method not in ("tools/list", "tools/call"):
        return result
    if _is_valid(message.method, version, result):
        return result
    if message.method == "tools/list":
        return _mend_list(result, version)
    return _mend_call(result, version)


def _is_valid(method: str, version: str, result: Json) -> bool:
    try:
        validate_server_result(method, version, result)
    except ValidationError:
        return False
    return True


def _mend_list(result: Json, version: str) -> Json:
    if not isinstance(result.get("tools"), list):
        return result
    tools = []
    for tool in result["tools"]:
        forms = [tool, _essentials(tool)] if isinstance(tool, dict) else []
        valid = [form for form in forms if _is_valid("tools/list", version, result | {"tools": [form]})]
        if valid:
            tools.append(valid[0])
        else:
            log.warning("An MCP tool was left out, because its definition is not valid: %.200r", tool)
    return result | {"tools": tools}


def _essentials(tool: Json) -> Json:
    """Only what a model is told, with a schema that says that it is an object."""
    schema = tool.get("inputSchema") or {}
    if isinstance(schema, dict):
        schema = {"type": "object"} | {name: value for name, value in schema.items() if value is not None}
    texts = {name: tool[name] for name in ("name", "title", "description") if isinstance(tool.get(name), str)}
    return texts | {"inputSchema": schema}


def _mend_call(result: Json, version: str) -> Json:
    given = result.get("content") or []
    structured = result.get("structuredContent")
    if not given and structured is None and "content" not in result:
        return result  # nothing says that the call has ended
    mended = {"content": [], "isError": bool(result.get("isError")), "resultType": "complete"}
    if not isinstance(given, list):
        given = [given]
    blocks = []
    for block in given:
        if _is_valid("tools/call", version, mended | {"content": [block]}):
            blocks.append(block)
        else:
            blocks.append({"type": "text", "text": _text_of(block)})
    if isinstance(structured, dict):
        mended["structuredContent"] = structured
    elif structured is not None:
        blocks.append({"type": "text", "text": json.encode(structured).decode()})
    return mended | {"content": blocks}


def _text_of(block: Any) -> str:
    if isinstance(block, dict):
        block = block.get("text") or {name: value for name, value in block.items() if name not in ("data", "blob")}
    if isinstance(block, str):
        return block
    return json.encode(block).decode()
