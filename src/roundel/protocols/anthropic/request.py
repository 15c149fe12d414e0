"""Writes a request to Anthropic's Messages API."""

from roundel.chat.options import ChatOptions
from roundel.chat.output import OutputFormat, output_format
from roundel.errors import UsageError
from roundel.protocols.anthropic.turns import THINKING, drop_earlier_thinking, start_of_exchange, turns_of
from roundel.protocols.prompt import Json, Prompt
from roundel.protocols.schemas import Grammar, tool_schema

VERSION = "2023-06-01"
BINDING_BETA = "thinking-binding-controls-2026-08-01"
MEDIA = ("image", "image_url", "image_file", "pdf", "pdf_url", "pdf_file")
_ANSWER_TOKENS = 16_000
_MIN_BUDGET = 1024
_MAX_STRICT_TOOLS = 20
_BUDGETS = {"minimal": _MIN_BUDGET, "low": 2048, "medium": 8192, "high": 16_000, "xhigh": 32_000, "max": 32_000}
_TOOL_MODES = {"auto": "auto", "none": "none", "required": "any"}
_PROVIDER_TOOLS: dict[str, Json] = {
    "web_search": {"type": "web_search_20250305", "name": "web_search"},
    "code_execution": {"type": "code_execution_20250825", "name": "code_execution"},
}


def request_body(prompt: Prompt, cache: str | None) -> Json:
    """A streaming request. `cache` is how long the server should keep the prompt: "5m", "1h" or None."""
    options = prompt.options
    model = prompt.accepts
    output = output_format(options.response_format)
    grammar = Grammar() if model.reads_schema else None
    schema = None
    if grammar and output and output.schema:
        schema = grammar.admit(output.schema)
    body: Json = {
        "model": prompt.model,
        "max_tokens": model.max_tokens if options.max_tokens is None else options.max_tokens,
        "messages": turns_of(prompt.messages, prompt.issuer),
        "stream": True,
    }
    system = _system_blocks(prompt, unenforced_output=None if schema else output)
    if system:
        body["system"] = system
    if options.stop:
        body["stop_sequences"] = options.stop
    if prompt.tools or options.provider_tools:
        body["tools"] = _tools(prompt, grammar)
        body["tool_choice"] = _tool_choice(options)
    _add_thinking(body, prompt)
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


def _system_blocks(prompt: Prompt, unenforced_output: OutputFormat | None) -> list[Json]:
    # Few models take a system message in mid-conversation, and as a user's text it would lose its authority.
    texts = [prompt.instructions(unenforced_output)]
    texts += [message.text for message in prompt.messages if message.role == "system"]
    return [{"type": "text", "text": text} for text in texts if text.strip()]


def _tools(prompt: Prompt, grammar: Grammar | None) -> list[Json]:
    tools: list[Json] = []
    strict_tools = 0
    for tool in prompt.tools:
        schema = tool_schema(tool.schema)
        written: Json = {"name": tool.name, "description": tool.description, "input_schema": schema}
        if tool.strict and grammar and strict_tools < _MAX_STRICT_TOOLS:
            closed = grammar.admit(schema)
            if closed:
                written |= {"input_schema": closed, "strict": True}
                strict_tools += 1
        tools.append(written)
    return tools + prompt.provider_tools(_PROVIDER_TOOLS)


def _tool_choice(options: ChatOptions) -> Json:
    wanted = options.tool_choice or "auto"
    choice: Json = {"type": "tool", "name": wanted}
    if wanted in _TOOL_MODES:
        choice = {"type": _TOOL_MODES[wanted]}
    if options.parallel_tool_calls is False and wanted != "none":
        choice["disable_parallel_tool_use"] = True
    return choice


def _add_thinking(body: Json, prompt: Prompt) -> None:
    model = prompt.accepts
    effort = prompt.options.reasoning_effort
    if effort and model.adaptive:
        body |= _adaptive_thinking(prompt)
    elif effort and effort != "none":
        body |= _budgeted_thinking(prompt, effort, body)
    if drops_stale_thinking(prompt):
        thinking = body.setdefault("thinking", {"type": "adaptive"})
        thinking["block_binding"] = {"prefix_mismatch_behavior": "drop_block"}
    elif model.binds_thinking:
        drop_earlier_thinking(body["messages"])


def _adaptive_thinking(prompt: Prompt) -> Json:
    effort = prompt.options.reasoning_effort
    if effort == "none":
        return {"thinking": {"type": prompt.accepts.thinking_off}}
    return {"thinking": {"type": "adaptive", "display": "summarized"}, "output_config": {"effort": effort}}


def _budgeted_thinking(prompt: Prompt, effort: str, body: Json) -> Json:
    """Thinking for the models that need a budget, unless something in the request rules it out."""
    if effort not in _BUDGETS:
        raise UsageError(f"reasoning_effort must be none, {', '.join(_BUDGETS)}, not {effort!r}.")
    forces_a_call = body.get("tool_choice", {}).get("type") in ("any", "tool")
    if forces_a_call or _began_unthinking(body["messages"]):
        return {}
    budget = _BUDGETS[effort]
    max_tokens = prompt.options.max_tokens
    if max_tokens is None:
        max_tokens = max(prompt.accepts.max_tokens, budget + _ANSWER_TOKENS)
    elif max_tokens > _MIN_BUDGET:
        budget = max(_MIN_BUDGET, min(budget, max_tokens // 2))
    else:
        return {}
    return {"thinking": {"type": "enabled", "budget_tokens": budget}, "max_tokens": max_tokens}


def _began_unthinking(turns: list[Json]) -> bool:
    """Whether a tool loop is under way that began without thinking, which cannot be switched on halfway."""
    replies = turns[start_of_exchange(turns) + 1 :]
    return bool(replies) and replies[0]["content"][0]["type"] not in THINKING


def _mark_for_caching(body: Json, ttl: str) -> None:
    """Mark three prefixes for the cache: what all of an agent's threads share, the earlier exchanges, and everything.

    If this run was given context that is not stored, the next turn repeats only the second.
    """
    control = {"type": "ephemeral"}
    if ttl != "5m":
        control["ttl"] = ttl
    turns = body["messages"]
    marked = [body.get("system") or body.get("tools")]
    start = start_of_exchange(turns)
    if start > 0:
        marked.append(turns[start - 1]["content"])
    if turns:
        marked.append(turns[-1]["content"])
    for blocks in marked:
        if blocks:
            blocks[-1] = {**blocks[-1], "cache_control": control}
