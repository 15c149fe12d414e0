"""Requests and responses as attributes, by OpenTelemetry's GenAI conventions."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from msgspec import json

from roundel.chat.client import ClientInfo
from roundel.chat.exchange import Request, Response
from roundel.chat.options import ChatOptions
from roundel.content.messages import Media, Message, Part, ProviderStep, Reasoning, ToolCall, ToolResult
from roundel.content.usage import Usage

Attributes = dict[str, Any]

_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "vertex": "gcp.vertex_ai",
    "xai": "x_ai",
}
_SETTINGS = ("temperature", "top_p", "max_tokens", "seed", "frequency_penalty", "presence_penalty")


def without_none(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}


def of_model(info: ClientInfo, options: ChatOptions) -> Attributes:
    """What names a model call. These go on its metrics too."""
    host, port = _server(info.address)
    return without_none(
        {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": _PROVIDERS.get(info.provider, info.provider),
            "gen_ai.request.model": options.model or info.model,
            "server.address": host,
            "server.port": port,
        }
    )


@lru_cache(maxsize=256)
def _server(address: str | None) -> tuple[str | None, int | None]:
    """The host and the port in a client's address."""
    if not address:
        return None, None
    url = address if "//" in address else f"//{address}"
    try:
        parts = urlsplit(url)
        default_port = 80 if parts.scheme == "http" else 443
        return parts.hostname, parts.port or default_port
    except ValueError:  # a custom client's address can be any text
        return address, None


def of_request(request: Request, content: bool) -> Attributes:
    options = request.options
    attributes = {f"gen_ai.request.{name}": getattr(options, name) for name in _SETTINGS}
    if options.stop:
        attributes["gen_ai.request.stop_sequences"] = tuple(options.stop)
    if options.response_format is not None:
        attributes["gen_ai.output.type"] = "json"
    if content:
        attributes["gen_ai.input.messages"] = _messages(request.messages)
        if options.instructions:
            attributes["gen_ai.system_instructions"] = _json([{"type": "text", "content": options.instructions}])
    return without_none(attributes)


def of_response(response: Response[Any], content: bool) -> Attributes:
    attributes: Attributes = {
        "gen_ai.response.finish_reasons": (response.finish_reason,),
        "gen_ai.response.id": response.response_id,
    }
    usage = reported_usage(response)
    if usage.total_tokens:
        attributes["gen_ai.usage.input_tokens"] = usage.input_tokens
        attributes["gen_ai.usage.output_tokens"] = usage.output_tokens
    if content:
        # Each output message stands for one candidate answer, and a response has one.
        attributes["gen_ai.output.messages"] = _messages(response.messages[-1:])
    return without_none(attributes)


def reported_usage(response: Response[Any]) -> Usage:
    """The conventions count only tokens that are known, so estimates are left out."""
    return sum((usage for usage in response.usages if not usage.estimated), Usage())


def token_counts(usage: Usage) -> dict[str, int]:
    """Each count, by the end of its attribute's name and of its counter's."""
    return {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cache_read.input_tokens": usage.cached_input_tokens,
        "cache_write.input_tokens": usage.cache_write_tokens,
        "reasoning.output_tokens": usage.reasoning_tokens,
    }


def _messages(messages: Sequence[Message]) -> str:
    return _json([{"role": message.role, "parts": [*map(_part, message.parts)]} for message in messages])


def _part(part: Part) -> Attributes:
    if isinstance(part, ToolCall):
        return {"type": "tool_call", "id": part.id, "name": part.name, "arguments": part.arguments}
    if isinstance(part, ToolResult):
        return {"type": "tool_call_response", "id": part.call_id, "response": part.content}
    if isinstance(part, ProviderStep):
        return {"type": "server_tool_call", "name": part.name, "server_tool_call": {"type": part.name}}
    if isinstance(part, Media):  # named only: its bytes would swamp a trace, and its URL may be signed
        return without_none({"type": "media", "modality": part.kind, "mime_type": part.media_type})
    if isinstance(part, Reasoning):
        return {"type": "reasoning", "content": part.text}
    return {"type": "text", "content": part.text}


def _json(value: object) -> str:
    return json.encode(value).decode()
