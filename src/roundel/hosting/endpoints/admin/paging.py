"""One page of a listing that spans several stores."""

import heapq
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from itertools import islice
from typing import TypeAlias, TypeVar

from roundel.errors import RequestError, UsageError
from roundel.hosting.endpoints.admin.shapes import Paging
from roundel.runtime.limits import invalid
from roundel.stores.cursors import read_cursor, write_cursor
from roundel.stores.terms import SearchTooLongError

T = TypeVar("T")
Find: TypeAlias = Callable[..., Awaitable[tuple[list[T], str | None]]]
"""A store's listing, which takes `cursor` and `limit`."""

_START = ""


async def one_page(
    sources: Sequence[Find[T]], paging: Paging, time_of: Callable[[T], float]
) -> tuple[list[T], str | None]:
    """The newest rows of all sources, and the cursor of the rest. That holds each source's own, or None at its end."""
    places = _places(paging.cursor, len(sources))
    pages = {}
    for index, place in enumerate(places):
        if place is not None:
            pages[index] = await _read(sources[index], place, paging)
    times = ([(-time_of(row), index) for row in rows] for index, (rows, _) in pages.items())
    shares = Counter(index for _, index in islice(heapq.merge(*times), paging.limit))
    taken = []
    for index, (rows, rest) in pages.items():
        if rows and not shares[index]:
            continue
        if shares[index] < len(rows):  # a store gives a cursor only for the end of a page
            rows, rest = await sources[index](cursor=places[index] or None, limit=shares[index])
        taken.append(rows)
        places[index] = rest
    merged = list(heapq.merge(*taken, key=time_of, reverse=True))
    if all(place is None for place in places):
        return merged, None
    return merged, write_cursor(*places)


def _places(cursor: str | None, count: int) -> list[str | None]:
    if not cursor:
        return [_START] * count
    try:
        places = list(read_cursor(cursor, list[str | None]))
    except UsageError:
        raise bad_cursor() from None
    if len(places) != count:
        raise bad_cursor()
    return places


async def _read(find: Find[T], place: str, paging: Paging) -> tuple[list[T], str | None]:
    try:
        return await find(cursor=place or None, limit=paging.limit)
    except SearchTooLongError as error:
        raise invalid(str(error)) from error
    except UsageError as error:
        if place == _START:
            raise
        raise bad_cursor() from error


def bad_cursor() -> RequestError:
    return invalid("cursor is not one that this listing returned.")
