"""The tokens that a model call used, and what they cost."""

from collections.abc import Iterable
from decimal import Decimal

from msgspec import Struct

from roundel.content.money import EXACT


class Usage(Struct, frozen=True, omit_defaults=True):
    """Tokens used. Input includes cached and cache-write tokens, and output includes reasoning.

    `model` is the one that served the call, where the server names it, and not the alias or deployment asked for.
    It is `estimated` if the call was stopped, broke off or reported nothing. `cost` is in dollars, and is worked out in
    a host or under a `CostBudget`. It is None where the price is not known, and in any sum with such a call.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_input_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    provider: str | None = None
    model: str | None = None
    estimated: bool = False
    cost: Decimal | None = None

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_input_tokens + other.cached_input_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.provider if self.provider == other.provider else None,
            self.model if self.model == other.model else None,
            self.estimated or other.estimated,
            _cost_of_both(self, other),
        )


def _cost_of_both(one: Usage, other: Usage) -> Decimal | None:
    """Usage with no tokens, such as a cache's answer, needs no price."""
    if one.cost is None:
        return None if one.total_tokens else other.cost
    if other.cost is None:
        return None if other.total_tokens else one.cost
    return EXACT.add(one.cost, other.cost)


def usage_by_model(usages: Iterable[Usage]) -> list[Usage]:
    """One sum for each model, with estimates apart."""
    sums: dict[tuple[str | None, str | None, bool], Usage] = {}
    for usage in usages:
        key = (usage.provider, usage.model, usage.estimated)
        sums[key] = sums[key] + usage if key in sums else usage
    return list(sums.values())
