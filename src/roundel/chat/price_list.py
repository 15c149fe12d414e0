"""Providers' published prices, from the copy that is installed with genai-prices. Nothing is fetched."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from roundel.content.money import EXACT, to_picodollars
from roundel.content.usage import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice, Provider

# Not the library's own patterns. Those match any host that begins alike, and gateways and rented servers too.
_SELLER_AT = {
    "api.anthropic.com": "anthropic",
    "api.cerebras.ai": "cerebras",
    "api.cohere.ai": "cohere",
    "api.cohere.com": "cohere",
    "api.deepseek.com": "deepseek",
    "api.fireworks.ai": "fireworks",
    "api.groq.com": "groq",
    "api.mistral.ai": "mistral",
    "api.moonshot.ai": "moonshotai",
    "api.openai.com": "openai",
    "api.perplexity.ai": "perplexity",
    "api.together.ai": "together",
    "api.together.xyz": "together",
    "api.voyageai.com": "voyageai",
    "api.x.ai": "x-ai",
    "api.z.ai": "zai",
    "generativelanguage.googleapis.com": "google",
    "openrouter.ai": "openrouter",
}
_AZURE = (".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com")
_CLOUDS = {"bedrock": "aws", "vertex_ai": "google", "vertexai": "google"}
"""Providers whose SDK finds the address by itself."""
_expected: set[str] = set()


class Rates(NamedTuple):
    """Picodollars for one token of each kind, and for the call itself."""

    input: int
    output: int
    cached_input: int
    cache_write: int
    reasoning: int
    call: int = 0

    @classmethod
    def for_a_million(cls, dollars: Mapping[str, Decimal], call: int = 0) -> "Rates":
        """From dollars for a million tokens. A kind with no rate of its own costs as much as other input or output."""
        each = {kind: to_picodollars(rate.scaleb(-6, EXACT)) for kind, rate in dollars.items()}
        input_rate = each["input"]
        output_rate = each.get("output", 0)
        return cls(
            input=input_rate,
            output=output_rate,
            cached_input=each.get("cached_input", input_rate),
            cache_write=each.get("cache_write", input_rate),
            reasoning=each.get("reasoning", output_rate),
            call=call,
        )

    def cost(self, usage: Usage) -> int:
        """What one call costs, in picodollars."""
        cached = min(usage.cached_input_tokens, usage.input_tokens)
        written = min(usage.cache_write_tokens, usage.input_tokens - cached)
        reasoning = min(usage.reasoning_tokens, usage.output_tokens)
        return (
            (usage.input_tokens - cached - written) * self.input
            + cached * self.cached_input
            + written * self.cache_write
            + (usage.output_tokens - reasoning) * self.output
            + reasoning * self.reasoning
            + self.call
        )


Price: TypeAlias = Callable[[int], Rates | None]
"""A model's rates at this moment, for a prompt of so many tokens."""

_LIBRARY_NAMES = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cached_input": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "reasoning": "output_reasoning_mtok",
}
KINDS = tuple(_LIBRARY_NAMES)


@lru_cache(maxsize=256)
def seller_of(provider: str, address: str | None) -> str | None:
    """Whose price list applies. A provider's name does not say: any compatible server goes by "openai"."""
    if address is None:
        return _CLOUDS.get(provider)
    host = address.lower().removesuffix(":443")
    return "azure" if host.endswith(_AZURE) else _SELLER_AT.get(host)


@cache
def _sellers() -> "list[Provider]":
    from genai_prices.data import providers

    return providers


def expect(address: str) -> None:
    """Note that a client was built for this address. A host that then starts loads the list before it serves."""
    seller = seller_of("", address)
    if seller:
        _expected.add(seller)


def is_expected() -> bool:
    return bool(_expected)


def is_loaded() -> bool:
    return bool(_sellers.cache_info().currsize)


def load() -> None:
    """Import the list, which is too slow for an event loop."""
    _sellers()


def listed_price(seller: str, model: str) -> Price | None:
    """A model's price on a seller's list. This searches the list, so keep the result."""
    sellers = _sellers()
    provider = next((each for each in sellers if each.id == seller), None)
    if provider is None:
        return None
    found = provider.find_model(model, all_providers=sellers)
    return _ListedPrice(found) if found else None


class _ListedPrice:
    """The library's own calculation takes a hundred times as long, so its prices are turned into `Rates` once."""

    def __init__(self, model: "ModelInfo") -> None:
        self._model = model
        prices = [each.prices for each in model.prices] if isinstance(model.prices, list) else [model.prices]
        self._tiers = {id(each): _tiers(each, is_free=model.id.endswith(":free")) for each in prices}

    def __call__(self, prompt_tokens: int) -> Rates | None:
        tiers = self._tiers[id(self._model.get_prices(datetime.now(UTC)))]
        for above, rates in tiers:
            if prompt_tokens > above:
                return rates
        return None


def _tiers(prices: "ModelPrice", *, is_free: bool) -> list[tuple[int, Rates]]:
    """The rates for all of a call's tokens once its prompt is above each size, largest first."""
    listed: dict[str, Any] = {kind: getattr(prices, name) for kind, name in _LIBRARY_NAMES.items()}
    listed = {kind: price for kind, price in listed.items() if price is not None}
    if "input" not in listed:  # it is sold by the page or the hour, or the list does not say
        return [(-1, Rates(0, 0, 0, 0, 0))] if is_free else []
    for_a_thousand = prices.requests_kcount
    call = to_picodollars(for_a_thousand) // 1000 if isinstance(for_a_thousand, Decimal) else 0
    sizes = {tier.start for price in listed.values() if not isinstance(price, Decimal) for tier in price.tiers}
    tiers = []
    for size in sorted({-1, *sizes}, reverse=True):
        dollars = {kind: _rate_above(size, price) for kind, price in listed.items()}
        tiers.append((size, Rates.for_a_million(dollars, call)))
    return tiers


def _rate_above(size: int, price: Any) -> Decimal:
    if isinstance(price, Decimal):
        return price
    rate: Decimal = next((tier.price for tier in reversed(price.tiers) if tier.start <= size), price.base)
    return rate
