"""Writes a request to Anthropic's Messages API."""

import re
from collections.abc import Sequence

from roundel.chat.messages import Media, Message, Part, ProviderStep, Reasoning, Text, ToolCall, ToolResult
from roundel.chat.output import output_format
from roundel.errors import UsageError
from roundel.protocols.prompt import Json, Prompt, wire_id, wire_name
from roundel.protocols.schemas import Grammar, tool_schema

VERSION = "2023-06-01"
MEDIA = ("image", "image_url", "image_file", "pdf", "pdf_url", "pdf_file")
_CALL_IDS = r"[A-Za-z0-9_-]{1,64}"
_ANSWER_TOKENS = 16_000
_MIN_BUDGET = 1024
_MAX_STRICT_TOOLS = 20
_BUDGETS = {"minimal": _MIN_BUDGET, "low": 2048, "medium": 8192, "high": 16_000, "xhigh": 32_000, "max": 32_000}
_THINKING = ("thinking", "redacted_thinking")

# The first Claude versions that enforce an output schema, that think adaptively, and that refuse sampling settings.
_ENFORCES_SCHEMAS, _ADAPTIVE, _NO_SAMPLING = (4, 5), (4, 6), (4, 7)
_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d{1,2})(?:[-.](\d)(?!\d))?")


def request_body(prompt: Prompt, cache: str | None) -> Json:
    """A streaming request. `cache` is how long the server should keep the prompt: "5m", "1h" or None."""
    options, version = prompt.options, _version(prompt.model)
    output = output_format(options.response_format)
    grammar = Grammar() if version >= _ENFORCES_SCHEMAS else None
    schema = grammar.admit(output.schema) if grammar and output and output.schema else None
    # Few models take a system message in mid-conversation, and as a user's text it would lose its authority.
    system = [prompt.instructions(None if schema else output), *(m.text for m in prompt.messages if m.role == "system")]
    body: Json = {
        "model": prompt.model,
        "max_tokens": _ANSWER_TOKENS if options.max_tokens is None else options.max_tokens,
        "messages": _turns(prompt.messages, prompt.issuer),
        "stream": True,
    }
    if blocks := _blocks([Text(text) for text in system], prompt.issuer):
        body["system"] = blocks
    if options.stop:
        body["stop_sequences"] = options.stop
    if prompt.tools:
        body |= _tools(prompt, grammar)
    if options.reasoning_effort:
        body |= _adaptive_thinking(options.reasoning_effort) if version >= _ADAPTIVE else _budget(prompt, body)
    if schema:
        body.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": schema}
    if version < _NO_SAMPLING and body.get("thinking", {}).get("type") in (None, "disabled"):
        body |= prompt.settings("temperature") or prompt.settings("top_p")  # the two together are refused
    if cache:
        _mark_for_caching(body, cache)
    return body


def _version(model: str) -> tuple[int, int]:
    """Another maker's model counts as the oldest, and a Claude without a number as the newest."""
    if found := _VERSION.search(model):
        return (int(found[1]), int(found[2] or 0))
    return (99, 0) if "claude" in model else (0, 0)


def _tools(prompt: Prompt, grammar: Grammar | None) -> Json:
    tools: list[Json] = []
    room = _MAX_STRICT_TOOLS
    for tool in prompt.tools:
        schema = tool_schema(tool.schema)
        tools.append({"name": tool.name, "description": tool.description, "input_schema": schema})
        if tool.strict and room and grammar and (closed := grammar.admit(schema)):
            tools[-1] |= {"input_schema": closed, "strict": True}
            room -= 1
    wanted = prompt.options.tool_choice or "auto"
    mode = {"auto": "auto", "none": "none", "required": "any"}.get(wanted)
    choice: Json = {"type": mode} if mode else {"type": "tool", "name": wanted}
    if prompt.options.parallel_tool_calls is False and mode != "none":
        choice["disable_parallel_tool_use"] = True
    return {"tools": tools, "tool_choice": choice}


