"""LiteLLM's dialect of Chat Completions. It differs in where it keeps thinking and signatures."""

from typing import Any

from msgspec import structs, to_builtins

from roundel.protocols.openai.chat import request_body
from roundel.protocols.prompt import Json, Prompt
from roundel.protocols.servers import Server

_DIALECT = Server(name="litellm", reasoning=("reasoning_content", "reasoning_details"), alternates=True)
_TEXT, _SEALED = "reasoning.text", "reasoning.encrypted"


def arguments(prompt: Prompt) -> Json:
    """What `litellm.acompletion` is called with."""
    if prompt.options.tool_choice == "none" and prompt.model.startswith("bedrock/"):
        # Converse has no such choice. With no tools on offer, LiteLLM writes earlier calls as text.
        prompt = structs.replace(prompt, tools=(), options=prompt.options.replace(provider_tools=()))
    body: Json = to_builtins(request_body(prompt, _DIALECT))
    messages = body["messages"]
    question = max((place for place, message in enumerate(messages) if message["role"] == "user"), default=0)
    for place, message in enumerate(messages):
        details = message.pop("reasoning_details", None)
        # An earlier exchange's prompt may have changed since, which such a model answers with a refusal.
        if details and (place > question or not prompt.accepts.binds_thinking):
            message["thinking_blocks"] = [_as_block(detail) for detail in details]
        for call in message.get("tool_calls", ()):
            if "extra_content" in call:
                call["provider_specific_fields"] = call.pop("extra_content")
    return body


def plain_chunk(chunk: Json) -> Json:
    """A chunk of LiteLLM's stream, as `ChatReader` reads it."""
    for choice in chunk.get("choices", ()):
        delta = choice.get("delta") or {}
        delta["reasoning_details"] = [_as_detail(block) for block in delta.get("thinking_blocks", ())]
        for call in delta.get("tool_calls", ()):
            call["extra_content"] = call.get("provider_specific_fields")
    return chunk


def _as_detail(block: Json) -> Json:
    if block.get("type") == "redacted_thinking":
        return {**block, "type": _SEALED}
    return {**_without(block, "thinking"), "type": _TEXT, "text": block.get("thinking", "")}


def _as_block(detail: Json) -> Json:
    if detail["type"] == _SEALED:
        return {**detail, "type": "redacted_thinking"}
    return {**_without(detail, "text"), "type": "thinking", "thinking": detail.get("text", "")}


def _without(fields: Json, name: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != name}
