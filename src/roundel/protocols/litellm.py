"""LiteLLM's dialect of Chat Completions. It differs in where it keeps thinking and signatures."""

from msgspec import structs, to_builtins

from roundel.protocols.openai.chat import request_body
from roundel.protocols.prompt import Json, Prompt
from roundel.protocols.schema_parts import without
from roundel.protocols.servers import Server

_DIALECT = Server(name="litellm", reasoning=("reasoning_content", "reasoning_details"), alternates=True)
_TEXT = "reasoning.text"
_ENCRYPTED = "reasoning.encrypted"


def arguments(prompt: Prompt) -> Json:
    """What `litellm.acompletion` is called with."""
    if prompt.options.tool_choice == "none" and prompt.model.startswith("bedrock/"):
        # Converse has no such choice. With no tools on offer, LiteLLM writes earlier calls as text.
        prompt = structs.replace(prompt, tools=(), options=prompt.options.replace(provider_tools=()))
    body: Json = to_builtins(request_body(prompt, _DIALECT))
    messages = body["messages"]
    last_question = max((place for place, message in enumerate(messages) if message["role"] == "user"), default=0)
    for place, message in enumerate(messages):
        details = message.pop("reasoning_details", None)
        # A model that binds thinking to its prompt refuses an earlier exchange's, if that prompt has since changed.
        if details and (place > last_question or not prompt.accepts.binds_thinking):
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
        return {**block, "type": _ENCRYPTED}
    return {**without(block, "thinking"), "type": _TEXT, "text": block.get("thinking", "")}


def _as_block(detail: Json) -> Json:
    if detail["type"] == _ENCRYPTED:
        return {**detail, "type": "redacted_thinking"}
    return {**without(detail, "text"), "type": "thinking", "thinking": detail.get("text", "")}
