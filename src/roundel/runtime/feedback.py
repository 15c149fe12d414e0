"""People's verdicts on answers, and the cases for an evaluation that they make."""

import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, get_args

from msgspec import json

from roundel.chat.exchange import Response
from roundel.content.caller import Caller, names_of
from roundel.content.messages import Message
from roundel.errors import RequestError, UsageError
from roundel.protocols.agui.messages import Json, write_time
from roundel.runtime.access import Access
from roundel.runtime.limits import invalid
from roundel.runtime.listings import ALL, All, filter_of, moment, newest_first, paged, stores_for
from roundel.runtime.runtime import Runtime
from roundel.runtime.saved import read_thread, thread_not_found
from roundel.sessions.feedback import FeedbackRow, Rating
from roundel.sessions.history import History
from roundel.sessions.rows import Filter
from roundel.sessions.shelf import Shelf
from roundel.sessions.store import SessionStore

_LONGEST_COMMENT = 4000
_ENTRIES_IN_CASE = 100


@dataclass(frozen=True)
class Feedback:
    """The verdict that `by` gave on the answer `message_id`, which the run `run_id` wrote."""

    thread: str
    agent: str
    message_id: str
    run_id: str | None
    by: Caller
    rating: Rating
    comment: str
    given_at: datetime


class FeedbackListing:
    """`host.feedback`. `tenant` and `user` are those of whoever rated, and `tenant=None` means callers with none."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def list(
        self,
        *,
        tenant: str | All | None = ALL,
        user: str | All = ALL,
        agent: str | All = ALL,
        thread: str | All = ALL,
        rating: Rating | All = ALL,
    ) -> AsyncIterator[Feedback]:
        """The ratings that stand, last given first."""
        async for _, row in self._rows(filter_of(tenant, user=user, agent=agent, thread=thread), rating):
            yield feedback_of(row)

    async def cases(
        self,
        *,
        tenant: str | All | None = ALL,
        user: str | All = ALL,
        agent: str | All = ALL,
        thread: str | All = ALL,
        rating: Rating | All = ALL,
    ) -> AsyncIterator[Json]:
        """Each rated turn as a case, in plain data that `evaluate` takes and a `.jsonl` file holds.

        A good answer is `expected`, with its `tools`. A bad one becomes a `rubric`. An answer to no text is left out.
        """
        async for store, row in self._rows(filter_of(tenant, user=user, agent=agent, thread=thread), rating):
            case = await case_of(store, row)
            if case:
                yield case

    async def _rows(self, where: Filter, rating: Rating | All) -> AsyncIterator[tuple[SessionStore, FeedbackRow]]:
        if rating is not ALL and rating not in get_args(Rating):
            raise UsageError(f'rating is "up" or "down", not {rating!r}. To get both, leave it out.')

        async def rows_in(store: SessionStore) -> AsyncIterator[tuple[SessionStore, FeedbackRow]]:
            find = partial(store.find_feedback, rating=None if rating is ALL else rating)
            async for row in paged(find, where):
                yield store, row

        async with stores_for(self._runtime, where) as stores:
            sources = [rows_in(store) for store in stores if keeps_feedback(store)]
            async for found in newest_first(sources, lambda found: found[1].at):
                yield found


def keeps_feedback(store: SessionStore) -> bool:
    """Whether a store has the methods for feedback. An agent's own need not."""
    return type(store).find_feedback is not SessionStore.find_feedback


def feedback_of(row: FeedbackRow) -> Feedback:
    assert row.rating
    by = Caller(row.user, row.tenant or None)
    return Feedback(row.key.thread, row.key.agent, row.message, row.run, by, row.rating, row.comment, moment(row.at))


def write_feedback(row: FeedbackRow) -> Json:
    return {"messageId": row.message, "rating": row.rating, "comment": row.comment, "givenAt": write_time(row.at)}


async def ratings_in(shelf: Shelf, user: str | None = None) -> list[FeedbackRow]:
    """One thread's ratings, last given first."""
    if not keeps_feedback(shelf.store):
        return []
    isolation, agent, thread = shelf.key
    where = Filter(isolation=isolation, agent=agent, thread=thread, user=user)
    return [row async for row in paged(shelf.store.find_feedback, where)]


async def rate(access: Access, thread: str, message_id: str, rating: Rating | None, comment: str) -> None:
    """Keep the caller's verdict on an answer that people may be shown, on any branch."""
    if rating not in (*get_args(Rating), None):
        raise invalid(f'rating is "up" or "down", or none to take one back, not {rating!r}.')
    if not isinstance(comment, str) or len(comment) > _LONGEST_COMMENT:
        raise invalid(f"comment is text of {_LONGEST_COMMENT:,} characters at most.")
    shelf = await access.shelf(thread)
    saved = await read_thread(shelf)
    if saved is None:
        raise thread_not_found()
    history = saved.session.history
    if message_id not in history.positions():
        await saved.session.load()
    position = _answer_at(history, message_id)
    if position is None:
        raise RequestError(404, "message_not_found", "The thread has no answer with this id.")
    entry = history.entry_of(position)
    text = comment.replace("\0", " ").encode(errors="replace").decode().strip() if rating else ""
    if text:
        text = await access.redacted(thread, text)
    run_id = history.entry(entry).run
    row = FeedbackRow(shelf.key, message_id, entry, run_id, *names_of(access.caller), rating, text, time.time())
    if not await shelf.store.put_feedback(row):
        raise thread_not_found()


def _answer_at(history: History, message_id: str) -> int | None:
    position = history.positions().get(message_id)
    if position is None or history.at(position).role != "assistant":
        return None
    return position if history.visible([history.at(position)]) else None


async def case_of(store: SessionStore, row: FeedbackRow) -> Json | None:
    """The rated turn, after the text of the latest turns that led up to it."""
    first_entry = max(row.entry + 1 - _ENTRIES_IN_CASE, 0)
    history = await Shelf(store, row.key).history(range(first_entry, row.entry + _ENTRIES_IN_CASE))
    position = _answer_at(history, row.message)
    if position is None:
        return None
    if history.at(position).tool_calls:  # some clients show a whole reply under the id of its first step
        position = history.end_of_turn(position)
    messages = history.visible(map(history.at, history.path_to(position)))
    asked = [index for index, message in enumerate(messages) if message.role == "user"]
    if not asked or not messages[asked[-1]].text:
        return None
    turn = messages[asked[-1] + 1 :]
    answer = Response(turn).text
    case: dict[str, Any] = {
        "id": f"{row.key.thread}/{row.message}/{row.user}",
        "input": _as_input(messages[asked[0] : asked[-1] + 1]),
    }
    if row.rating == "up":
        case["expected"] = answer
        case["tools"] = [call.name for message in turn for call in message.tool_calls]
    else:
        complaint = json.encode({"answer": answer, "comment": row.comment}).decode()
        case["rubric"] = f"It does better than this answer, which a user rated as bad: {complaint}"
    about = {"agent": row.key.agent, "tenant": row.tenant or None, "thread": row.key.thread, "run": row.run}
    case["metadata"] = about | {"rating": row.rating, "comment": row.comment}
    return case


def _as_input(messages: Sequence[Message]) -> str | list[Json]:
    said = [{"role": each.role, "content": each.text} for each in messages if each.role in ("user", "assistant")]
    said = [each for each in said if each["content"]]
    return said[0]["content"] if len(said) == 1 else said