def _adaptive_thinking(effort: str) -> Json:
    if effort == "none":
        return {"thinking": {"type": "disabled"}}
    thinking = {"type": "adaptive", "display": "summarized"}
    return {"thinking": thinking, "output_config": {"effort": "low" if effort == "minimal" else effort}}


def _budget(prompt: Prompt, body: Json) -> Json:
    """Thinking for the models that need a budget, unless something in the request rules it out."""
    effort, limit = prompt.options.reasoning_effort, prompt.options.max_tokens
    if effort != "none" and effort not in _BUDGETS:
        raise UsageError(f"reasoning_effort must be none, {', '.join(_BUDGETS)}, not {effort!r}.")
    forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
    if (
        effort == "none"
        or forced
        or (limit is not None and limit <= _MIN_BUDGET)
        or _began_unthinking(body["messages"])
    ):
        return {}
    budget = _BUDGETS[effort] if limit is None else max(_MIN_BUDGET, min(_BUDGETS[effort], limit // 2))
    return {"thinking": {"type": "enabled", "budget_tokens": budget}, "max_tokens": limit or budget + _ANSWER_TOKENS}


def _began_unthinking(turns: list[Json]) -> bool:
    """Whether a tool loop is under way that began without thinking, which cannot be switched on halfway."""
    opening = None
    for turn in reversed(turns):
        first = turn["content"][0]["type"]
        if turn["role"] == "assistant":
            opening = first
        elif first != "tool_result":
            break
    return opening is not None and opening not in _THINKING


def _mark_for_caching(body: Json, ttl: str) -> None:
    """One mark after what all of an agent's threads share, and one after this thread so far."""
    control = {"type": "ephemeral"} if ttl == "5m" else {"type": "ephemeral", "ttl": ttl}
    latest = body["messages"][-1]["content"] if body["messages"] else None
    for blocks in (body.get("system") or body.get("tools"), latest):
        if blocks and blocks[-1].get("type") not in _THINKING:
            blocks[-1] = {**blocks[-1], "cache_control": control}


def _turns(messages: Sequence[Message], issuer: str) -> list[Json]:
    """Alternating turns, so that all the results of one reply share a turn, ahead of any text."""
    turns: list[Json] = []
    for message in messages:
        role = "assistant" if message.role == "assistant" else "user"
        if message.role == "system" or not (blocks := _blocks(message.parts, issuer)):
            continue
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        else:
            turns.append({"role": role, "content": blocks})
    return turns


def _blocks(parts: Sequence[Part], issuer: str) -> list[Json]:
    blocks = [block for part in parts if (block := _block(part, issuer))]
    while blocks and blocks[-1]["type"] in _THINKING:  # a turn may not end in thinking
        blocks.pop()
    return blocks


def _block(part: Part, issuer: str) -> Json | None:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text} if part.text.strip() else None  # blank text is refused
    if isinstance(part, ToolCall):
        id = wire_id(part.id, _CALL_IDS)
        return {"type": "tool_use", "id": id, "name": wire_name(part.name), "input": part.arguments}
    if isinstance(part, ToolResult):
        result: Json = {"type": "tool_result", "tool_use_id": wire_id(part.call_id, _CALL_IDS)}
        text = part.content if part.content.strip() or not part.is_error else "The tool failed."
        if content := _blocks([Text(text), *part.media], issuer):
            result["content"] = content
        return {**result, "is_error": True} if part.is_error else result
    if isinstance(part, Reasoning):
        if part.provider != issuer or not part.opaque:
            return None
        return {**part.opaque, "thinking": part.text} if part.opaque["type"] == "thinking" else dict(part.opaque)
    if isinstance(part, ProviderStep):
        return part.opaque if part.provider == issuer else None
    return {"type": "image" if part.kind == "image" else "document", "source": _source(part)}


def _source(media: Media) -> Json:
    if media.data:
        return {"type": "base64", "media_type": media.media_type, "data": media.data}
    return {"type": "url", "url": media.url} if media.url else {"type": "file", "file_id": media.file_id}
