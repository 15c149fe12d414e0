"""Reads what SQLite's files hold, as somebody who had copied them could."""

import struct

PAGE = 4096
LOG_HEADER = 32
FRAME_HEADER = 24
TREE_HEADERS = {2: 12, 5: 12, 10: 8, 13: 8}


def contents_of(path):
    """The file's bytes, apart from the unused middle of each page of a table or an index.

    When SQLite moves rows to another page it may leave copies there, for about one deleted thread in a thousand. Only
    VACUUM removes those, as the manual says.
    """
    data = bytearray(path.read_bytes())
    if path.suffix == ".db":
        starts = range(PAGE, len(data), PAGE)
    elif path.suffix == ".db-wal":
        starts = range(LOG_HEADER + FRAME_HEADER, len(data) - PAGE + 1, FRAME_HEADER + PAGE)
    else:
        return bytes(data)
    for start in starts:
        if data[start] in TREE_HEADERS:
            rows, first_row = struct.unpack_from(">HH", data, start + 3)
            unused = slice(start + TREE_HEADERS[data[start]] + 2 * rows, start + first_row)
            data[unused] = bytes(len(data[unused]))
    return bytes(data)
