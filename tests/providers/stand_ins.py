"""Stand-ins for the providers. Each refuses what its source says that the real one refuses, and answers all else.

They import nothing of Roundel's own table of models. Where a source gives a rule and not the error's words, the words
are ours.
"""

import hashlib
import json
import re

from tests.providers.upstream import Chat, Messages, Reply, Responses

ALL_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
THREE_EFFORTS = ("low", "medium", "high")


class StandIn:
    """A server for `upstream(answer=...)`. `served` is the model behind a deployment's name, if that differs."""

    def __init__(self, provider, served=None):
        self.provider, self.served, self.refusals = provider, served, []

    def __call__(self, request, body):
        api = {"responses": Responses, "messages": Messages}.get(request.path.rpartition("/")[2], Chat)
        model = self.served or body["model"]
        if refusal := next(RULES[self.provider](api, model, body, request), None):
            self.refusals.append(refusal)
            return Reply({"error": {"message": refusal}}, 400)
        said = answer(self.provider, body)
        if api is Messages and model != "claude-haiku-4-5":
            return api.says(**said, thought="Hmm.").replace(b"sealed Hmm.", prefix_of(body).encode())
        return api.says(**said)


def answer(provider, body):
    """Looks up the weather before it speaks of it, and answers in the form that it is asked for."""
    sent = json.dumps(body)
    conversation = json.dumps(body.get("messages") or body["input"])
    masked = "response_format" in body and provider in MASKING
    if "tools" in body and "weather in Paris" in conversation and "Snowy" not in conversation and not masked:
        return {"calls": [("call00001", "get_weather", '{"city": "Paris"}')]}
    if "json_schema" in sent or "JSON" in sent:
        return {"text": json.dumps({"weather": "snowy" if "Snowy" in conversation else "sunny"})}
    return {"text": "It is snowy. END of the red report."}


# These hold every token to the schema, so that the model cannot write a call: ollama/ollama#11185,
# pydantic/pydantic-ai#3490 for vLLM, and for Fireworks litellm/llms/fireworks_ai/chat/transformation.py.
MASKING = ("ollama", "vllm", "fireworks")


def forces(body):
    choice = body.get("tool_choice", "auto")
    return (choice if isinstance(choice, str) else choice["type"]) not in ("auto", "none")


def parts_in(body):
    return [part for each in body["messages"] if isinstance(each["content"], list) for part in each["content"]]


def openai(api, model, body, request):
    # The efforts: pydantic_ai/profiles/openai.py, from developers.openai.com/api/docs/guides/latest-model.
    always_reasons = model in ("gpt-6-astra", "gpt-6.1-sol", "gpt-6.2-sol", "gpt-6.3-astra")
    efforts = [*([] if always_reasons else ["none"]), *THREE_EFFORTS, "xhigh", *(["max"] if api is Responses else [])]
    effort = body.get("reasoning_effort") or body.get("reasoning", {}).get("effort", "medium")
    if effort not in efforts:  # the wording: livekit/agents#7169
        yield f"Unsupported value: 'reasoning_effort' does not support '{effort}' with this model."
    if api is Chat and "tools" in body and effort != "none":  # BerriAI/litellm#34569
        yield (
            f"Function tools with reasoning_effort are not supported for {model} in /v1/chat/completions. "
            "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
        )
    # SAMPLING_PARAMS in pydantic_ai/profiles/openai.py, and the SDK's note on `stop` in completion_create_params.py.
    sampling = ["temperature", "top_p", "presence_penalty", "frequency_penalty"] if effort != "none" else []
    for name in [*sampling, "stop"]:
        if name in body:
            yield f"Unsupported parameter: '{name}' is not supported with this model."
    if "max_tokens" in body:  # the SDK's note on `max_tokens`
        yield "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."


def azure(api, model, body, request):
    if api is Chat and any(part["type"] == "file" for part in parts_in(body)):  # openai/openai-python#2826
        yield "Invalid Value: 'file'. This model does not support file content types."
    yield from openai(api, model, body, request)


def prefix_of(body, turns=None):
    """What a block of thinking is bound to. Marks for the cache, and other thinking, are no part of it."""
    turns = body["messages"] if turns is None else turns
    blocks = [*body.get("tools", []), *body.get("system", []), *(block for turn in turns for block in turn["content"])]
    said = [{**block, "cache_control": None} for block in blocks if block.get("type") != "thinking"]
    return hashlib.sha256(json.dumps(said, sort_keys=True).encode()).hexdigest()


