"""The shared state as JSON. A large one is passed along as bytes, and is parsed only if somebody reads it."""

from msgspec import json

EMPTY = b"{}"
_SMALL = 64 << 10


def from_client(data: bytes) -> bytes | None:
    """A client's state on one line, or None if it has none. Raises `ValueError` if it could not be read later."""
    if len(data) <= _SMALL:
        data = json.encode(json.decode(data))
    else:
        data = json.format(data, indent=-1)
        data.decode()
    return None if data in (b"null", EMPTY) else data


def is_same(one: bytes, other: bytes) -> bool:
    """Whether they are the same state. Large ones count as that only if their keys are in the same order."""
    if one == other:
        return True
    if max(len(one), len(other)) > _SMALL:
        return False
    return json.encode(json.decode(one), order="sorted") == json.encode(json.decode(other), order="sorted")
