"""A run's trace, as its thread keeps it.

The spans are in the run's record. A prompt names stretches of the thread's messages. All else in it is a text, which
the thread keeps once, under its digest, in a row of values that no run reads.
"""

from typing import Literal, TypeAlias

from msgspec import Raw, Struct

from roundel.content.usage import Usage
from roundel.sessions.rows import Row
from roundel.sessions.values import Lasts

TEXTS = -10
"""The number of the rows that hold texts."""

SpanStatus: TypeAlias = Literal["finished", "failed", "cancelled", "paused"]
Piece: TypeAlias = tuple[int, int] | str | None
"""A slice of the messages that the thread has for a model, the name of a text that is a message or a list of pieces,
or a message that was withheld."""


class StoredPrompt(Struct, omit_defaults=True, gc=False):
    """Its messages are the branch's `leading` ones, or its `pieces`. `settings` and `tools` name texts."""

    pieces: list[Piece]
    settings: str | None
    tools: str | None = None
    leading: int = 0
    is_exact: bool = True


class StoredSpan(Struct, omit_defaults=True, gc=False):
    """Times are Unix time. `output` has the ids of a model's messages."""

    kind: str
    name: str
    started: float
    ended: float
    status: SpanStatus = "finished"
    error: str | None = None
    call_id: str | None = None
    usage: Usage | None = None
    prompt: StoredPrompt | None = None
    output: list[str] = []
    children: list["StoredSpan"] = []


class StoredAttempt(Struct, omit_defaults=True, gc=False):
    """What one attempt at a run did. Its slices are of the branch that ends at `head`, within these entries.

    A thread's first run keeps short `texts` to itself: rows would cost it a statement, and many threads have no second.
    """

    first_entry: int
    next_entry: int
    head: int
    spans: list[StoredSpan]
    texts: dict[str, Raw] = {}


def text_row(name: str, text: bytes, entry: int) -> Row:
    """`entry` is the first of the run that writes it, so that the text is erased with that run's messages."""
    return Row("values", row_name(name), TEXTS, text, Lasts.THREAD.value, entry)


def row_name(name: str) -> str:
    return f"trace/{name}"
