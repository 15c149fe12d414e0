"""What people said of a conversation's answers, as a store keeps it."""

from typing import Literal, NamedTuple, TypeAlias

from roundel.sessions.rows import SessionKey

Rating: TypeAlias = Literal["up", "down"]


class FeedbackRow(NamedTuple):
    """One person's verdict on one message, which is in the row of messages with the number `entry`.

    `tenant` and `user` are that person's, with "" for no tenant. No `rating` takes back an earlier one.
    `at` is Unix time.
    """

    key: SessionKey
    message: str
    entry: int
    run: str | None
    tenant: str
    user: str
    rating: Rating | None
    comment: str
    at: float


class FeedbackPage(NamedTuple):
    """Part of a listing of feedback. `next` is the cursor of the rest, if there is more."""

    rows: list[FeedbackRow]
    next: str | None = None
