"""What each model accepts. A model that is newer than any in the table is taken to be like the newest of its family."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

from msgspec import Struct, structs

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class Model(Struct, frozen=True, kw_only=True):
    """The defaults describe an unknown model, which is sent every option as it was given."""

    efforts: tuple[str, ...] | None = None
    """The values of `reasoning_effort` that it takes, in the order of `EFFORTS`. None if they are not known."""
    reasons: bool = False
    """Whether it reasons when no effort is given."""
    refuses: frozenset[str] = frozenset()
    """Options and request fields that it never takes. "tool_choice" stands for a choice that forces a call."""
    refuses_while_reasoning: frozenset[str] = frozenset()
    reads_schema: bool = False
    """Whether it sees an output schema in its prompt. Other models only have one enforced, which rules out calls."""

    api: Literal["chat", "responses"] | None = None
    """The one of OpenAI's APIs that it needs for all that it can do."""
    tools_need_no_reasoning: bool = False
    """Whether Chat Completions refuses it tools while it reasons."""
    caches_instructions: bool = True
    """Whether the Responses API's `instructions` are part of its cached prefix."""
    cache_breakpoints: bool = False
    """Whether the Responses API lets a request mark which of its prefixes to cache."""

    adaptive: bool = False
    """Whether Anthropic's API asks it to think with an effort, and not with a budget of tokens."""
    thinking_off: Literal["disabled", "between_tools"] = "disabled"
    """The type of `thinking` that stands for the effort "none"."""
    binds_thinking: bool = False
    """Whether its thinking is valid only after the very prompt that led to it."""
    max_tokens: int = 16_000
    """The longest answer, for Anthropic's API, which must be given one."""

    def replace(self, **changes: object) -> "Model":
        """A copy with some fields changed."""
        return structs.replace(self, **changes)

    def without(self, *names: str) -> "Model":
        """A copy that refuses these too."""
        return self.replace(refuses=self.refuses.union(names))

    def nearest_effort(self, wanted: str) -> str | None:
        """The least effort that it takes at or above the one wanted, or else its greatest."""
        if self.efforts is None or wanted not in EFFORTS:
            return wanted
        if not self.efforts:
            return None
        for effort in EFFORTS[EFFORTS.index(wanted) :]:
            if effort in self.efforts:
                return effort
        return self.efforts[-1]


UNKNOWN = Model()
_PENALTIES = ("frequency_penalty", "presence_penalty")
_THREE_EFFORTS = ("low", "medium", "high")
_FIVE_EFFORTS = (*_THREE_EFFORTS, "xhigh", "max")

_GPT_4 = Model(reads_schema=True, efforts=()).without("include")
_O_SERIES = Model(
    reads_schema=True,
    reasons=True,
    efforts=_THREE_EFFORTS,
    refuses=frozenset({"stop"}),
    refuses_while_reasoning=frozenset({"temperature", "top_p", *_PENALTIES}),
)
_GPT_5 = _O_SERIES.replace(efforts=("minimal", *_THREE_EFFORTS))
_GPT_5_1 = _GPT_5.replace(reasons=False, efforts=("none", *_THREE_EFFORTS))
_GPT_5_2 = _GPT_5_1.replace(efforts=("none", *_THREE_EFFORTS, "xhigh"))
_GPT_5_4 = _GPT_5_2.replace(api="responses", tools_need_no_reasoning=True)
_GPT_5_5 = _GPT_5_4.replace(reasons=True)
_GPT_5_6 = _GPT_5_5.replace(efforts=("none", *_FIVE_EFFORTS), cache_breakpoints=True)
_GPT_6 = _GPT_5_6.replace(efforts=_FIVE_EFFORTS)

_CLAUDE_4_5 = Model(reads_schema=True, max_tokens=64_000)
_CLAUDE_4_6 = _CLAUDE_4_5.replace(
    adaptive=True,
    efforts=("none", *_THREE_EFFORTS, "max"),
    refuses_while_reasoning=frozenset({"temperature", "top_p"}),
    max_tokens=128_000,
)
_CLAUDE_4_7 = _CLAUDE_4_6.replace(efforts=("none", *_FIVE_EFFORTS)).without("temperature", "top_p")
_CLAUDE_5 = _CLAUDE_4_7.replace(reasons=True)
_CLAUDE_5_5 = _CLAUDE_5.replace(efforts=_FIVE_EFFORTS, binds_thinking=True).without("tool_choice")
_SONNET_5_5 = _CLAUDE_5_5.replace(efforts=_CLAUDE_5.efforts, thinking_off="between_tools")

