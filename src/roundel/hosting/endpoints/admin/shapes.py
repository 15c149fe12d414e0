"""The types that several routes share."""

from decimal import Decimal
from typing import Annotated, Any, Self

from msgspec import UNSET, Meta, UnsetType

from roundel.content.caller import READ_USAGE, Caller, names_of
from roundel.content.usage import Usage
from roundel.hosting.endpoints.admin.operations import Shape
from roundel.hosting.endpoints.admin.staff import Name, Staff

Amount = Annotated[str, Meta(pattern=r"^\d+(\.\d+)?$", description="An exact decimal number. Costs are in dollars.")]
Key = Annotated[str, Meta(description="Names the thread in this API's paths.")]
Next = Annotated[str | None, Meta(description="The `cursor` of the next page. Only the last page has none.")]
Limit = Annotated[int, Meta(ge=1, le=200)]
Tenant = Annotated[
    Name, Meta(description="By default, all within the caller's reach. Empty for callers who have no tenant.")
]
Messages = Annotated[list[dict[str, Any]], Meta(description="AG-UI messages.")]


class Paging(Shape, kw_only=True):
    cursor: str | None = None
    limit: Limit = 50


class Listing(Paging, kw_only=True):
    tenant: Tenant | None = None
    user: Name | None = None
    agent: Name | None = None


class Person(Shape):
    tenant: str | None
    user: str

    @classmethod
    def of(cls, caller: Caller) -> Self:
        tenant, user = names_of(caller)
        return cls(tenant or None, user)


class Tokens(Shape):
    """`cost` is only for callers who may read usage, and null if it is not known."""

    input_tokens: int
    output_tokens: int
    cached_input_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    estimated: bool
    model: str | None
    cost: Amount | UnsetType | None = UNSET


def tokens_of(usage: Usage, cost: Decimal | None, staff: Staff) -> Tokens:
    tokens = Tokens(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cached_input_tokens=usage.cached_input_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        reasoning_tokens=usage.reasoning_tokens,
        estimated=usage.estimated,
        model=usage.model,
    )
    if READ_USAGE in staff.caller.scopes:
        tokens.cost = None if cost is None else amount(cost)
    return tokens


def amount(number: Decimal) -> str:
    """Never with an exponent."""
    return f"{number:f}"
