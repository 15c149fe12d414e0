"""What a model call costs: by the application's own prices, or else by its provider's list."""

from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache, partial
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from msgspec import structs

from roundel._util import on_thread, thread_pool
from roundel.chat import price_list
from roundel.chat.price_list import KINDS, Price, Rates, listed_price, seller_of
from roundel.content.money import as_decimal, to_dollars
from roundel.content.usage import Usage
from roundel.errors import UnknownPriceError, UsageError

GivenPrices: TypeAlias = Mapping[str, Mapping[str, float | Decimal]]

_MOST_TOKENS = 10**9
_MOST_DOLLARS = 10**9
_LOWEST_RATE = Decimal("0.0001")
_HIGHEST_RATE = Decimal(100_000)
_LONGEST_NAME = 512
_EMBEDDED_PROVIDER = "local"
_FREE = Rates(0, 0, 0, 0, 0)
_COUNTS = ("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_tokens", "reasoning_tokens")
_counts_of = attrgetter(*_COUNTS)
_loader = thread_pool(1, "roundel-prices")


class Asked(NamedTuple):
    """Which model a call asked for, and where."""

    provider: str
    model: str | None
    address: str | None


class Prices:
    """`given` has dollars for a million tokens, under "provider:model", "model" or "provider:*"."""

    def __init__(self, given: GivenPrices | None = None) -> None:
        if not isinstance(given, Mapping | None):
            raise UsageError('prices is a dict, such as {"my-model": {"input": 0.10, "output": 0.40}}.')
        rates = {name: _checked_rates(name, price) for name, price in (given or {}).items()}
        self._find = lru_cache(maxsize=1024)(partial(_find, rates))

    async def warm_up(self) -> None:
        """Load the providers' list if it will be needed. Even on a thread, parts of that import hold the GIL."""
        if price_list.is_expected() and not price_list.is_loaded():
            await on_thread(_loader, price_list.load)

    async def prepare(self, asked: Asked) -> None:
        """Load the providers' list, off the event loop, if this model may be on it."""
        if seller_of(asked.provider, asked.address) and not price_list.is_loaded():
            await on_thread(_loader, price_list.load)

    async def require(self, asked: Asked, prompt_tokens: int = 0) -> Rates:
        """The rates that a call would get now. Raises `UnknownPriceError` if there are none."""
        await self.prepare(asked)
        rates = self._rates(asked, None, prompt_tokens)
        if rates is None:
            raise unknown_price(asked.provider, asked.model)
        return rates

    def priced(self, usage: Usage, asked: Asked | None = None) -> Usage:
        """One call's usage, with its cost at this moment if that is known. `prepare` comes first.

        Without `asked`, nobody knows who served the call, so no provider's list applies.
        """
        usage = _within_reason(usage)
        if usage.cost is not None:
            return usage
        asked = asked or Asked(usage.provider or "", None, "")
        rates = self._rates(asked, usage.model, usage.input_tokens)
        if rates is None:
            return usage
        return structs.replace(usage, cost=to_dollars(rates.cost(usage)))

    def _rates(self, asked: Asked, served: str | None, prompt_tokens: int) -> Rates | None:
        if len(asked.model or "") + len(served or "") > _LONGEST_NAME:  # a client may choose one, and it would be kept
            return None
        for price in self._find(asked, served):
            rates = price(prompt_tokens)
            if rates:
                return rates
        return None


def unknown_price(provider: str | None, model: str | None) -> UnknownPriceError:
    name = model or f"{provider or ''}:*"
    return UnknownPriceError(
        f"A CostBudget cannot count calls to {name!r}, whose price is not known. Give it in dollars for a million "
        f'tokens, as in Host(prices={{"{name}": {{"input": 0.10, "output": 0.40}}}}).'
    )


def _find(given: Mapping[str, Rates], asked: Asked, served: str | None) -> list[Price]:
    """The prices that may apply, best first. A server often names a dated version of what it was asked for."""
    provider = asked.provider
    models = [model for model in dict.fromkeys((served, asked.model)) if model]
    rates = _given_rates(given, provider, models)
    if rates:
        return [lambda prompt_tokens: rates]
    seller = seller_of(provider, asked.address)
    if seller is None:
        return []
    if asked.address is None:  # a cloud's SDK takes "provider/model"
        models = [model.removeprefix(f"{provider}/") for model in models]
    prices = [listed_price(seller, model) for model in models]
    return [price for price in prices if price]


def _given_rates(given: Mapping[str, Rates], provider: str, models: list[str]) -> Rates | None:
    for model in models:
        for name in (f"{provider}:{model}", model):
            if name in given:
                return given[name]
    default = _FREE if provider == _EMBEDDED_PROVIDER else None
    return given.get(f"{provider}:*", default)


def _within_reason(usage: Usage) -> Usage:
    """Bound the counts and the cost. An absurd one must neither refund a budget nor overflow every later report."""
    if usage.cost is not None and not _is_a_cost(usage.cost):
        usage = structs.replace(usage, cost=None)
    counts = _counts_of(usage)
    if min(counts) >= 0 and max(counts) <= _MOST_TOKENS:
        return usage
    bounded = {name: min(max(count, 0), _MOST_TOKENS) for name, count in zip(_COUNTS, counts, strict=True)}
    return structs.replace(usage, **bounded, estimated=True)


def _is_a_cost(cost: object) -> bool:
    return isinstance(cost, Decimal) and cost.is_finite() and 0 <= cost <= _MOST_DOLLARS


def _checked_rates(name: object, price: object) -> Rates:
    if not isinstance(name, str) or not isinstance(price, Mapping) or not {"input", "output"} <= price.keys():
        raise UsageError(f'The price of {name!r} needs both rates, as in {{"input": 0.10, "output": 0.40}}.')
    rates = {}
    for kind, given in price.items():
        if kind not in KINDS:
            raise UsageError(f"The price of {name!r} has a rate for {kind!r}. The rates are {', '.join(KINDS)}.")
        rate = as_decimal(given)
        if rate is None or not (rate == 0 or _LOWEST_RATE <= rate <= _HIGHEST_RATE):
            raise UsageError(
                f"The {kind} rate of {name!r} is {given!r}. Give dollars for a million tokens: "
                f"0, or a number from {_LOWEST_RATE} to {_HIGHEST_RATE}."
            )
        rates[kind] = rate
    return Rates.for_a_million(rates)


LIST_PRICES = Prices()
"""The prices of a program that has no host."""
