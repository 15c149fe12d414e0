"""Bounds a JSON document's depth and size before it is parsed, at the speed of a few passes over its bytes."""

from itertools import accumulate

from roundel.errors import RequestError

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
# Read as signed bytes, these are the steps in depth: +1 and -1.
_OPEN = b"\x01"
_CLOSE = b"\xff"
_STEPS = bytes.maketrans(b"[{]}", _OPEN * 2 + _CLOSE * 2)
_CHUNK = 1 << 16
_SMALL = 1 << 12


def check_shape(body: bytes, *, nesting: int, values: int) -> int:
    """Refuse a body that nests too deeply, or has so many values that its objects would dwarf its text.

    Returns about how many values it has, or 0 for a small body.
    """
    if len(body) <= min(values, _SMALL) and body.count(b"[") + body.count(b"{") <= nesting:
        return 0
    depth = count = 0
    in_string = escaped = False
    for start in range(0, len(body), _CHUNK):
        chunk = body[start : start + _CHUNK]
        if escaped:  # the last chunk ended in a backslash
            chunk = chunk[1:]
        escaped = False
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"")
            escaped = chunk.endswith(b"\\")
            chunk = chunk.replace(b'\\"', b"")
        if in_string and b'"' not in chunk:
            continue
        # Dropping adjacent quotes leaves every other byte on the same side of a string, and far fewer pieces.
        pieces = chunk.translate(None, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        outside_strings = pieces[1::2] if in_string else pieces[::2]
        quotes = len(pieces) - 1
        if quotes % 2:
            in_string = not in_string
        structure = b"".join(outside_strings)
        steps = structure.translate(_STEPS, b",")
        commas = len(structure) - len(steps)
        opened = steps.count(_OPEN)
        closed = len(steps) - opened
        count += commas + opened
        if count > values:
            raise RequestError(400, "invalid_request", f"The body has more than {values:,} JSON values (json_values).")
        # Most of a document is leaves, which add one level each and need not be walked.
        inner = steps.replace(_OPEN + _CLOSE, b"")
        if _deepest(inner, depth) + 1 > nesting and _deepest(steps, depth) > nesting:
            raise RequestError(400, "invalid_request", f"The body's nesting is deeper than {nesting} levels.")
        depth += opened - closed
        if depth < 0:
            break  # malformed, which the parser will say as soon as it gets here
    return count


def _deepest(steps: bytes, depth: int) -> int:
    return max(accumulate(memoryview(steps).cast("b"), initial=depth))