_GROK = Model(reads_schema=True).without("stop", *_PENALTIES)
_DEEPSEEK_4 = Model(reasons=True, refuses_while_reasoning=frozenset({"tool_choice"}))


class _Row(NamedTuple):
    family: str
    since: tuple[int, int]
    variant: str
    """A pattern that the name must hold."""
    model: Model


_TABLE = (  # the first row that fits counts
    _Row("gpt", (0, 0), "oss", Model(reasons=True, efforts=_THREE_EFFORTS)),
    _Row("gpt", (0, 0), "audio|search", _GPT_4.replace(api="chat")),
    _Row("gpt", (6, 2), "", _GPT_6.replace(caches_instructions=False)),
    _Row("gpt", (6, 0), "luna|terra|gpt-6-sol", _GPT_5_6),
    _Row("gpt", (6, 0), "", _GPT_6),
    _Row("gpt", (5, 6), "", _GPT_5_6),
    _Row("gpt", (5, 2), "-pro", _GPT_5_5.replace(efforts=("medium", "high", "xhigh"))),
    _Row("gpt", (5, 5), "", _GPT_5_5),
    _Row("gpt", (5, 4), "", _GPT_5_4),
    _Row("gpt", (5, 2), "", _GPT_5_2),
    _Row("gpt", (5, 1), "", _GPT_5_1),
    _Row("gpt", (5, 0), "", _GPT_5),
    _Row("gpt", (3, 0), "", _GPT_4),
    _Row("o", (1, 0), "", _O_SERIES),
    _Row("claude", (5, 0), "haiku-5[-.]5", _CLAUDE_5.replace(binds_thinking=True)),
    _Row("claude", (5, 0), "sonnet-5[-.]5", _SONNET_5_5),
    _Row("claude", (5, 5), "", _CLAUDE_5_5),
    _Row("claude", (5, 1), "fable|mythos", _CLAUDE_5_5),
    _Row("claude", (0, 0), "fable|mythos", _CLAUDE_5.replace(efforts=_FIVE_EFFORTS)),
    _Row("claude", (5, 0), "", _CLAUDE_5),
    _Row("claude", (4, 7), "", _CLAUDE_4_7),
    _Row("claude", (4, 6), "", _CLAUDE_4_6),
    _Row("claude", (4, 5), "", _CLAUDE_4_5),
    _Row("claude", (1, 0), "", UNKNOWN),
    _Row("claude", (0, 0), "", _CLAUDE_5_5),  # a name with no number is an alias of the newest
    _Row("gemini", (3, 7), "", Model(reads_schema=True, reasons=True, efforts=_THREE_EFFORTS)),
    _Row("gemini", (3, 0), "", Model(reads_schema=True, reasons=True)),
    _Row("grok", (4, 20), "", _GROK),  # it came before 4.3
    _Row("grok", (4, 7), "", _GROK.replace(reasons=True, efforts=(*_THREE_EFFORTS, "xhigh"))),
    _Row("grok", (4, 5), "", _GROK.replace(reasons=True, efforts=_THREE_EFFORTS)),
    _Row("grok", (0, 0), "", _GROK),
    _Row("deepseek", (0, 0), "deepseek-(flash|v4)", _DEEPSEEK_4),
    _Row("mistral", (0, 0), "^mistral-large-(latest|4)", Model(reasons=True, efforts=_THREE_EFFORTS)),
    _Row("mistral", (0, 0), "^mistral-(small|medium)-latest", Model(efforts=("none", "high"))),
)
# A name may follow a gateway's or a cloud's prefix. A longer number is a date or a size, and not a version.
_NAME = re.compile(
    r"(?:^|[/:.]|chat)(?P<family>gpt|claude|gemini|grok|deepseek|mistral|o(?=\d))"
    r"(?:-?(?:[a-z]+-)?(?P<major>\d)(?!\d)(?:[-.](?P<minor>\d\d?)(?![\db]))?)?"
)


@lru_cache(maxsize=256)
def model_named(name: str) -> Model:
    """What the table says of a model."""
    name = name.lower()
    found = _NAME.search(name)
    if not found:
        return UNKNOWN
    version = (int(found["major"] or 0), int(found["minor"] or 0))
    for row in _TABLE:
        if row.family == found["family"] and version >= row.since and re.search(row.variant, name):
            return row.model
    return UNKNOWN
