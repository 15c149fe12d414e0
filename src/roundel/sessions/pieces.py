"""Stores a large blob as several rows, so that no one write or read holds up other tenants' for long.

The first piece has the blob's own name, and the last is the one that is not full. Later pieces are written first, so
a blob that can be found is whole.
"""

from collections.abc import Callable, Collection, Sequence

from roundel.sessions.rows import Row, SessionKey
from roundel.sessions.store import SessionStore

PIECE = 512 << 10
_PIECES_IN_A_READ = 8


def in_pieces(name: str, data: bytes) -> dict[str, bytes]:
    """A blob's rows, as bodies by name."""
    starts = range(0, len(data) + 1, PIECE)
    return {_piece_name(name, number): data[start : start + PIECE] for number, start in enumerate(starts)}


def is_later_piece(row: Row) -> bool:
    """Whether this row may be written ahead of its save, since nothing leads to it until then."""
    return row.table == "blobs" and row.body is not None and "/" in row.name


async def read_blobs(
    store: SessionStore, key: SessionKey, names: Collection[str], count: Callable[[Sequence[Row]], None]
) -> dict[str, bytes]:
    """Those of the blobs that exist. `count` is given the rows as they are read, and may raise to refuse more."""
    first_pieces = await store.read(key, "blobs", names=list(names))
    count(first_pieces)
    blobs = {}
    for row in first_pieces:
        whole = await _with_later_pieces(store, key, row, count)
        if whole is not None:
            blobs[row.name] = whole
    return blobs


async def _with_later_pieces(
    store: SessionStore, key: SessionKey, first: Row, count: Callable[[Sequence[Row]], None]
) -> bytes | None:
    """None if the blob has been deleted meanwhile."""
    pieces = [first.body or b""]
    while len(pieces[-1]) == PIECE:
        names = [_piece_name(first.name, len(pieces) + offset) for offset in range(_PIECES_IN_A_READ)]
        rows = await store.read(key, "blobs", names=names)
        if not rows:
            return None
        count(rows)
        bodies = {row.name: row.body or b"" for row in rows}
        pieces += [bodies[name] for name in names if name in bodies]
    return b"".join(pieces)


def _piece_name(name: str, number: int) -> str:
    return f"{name}/{number}" if number else name
