"""Dollars, without rounding. Sums are worked out in picodollars, which are whole numbers."""

from decimal import MAX_PREC, Context, Decimal

EXACT = Context(prec=MAX_PREC)
"""For arithmetic that does not depend on the precision that the application has set."""

_PLACES = 12


def to_picodollars(dollars: Decimal) -> int:
    """Dollars as picodollars, rounded to the nearest."""
    return round(dollars.scaleb(_PLACES, EXACT))


def to_dollars(picodollars: int) -> Decimal:
    """Picodollars as dollars, with cents and as many more places as they need."""
    whole, fraction = divmod(picodollars, 10**_PLACES)
    places = f"{fraction:012}".rstrip("0")
    return Decimal(f"{whole}.{places:0<2}")


def as_decimal(number: object) -> Decimal | None:
    """A number as it was written, so 0.1 is a tenth. None if it is no finite number."""
    if isinstance(number, bool) or not isinstance(number, int | float | Decimal):
        return None
    decimal = Decimal(str(number))
    return decimal if decimal.is_finite() else None
