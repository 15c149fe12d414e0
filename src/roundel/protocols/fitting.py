"""Leaves out of a prompt the options that its model does not accept, and learns of more from a server's refusals."""

import logging
import re
from functools import lru_cache
from operator import attrgetter
from typing import Any

from msgspec import structs

from roundel.chat.options import NO_OPTIONS
from roundel.content.messages import Message
from roundel.errors import UsageError
from roundel.protocols.models import EFFORTS, Model
from roundel.protocols.prompt import Prompt

log = logging.getLogger("roundel.providers")

_OPTIONS = ("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty", "parallel_tool_calls")
_optional_values = attrgetter(*_OPTIONS, "reasoning_effort", "tool_choice", "stop")
_NONE_GIVEN = _optional_values(NO_OPTIONS)
# Fields that a client adds by itself, each with a pattern for how a server's refusal would name it.
_FIELDS = {
    "stream_options": "stream_options|include_usage",
    "include": "encrypted.content|.include.",
    "block_binding": "block_binding|thinking-binding-controls",
    "prompt_cache_breakpoint": "prompt_cache_breakpoint",
}
_UNSUPPORTED = re.compile(
    r"unsupported|not support|n.t support|unrecogni[sz]ed|unknown (name|parameter|field|argument)|unexpected"
    r"|not (permitted|allowed|enabled)|deprecated|must be one of|only .{0,30}supported",
    re.IGNORECASE,
)


def fitted(prompt: Prompt) -> Prompt:
    """The prompt with only the options that its model takes. A call that cannot be forced is asked for in words."""
    model = prompt.accepts
    options = prompt.options
    if _optional_values(options) == _NONE_GIVEN and not model.tools_need_no_reasoning:
        return prompt
    effort = _effort(prompt)
    refused = model.refuses
    if _will_reason(model, effort):
        refused = refused | model.refuses_while_reasoning
    changes: dict[str, Any] = {}
    if effort != options.reasoning_effort:
        changes["reasoning_effort"] = effort
    for name in refused:
        if name in _OPTIONS and getattr(options, name) is not None:
            say_once(f"{prompt.model} does not take {name} here, so it is left out.")
            changes[name] = None
    if options.stop and "stop" in refused:
        changes["stop"] = ()
    if "tool_choice" in refused and prompt.forces_a_call:
        say_once(f"{prompt.model} cannot be forced to call a tool, so it is asked to in words.")
        changes["tool_choice"] = None
        prompt = structs.replace(prompt, messages=[*prompt.messages, _request_to_call(options.tool_choice)])
    if not changes:
        return prompt
    return structs.replace(prompt, options=options.replace(**changes))


def _will_reason(model: Model, effort: str | None) -> bool:
    if effort:
        return effort != "none"
    return model.reasons


def _effort(prompt: Prompt) -> str | None:
    """The `reasoning_effort` to send."""
    model = prompt.accepts
    wanted = prompt.options.reasoning_effort
    effort = wanted and model.nearest_effort(wanted)
    if effort != wanted:
        instead = f"{effort!r} is sent" if effort else "it is left out"
        say_once(f"{prompt.model} does not take the reasoning_effort {wanted!r}, so {instead}.")
    if not (prompt.tools and model.tools_need_no_reasoning and _will_reason(model, effort)):
        return effort
    fix = 'Use client_for("openai:..."), client_for("azure:...") or OpenAIResponses, where it can do both.'
    if effort or model.nearest_effort("none") != "none":
        raise UsageError(f"{prompt.model} cannot call tools on Chat Completions while it reasons. {fix}")
    say_once(f"{prompt.model} calls tools on Chat Completions only without reasoning, so that is turned off. {fix}")
    return "none"


def _request_to_call(choice: str | None) -> Message:
    tool = "one of your tools" if choice == "required" else f"the tool {choice}"
    return Message("user", f"Call {tool} now. Do not answer in words.")


@lru_cache(maxsize=1024)
def say_once(message: str) -> None:
    """Log a warning that every request would repeat."""
    log.warning("%s", message)


def after_refusal(sent: Prompt, message: str) -> Model | None:
    """What the model accepts, if the server's message names something optional in the request as unsupported."""
    model = sent.accepts
    options = sent.options
    limit = re.search(r"max_tokens: \d+ > (\d{1,9})", message)
    if limit:
        if options.max_tokens is not None:  # the user chose it, and must see the refusal
            return None
        return model.replace(max_tokens=int(limit[1]))
    if "bound to a different conversation" in message:
        return model.replace(binds_thinking=True)
    if not _UNSUPPORTED.search(message):
        return None
    if "thinking.type.enabled" in message and not model.adaptive:
        return model.replace(adaptive=True)
    if "Function tools with reasoning_effort" in message:
        return model.replace(tools_need_no_reasoning=True, reasons=True)
    if "Use 'max_completion_tokens'" in message:
        return model.without("max_tokens")
    if options.reasoning_effort and _mentions(message, r"(reasoning.?)?effort|thinking.(type|level)"):
        return _without_effort(model, options.reasoning_effort, message)
    refused = [name for name, pattern in _optional_parts(sent).items() if _mentions(message, pattern)]
    return model.without(*refused)


def _optional_parts(sent: Prompt) -> dict[str, str]:
    """What a request could do without, each with a pattern for its name."""
    given = [name for name in _OPTIONS if getattr(sent.options, name) is not None]
    if sent.options.stop:
        given.append("stop")
    if sent.forces_a_call:
        given.append("tool_choice")
    return {name: name.replace("_", ".?") for name in given} | _FIELDS  # xAI writes presencePenalty


def _without_effort(model: Model, effort: str, message: str) -> Model:
    """A message that quotes the value refuses that value. Any other refuses the option."""
    value = "none|disabled" if effort == "none" else re.escape(effort)
    if not _mentions(message, value):
        return model.replace(efforts=())
    return model.replace(efforts=tuple(each for each in model.efforts or EFFORTS if each != effort))


def _mentions(message: str, pattern: str) -> bool:
    return re.search(rf"(?<!\w)({pattern})(?!\w)", message, re.IGNORECASE) is not None
