"""Reads a long thread backwards, a page at a time."""

from typing import NamedTuple, Self

from roundel.content.messages import Message
from roundel.sessions.entries import START
from roundel.sessions.history import History
from roundel.sessions.shelf import Shelf

_ENTRIES_AT_ONCE = 100


class PageEnd(NamedTuple):
    """Where a page ends: at `position`, which is in this entry or an earlier one."""

    entry: int
    position: int

    def __str__(self) -> str:
        return f"{self.entry}.{self.position}"

    @classmethod
    def parse(cls, text: str) -> Self | None:
        entry, _, position = text.partition(".")
        if not all(part.isascii() and part.isdecimal() and len(part) < 10 for part in (entry, position)):
            return None
        return cls(int(entry), int(position))


class Page(NamedTuple):
    """Whole turns, oldest first. `earlier` is where the page before it ends, if there is one."""

    messages: list[Message]
    earlier: PageEnd | None


async def last_page(history: History, shelf: Shelf, limit: int) -> Page:
    """The turns that hold the last `limit` messages of the current branch."""
    return await _page(history, history.head, shelf, limit)


async def page_at(page_end: PageEnd, shelf: Shelf, limit: int) -> Page | None:
    """The turns that hold the `limit` messages up to a page's end. None if the thread has no such place."""
    history = await shelf.history(range(max(0, page_end.entry - _ENTRIES_AT_ONCE), page_end.entry + 1))
    if history.next_entry <= page_end.entry or page_end.position >= history.size:
        return None
    return await _page(history, page_end.position, shelf, limit)


async def _page(history: History, end: int, shelf: Shelf, limit: int) -> Page:
    while True:
        path = history.path_to(end)
        early_enough = path[: max(0, len(path) - limit + 1)]  # a page that begins at one of these has `limit` or more
        start = next((each for each in reversed(early_enough) if history.at(each).begins_turn), None)
        if start is not None or history.is_whole:
            break
        first_entry = max(0, history.first_entry - max(_ENTRIES_AT_ONCE, len(history.entries)))
        history.prepend(await shelf.history(range(first_entry, history.first_entry)))
    messages = history.visible(history.at(each) for each in path if start is None or each >= start)
    if start is None or history.parent(start) == START:
        return Page(messages, None)
    return Page(messages, PageEnd(history.entry_of(start), history.parent(start)))
