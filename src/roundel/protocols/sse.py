"""Server-sent events, by the WHATWG grammar."""

from itertools import repeat

from roundel.errors import ProviderError

MAX_EVENT_BYTES = 32 << 20
HEARTBEAT = b": keep-alive\n\n"
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_NEWLINE = ord("\n")  # bytes are searched faster for a number than for bytes

Event = tuple[bytes, bytes]
"""An event's name (empty if it has none) and its data."""


class EventReader:
    """Splits a byte stream into events, however it was cut into chunks.

    One extension: an `error:` field, which older llama.cpp servers send, gives an event named "error".
    """

    __slots__ = ("_after_cr", "_began", "_rest")

    def __init__(self) -> None:
        self._rest = bytearray()
        self._after_cr = False
        self._began = False

    def feed(self, chunk: bytes) -> list[Event]:
        """The events that this chunk completes."""
        if self._after_cr or b"\r" in chunk:
            chunk = self._with_lf_endings(chunk)
        rest = self._rest
        if rest:
            seam = len(rest) - 1
            rest += chunk
            if rest.find(b"\n\n", seam) < 0:
                self._check_size()
                return []
            chunk = bytes(rest)
            self._rest = bytearray()
        events = _plain_events(chunk)
        if events:
            self._began = True
            return events
        blocks = chunk.split(b"\n\n")
        unfinished = blocks.pop()
        if unfinished:
            self._rest += unfinished
            self._check_size()
        if not self._began and blocks:
            self._began = True
            blocks[0] = blocks[0].removeprefix(_BYTE_ORDER_MARK)
        return list(filter(None, map(_parse, blocks)))

    def _check_size(self) -> None:
        if len(self._rest) > MAX_EVENT_BYTES:
            raise ProviderError(f"The server sent an event of over {MAX_EVENT_BYTES >> 20} MiB.")

    def _with_lf_endings(self, chunk: bytes) -> bytes:
        if not chunk:
            return chunk
        if self._after_cr:  # a CRLF may have been cut in two
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        return chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _plain_events(chunk: bytes) -> list[Event] | None:
    """The events of the usual chunk, in which each is whole and is one line of data. It runs no Python for each."""
    if chunk[:6] != b"data: " or chunk[-2:] != b"\n\n":
        return None
    lines = chunk[6:-2].split(b"\n\ndata: ")
    if b"\n" in b"".join(lines):
        return None
    return list(zip(repeat(b""), lines))


def _parse(block: bytes) -> Event | None:
    # One line of data, with or without a name, needs no loop.
    if block[:6] == b"data: " and _NEWLINE not in block:
        return (b"", block[6:])
    first, found, rest = block.partition(b"\ndata: ")
    if found and first[:7] == b"event: " and _NEWLINE not in first and _NEWLINE not in rest:
        return (first[7:], rest)
    name = b""
    data = []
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
