"""Writes a request to Anthropic's Messages API."""

from roundel.chat.output import output_format
from roundel.errors import UsageError
from roundel.protocols.anthropic.turns import THINKING, start_of_exchange, turns_of, without_earlier_thinking
from roundel.protocols.prompt import Json, Prompt
from roundel.protocols.schemas import Grammar, tool_schema

VERSION = "2023-06-01"
BINDING_BETA = "thinking-binding-controls-2026-08-01"
MEDIA = ("image", "image_url", "image_file", "pdf", "pdf_url", "pdf_file")
_ANSWER_TOKENS = 16_000
_MIN_BUDGET = 1024
_MAX_STRICT_TOOLS = 20
_BUDGETS = {"minimal": _MIN_BUDGET, "low": 2048, "medium": 8192, "high": 16_000, "xhigh": 32_000, "max": 32_000}
_PROVIDER_TOOLS: dict[str, Json] = {
    "web_search": {"type": "web_search_20250305", "name": "web_search"},
    "code_execution": {"type": "code_execution_20250825", "name": "code_execution"},
}


def request_body(prompt: Prompt, cache: str | None) -> Json:
    """A streaming request. `cache` is how long the server should keep the prompt: "5m", "1h" or None."""
    options, model = prompt.options, prompt.accepts
    output = output_format(options.response_format)
    grammar = Grammar() if model.reads_schema else None
    schema = grammar.admit(output.schema) if grammar and output and output.schema else None
    # Few models take a system message in mid-conversation, and as a user's text it would lose its authority.
    texts = [prompt.instructions(None if schema else output), *[m.text for m in prompt.messages if m.role == "system"]]
    body: Json = {
        "model": prompt.model,
        "max_tokens": model.max_tokens if options.max_tokens is None else options.max_tokens,
        "messages": turns_of(prompt.messages, prompt.issuer),
        "stream": True,
    }
    if system := [{"type": "text", "text": text} for text in texts if text.strip()]:
        body["system"] = system
    if options.stop:
        body["stop_sequences"] = options.stop
    if prompt.tools or options.provider_tools:
        body |= _tools(prompt, grammar)
    if options.reasoning_effort:
        body |= _adaptive_thinking(prompt) if model.adaptive else _budget(prompt, body)
    if drops_stale_thinking(prompt):
        body.setdefault("thinking", {"type": "adaptive"})["block_binding"] = {"prefix_mismatch_behavior": "drop_block"}
    elif model.binds_thinking:
        body["messages"] = without_earlier_thinking(body["messages"])
    if schema:
        body.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": schema}
    if body.get("thinking", {}).get("type") in (None, "disabled"):
        body |= prompt.settings("temperature") or prompt.settings("top_p")  # the two together are refused
    if cache:
        _mark_for_caching(body, cache)
    return body


def drops_stale_thinking(prompt: Prompt) -> bool:
    """Whether to have the server drop thinking whose prompt has changed, where it would refuse the whole request."""
    model = prompt.accepts
    # The setting is part of adaptive thinking, and so cannot be sent with that turned off.
    return model.binds_thinking and prompt.options.reasoning_effort != "none" and "block_binding" not in model.refuses


def _tools(prompt: Prompt, grammar: Grammar | None) -> Json:
    tools: list[Json] = []
    room = _MAX_STRICT_TOOLS
    for tool in prompt.tools:
        schema = tool_schema(tool.schema)
        tools.append({"name": tool.name, "description": tool.description, "input_schema": schema})
        if tool.strict and room and grammar and (closed := grammar.admit(schema)):
            tools[-1] |= {"input_schema": closed, "strict": True}
            room -= 1
    if prompt.options.provider_tools:
        tools += prompt.provider_tools(_PROVIDER_TOOLS)
    wanted = prompt.options.tool_choice or "auto"
    mode = {"auto": "auto", "none": "none", "required": "any"}.get(wanted)
    choice: Json = {"type": mode} if mode else {"type": "tool", "name": wanted}
    if prompt.options.parallel_tool_calls is False and mode != "none":
        choice["disable_parallel_tool_use"] = True
    return {"tools": tools, "tool_choice": choice}


def _adaptive_thinking(prompt: Prompt) -> Json:
    effort = prompt.options.reasoning_effort
    if effort == "none":
        return {"thinking": {"type": prompt.accepts.thinking_off}}
    return {"thinking": {"type": "adaptive", "display": "summarized"}, "output_config": {"effort": effort}}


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
    most = limit or max(prompt.accepts.max_tokens, budget + _ANSWER_TOKENS)
    return {"thinking": {"type": "enabled", "budget_tokens": budget}, "max_tokens": most}


def _began_unthinking(turns: list[Json]) -> bool:
    """Whether a tool loop is under way that began without thinking, which cannot be switched on halfway."""
    replies = turns[start_of_exchange(turns) + 1 :]
    return bool(replies) and replies[0]["content"][0]["type"] not in THINKING


def _mark_for_caching(body: Json, ttl: str) -> None:
    """Mark what all of an agent's threads share, this thread's earlier exchanges, and the whole prompt.

    The next turn repeats only the second, if this run was given context that is not stored.
    """
    control = {"type": "ephemeral"} if ttl == "5m" else {"type": "ephemeral", "ttl": ttl}
    turns = body["messages"]
    marked = [body.get("system") or body.get("tools")]
    if start := start_of_exchange(turns):
        marked.append(turns[start - 1]["content"])
    if turns:
        marked.append(turns[-1]["content"])
    for blocks in marked:
        if blocks:
            blocks[-1] = {**blocks[-1], "cache_control": control}
