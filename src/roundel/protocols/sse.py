"""Server-sent events, by the WHATWG grammar."""

from itertools import repeat

from roundel.errors import ProviderError

MAX_EVENT_BYTES = 32 << 20
HEARTBEAT = b": keep-alive\n\n"

Event = tuple[bytes, bytes]
"""An event's name (empty if it has none) and its data."""


class EventReader:
    """Splits a byte stream into events, however it was cut into chunks.

    One extension: an `error:` field, which older llama.cpp servers send, gives an event named "error".
    """

    __slots__ = ("_after_cr", "_began", "_rest")

    def __init__(self) -> None:
        self._rest = bytearray()
        self._after_cr = self._began = False

    def feed(self, chunk: bytes) -> list[Event]:
        """The events that this chunk completes."""
        if self._after_cr or b"\r" in chunk:
            chunk = self._with_lf_endings(chunk)
        if rest := self._rest:
            seam = len(rest) - 1
            rest += chunk
            if rest.find(b"\n\n", seam) < 0:
                return self._hold(b"")
            chunk, self._rest = bytes(rest), bytearray()
        if events := _plain_events(chunk):
            self._began = True
            return events
        blocks = chunk.split(b"\n\n")
        if tail := blocks.pop():
            self._hold(tail)
        if not self._began and blocks:
            self._began = True
            blocks[0] = blocks[0].removeprefix(b"\xef\xbb\xbf")
        return list(filter(None, map(_parse, blocks)))

    def _hold(self, tail: bytes) -> list[Event]:
        self._rest += tail
        if len(self._rest) > MAX_EVENT_BYTES:
            raise ProviderError(f"The server sent an event of over {MAX_EVENT_BYTES >> 20} MiB.")
        return []

    def _with_lf_endings(self, chunk: bytes) -> bytes:
        if not chunk:
            return chunk
        skip, self._after_cr = self._after_cr and chunk.startswith(b"\n"), chunk.endswith(b"\r")
        return chunk[skip:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _plain_events(chunk: bytes) -> list[Event] | None:
    """The events of the usual chunk, in which each is whole and is one line of data. It runs no Python for each."""
    if chunk[:6] != b"data: " or chunk[-2:] != b"\n\n":
        return None
    lines = chunk[6:-2].split(b"\n\ndata: ")
    if b"\n" in b"".join(lines):
        return None
    return list(zip(repeat(b""), lines))


def _parse(block: bytes) -> Event | None:
    if block[:6] == b"data: " and b"\n" not in block:
        return (b"", block[6:])
    first, found, rest = block.partition(b"\ndata: ")
    if found and first[:7] == b"event: " and 10 not in first and 10 not in rest:
        return (first[7:], rest)
    name, data = b"", []
    for line in block.split(b"\n"):
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if field == b"data":
            data.append(value)
        elif field == b"event":
            name = value
        elif field == b"error":
            return (field, value)
    return (name, b"\n".join(data)) if data else None
