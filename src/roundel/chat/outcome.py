"""Whether a run ended in an answer, for code that goes on to use it as one."""

import re
from typing import Any

from msgspec import Struct

from roundel.chat.exchange import Response
from roundel.content.messages import FinishReason, Message
from roundel.errors import Blocked

# Servers that do not parse a model's thinking leave it at the start of the text. One that was cut off has no end tag.
_THINKING = re.compile(r"\s*<think>.*?(?:</think>\s*|\Z)", re.DOTALL)
_SHORTFALLS = {
    "length": "was cut off at the token limit",
    "refusal": "declined to answer",
    "tool_calls": "ended in a call to a tool that was only declared",
    "approval": "waits for an approval",
    "empty": "gave no answer",
}


class Outcome(Struct, frozen=True):
    """A run's last words. They are its answer only if `reason` is "stop"."""

    text: str
    reason: FinishReason

    @property
    def shortfall(self) -> str | None:
        """What happened instead of an answer, as words to put after the agent's name. None if it answered."""
        return _SHORTFALLS.get(self.reason)


def outcome_of(response: Response[Any]) -> Outcome:
    """How a run ended. Words that came before a tool's result, and the model's thinking, are never its text."""
    last = response.messages[-1] if response.messages else None
    if last is None or last.role != "assistant":
        text = ""
        cut_short = None
    else:
        text = _without_thinking(last.text)
        cut_short = last.cut_short
    if response.approvals:
        return Outcome(text, "approval")
    if response.tool_calls:
        return Outcome(text, "tool_calls")
    # A saved reply that is given again has only its own mark.
    for reason in (response.finish_reason, cut_short):
        if reason == "length" or reason == "refusal":
            return Outcome(text, reason)
    if response.finish_reason == "empty" or not text.strip():
        return Outcome("", "empty")
    return Outcome(text, "stop")


def blocked_reply(words: str) -> Message:
    """What the user is told in place of text that a guard stopped."""
    return Message("assistant", words, cut_short="refusal", metadata={"blocked": True})


def was_blocked(response: Response[Any]) -> bool:
    """Whether a guard stopped the run's input or its output."""
    last = response.messages[-1] if response.messages else None
    return bool(last and last.cut_short == "refusal" and last.metadata and last.metadata.get("blocked"))


def raise_if_blocked(response: Response[Any]) -> None:
    """Raise `Blocked` if a guard stopped the run, so that the guard's words are not taken for an answer."""
    if was_blocked(response):
        raise Blocked(response.messages[-1].text)


def _without_thinking(text: str) -> str:
    thinking = _THINKING.match(text)
    return text[thinking.end() :] if thinking else text
