"""A whole session as JSON."""

from msgspec import DecodeError, Raw, Struct, json

from roundel.errors import UsageError
from roundel.sessions.approvals import ApprovalRecords
from roundel.sessions.contents import Contents, by_table
from roundel.sessions.entries import FORMAT, encode_entry
from roundel.sessions.format1 import rows_without_blobs
from roundel.sessions.history import History
from roundel.sessions.rows import ALWAYS, Row
from roundel.sessions.shelf import bodies_in_order
from roundel.sessions.values import Lasts, Values


class _Format(Struct):
    format: int


class _Format1(Struct):
    records: dict[str, Raw]


class _Document(Struct):
    format: int
    entries: list[Raw]
    values: dict[Lasts, dict[str, Raw]]
    approvals: dict[str, Raw]


def write_document(contents: Contents) -> str:
    contents.changed_state()
    contents.seal_children()
    history = contents.history
    entries = [history.richer.get(number) or encode_entry(entry) for number, entry in enumerate(history.entries)]
    values: dict[Lasts, dict[str, Raw]] = {}
    for name, value in contents.values.current.items():
        values.setdefault(value.lasts, {})[name] = Raw(value.data)
    approvals = {id: Raw(json.encode(record)) for id, record in contents.approvals.records.items()}
    return json.encode(_Document(FORMAT, list(map(Raw, entries)), values, approvals)).decode()


def read_document(text: str | bytes) -> Contents:
    try:
        tables = by_table(_rows(text))
        history = History.decode(bodies_in_order(tables["messages"]))
        return Contents(history, Values(tables["values"]), ApprovalRecords(tables["approvals"]))
    except DecodeError as error:
        raise UsageError(f"This is not a saved session: {error}") from error


def _rows(text: str | bytes) -> list[Row]:
    version = json.decode(text, type=_Format).format
    if version > FORMAT:
        raise UsageError("This session was saved by a newer Roundel. Upgrade to open it.")
    if version == 1:
        records = json.decode(text, type=_Format1).records
        return rows_without_blobs({name: bytes(data) for name, data in records.items()})
    document = json.decode(text, type=_Document)
    rows = [Row("messages", str(number), number, bytes(body)) for number, body in enumerate(document.entries)]
    for lasts, values in document.values.items():
        rows += [Row("values", name, ALWAYS, bytes(data), lasts.value) for name, data in values.items()]
    rows += [Row("approvals", id, ALWAYS, bytes(body)) for id, body in document.approvals.items()]
    return rows