def anthropic(api, model, body, request):
    # All of these: anthropic_model_profile in pydantic_ai/profiles/anthropic.py, which says what it verified live.
    thinking, effort = body.get("thinking", {}), body.get("output_config", {}).get("effort")
    newest = model in ("claude-opus-5-5", "claude-opus-5-6", "claude-sonnet-5-6", "claude-fable-5-2")
    if thinking.get("type") == "disabled" and (newest or model == "claude-sonnet-5-5"):
        yield '"thinking.type.disabled" is not supported for this model.'
    if thinking.get("type") == "between_tools" and model != "claude-sonnet-5-5":
        yield '"thinking.type.between_tools" is not supported for this model.'
    if thinking.get("type") == ("adaptive" if "4-5" in model else "enabled"):
        yield f'"thinking.type.{thinking["type"]}" is not supported for this model.'
    if forces(body) and (newest or model == "claude-sonnet-5-5"):
        yield 'tool_choice: type "tool" and "any" are not supported for this model.'
    if effort in ("none", "minimal") or (effort == "xhigh" and "4-6" in model):
        yield f"This model does not support effort level '{effort}'."
    for name in ("temperature", "top_p"):
        if name in body and (not re.search("4-[56]", model) or thinking.get("type") in ("adaptive", "enabled")):
            yield f"`{name}` is deprecated for this model."
    if body["max_tokens"] > (limit := 64_000 if "4-5" in model else 128_000):
        yield f"max_tokens: {body['max_tokens']} > {limit}, which is the maximum allowed number of output tokens."
    # pydantic_ai/models/anthropic/_thinking_binding.py, and the SDK's BetaThinkingBlockBindingParam.
    has_beta = "thinking-binding-controls-2026-08-01" in request.headers.get("anthropic-beta", "")
    if "block_binding" in thinking and not (has_beta and thinking["type"] == "adaptive"):
        yield "thinking.block_binding: Extra inputs are not permitted"
    if (newest or model.endswith("5-5")) and thinking.get("block_binding") != {
        "prefix_mismatch_behavior": "drop_block"
    }:
        for place, turn in enumerate(body["messages"]):
            signatures = {block["signature"] for block in turn["content"] if block["type"] == "thinking"}
            if signatures - {prefix_of(body, body["messages"][:place])}:
                yield "Invalid `signature` in `thinking` block. The block is bound to a different conversation."


def foundry(api, model, body, request):
    if "block_binding" in body.get("thinking", {}):  # pydantic_ai/models/anthropic/__init__.py: Foundry lacks the beta
        yield "thinking.block_binding: Extra inputs are not permitted"
    yield from anthropic(api, model, body, request)


def gemini(api, model, body, request):
    # ai.google.dev/gemini-api/docs/thinking, as tabled in pydantic_ai/profiles/google.py.
    if (effort := body.get("reasoning_effort", "low")) not in THREE_EFFORTS:
        yield f"Thinking level {effort.upper()} is not supported for this model."


def groq(api, model, body, request):
    if "tools" in body and "response_format" in body:  # vercel/ai#16540
        yield "json mode cannot be combined with tool/function calling"
    if body.get("reasoning_effort", "low") not in THREE_EFFORTS:  # console.groq.com/docs/reasoning, by pydantic_ai
        yield "`reasoning_effort` must be one of `low`, `medium`, or `high`"


def cerebras(api, model, body, request):
    if "tools" in body and "response_format" in body:  # BerriAI/litellm#31445
        yield '"tools" is incompatible with "response_format"'
    if any("reasoning_content" in message for message in body["messages"]):  # QwenLM/qwen-code#11045
        yield "property 'messages.2.assistant.reasoning_content' is unsupported"


def deepseek(api, model, body, request):
    # All three: pydantic_ai/providers/deepseek.py, from api-docs.deepseek.com/guides/thinking_mode.
    if forces(body) and body.get("reasoning_effort") != "none":
        yield "Thinking mode does not support this tool_choice"
    if body.get("response_format", {}).get("type") == "json_schema":
        yield "This response_format type is unavailable now"
    if any("tool_calls" in message and "reasoning_content" not in message for message in body["messages"]):
        yield "Missing `reasoning_content` field in the assistant message."


def mistral(api, model, body, request):
    efforts = THREE_EFFORTS if "large" in model else ("none", "high")  # pydantic_ai/providers/mistral.py
    if (effort := body.get("reasoning_effort", "high")) not in efforts:
        yield f"reasoning_effort '{effort}' is not supported for this model."
    if any(part["type"] == "file" for part in parts_in(body)):  # the SDK has DocumentURLChunk for a PDF's data
        yield "Input should be a valid string"


def xai(api, model, body, request):
    # pydantic_ai/profiles/grok.py for `stop` and the efforts, and litellm/llms/xai/chat for the penalty.
    for name, theirs in (("stop", "stop"), ("frequency_penalty", "frequencyPenalty")):
        if name in body:
            yield f"Argument not supported on this model: {theirs}"
    if (effort := body.get("reasoning_effort", "low")) not in (*THREE_EFFORTS, "xhigh"):
        yield f"This model does not support reasoningEffort '{effort}'."


def together(api, model, body, request):
    if forces(body) and "DeepSeek-V4" in model and body.get("reasoning_effort") != "none":
        yield "Thinking mode does not support this tool_choice"  # pydantic_ai/providers/together.py


def lmstudio(api, model, body, request):
    if isinstance(body.get("tool_choice"), dict):  # lmstudio-ai/lmstudio-bug-tracker#670
        yield "Invalid tool_choice type: 'object'. Supported string values: none, auto, required"
    if body.get("response_format", {}).get("type") == "json_object":  # lmstudio-ai/lmstudio-bug-tracker#189
        yield "'response_format.type' must be 'json_schema' or 'text'"


def one_system_message(api, model, body, request):
    if any(message["role"] == "system" for message in body["messages"][1:]):  # pydantic/pydantic-ai#5812
        yield "System message must be at the beginning."


def nothing(api, model, body, request):
    yield from ()


RULES = {
    "anthropic": anthropic,
    "azure": azure,
    "cerebras": cerebras,
    "deepseek": deepseek,
    "fireworks": nothing,
    "foundry": foundry,
    "gemini": gemini,
    "groq": groq,
    "llamacpp": one_system_message,
    "lmstudio": lmstudio,
    "mistral": mistral,
    "ollama": nothing,
    "openai": openai,
    "openrouter": nothing,
    "together": together,
    "vllm": one_system_message,
    "xai": xai,
}
