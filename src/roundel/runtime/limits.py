"""What a host refuses, so that one caller cannot exhaust it."""

import re
from dataclasses import dataclass

from roundel.chat.shares import QUEUE_SECONDS, SANDBOXES, SYNC_CALLS
from roundel.errors import RequestError, UsageError

_CONTROL = re.compile(r"[\x00-\x1f\ud800-\udfff]")


@dataclass(frozen=True, kw_only=True)
class Limits:
    """A body over `body_bytes` gets 413, too many open runs get 429, and other oversized input gets 400.

    `bytes_per_caller`, `bytes_per_tenant` (429) and `bytes_per_process` (503) bound the bodies, stored threads and
    answers that requests hold at one time, and `bytes_per_request` (413) one body with what it reads of its thread.
    A body has `upload_seconds` to arrive (408). An uploaded file waits `unused_upload_seconds` for a message, and an
    owner's waiting files may have `unused_upload_bytes`. A client gets only the start of a tool's result that has over
    `result_length` characters.

    A run fails once it passes `model_calls` or `run_seconds`. It keeps its last `stream_bytes` of events for readers:
    one that falls further behind, or takes nothing for `stall_seconds`, is dropped.
    """

    body_bytes: int = 32 << 20
    bytes_per_request: int = 256 << 20
    bytes_per_caller: int = 96 << 20
    bytes_per_tenant: int = 160 << 20
    bytes_per_process: int = 256 << 20
    upload_seconds: float = 10 * 60
    unused_upload_bytes: int = 1 << 30
    unused_upload_seconds: float = 24 * 3600
    result_length: int = 1 << 20
    nesting: int = 128
    json_values: int = 1_000_000
    messages: int = 20_000
    tools: int = 512
    id_length: int = 256
    runs_per_caller: int = 1_000
    runs_per_process: int = 10_000
    model_calls: int = 40
    run_seconds: float = 15 * 60
    stream_bytes: int = 8 << 20
    stall_seconds: float = 60
    sync_calls: int = SYNC_CALLS
    sandboxes: int = SANDBOXES
    queue_seconds: float = QUEUE_SECONDS

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, int | float) or not value >= 0:
                raise UsageError(f"Limits.{name} must be a number, 0 or more, not {value!r}.")

    @property
    def runs_of_one_tenant(self) -> int:
        """How many of `runs_per_process` one tenant may have. A tenth is kept for the others."""
        return self.runs_per_process - self.runs_per_process // 10

    def check_id(self, field: str, value: str) -> None:
        """Refuse an id that is empty, too long, or unfit for a log or a database."""
        if not 0 < len(value) <= self.id_length or _CONTROL.search(value):
            raise invalid(f"{field} must have 1 to {self.id_length} characters (id_length), and no control characters.")

    def allows_ids(self, ids: list[str]) -> bool:
        """Whether `check_id` would pass them all."""
        return all(ids) and max(map(len, ids), default=0) <= self.id_length and not _CONTROL.search("".join(ids))

    def check_counts(self, *, messages: int = 0, tools: int = 0) -> None:
        """Refuse a request with too many messages or tools."""
        for field, count, limit in (("messages", messages, self.messages), ("tools", tools, self.tools)):
            if count > limit:
                raise invalid(f"{field} has {count:,} items, and the limit is {limit:,}.")


def invalid(message: str) -> RequestError:
    """The 400 for bad input. The message names the field."""
    return RequestError(400, "invalid_request", message)
