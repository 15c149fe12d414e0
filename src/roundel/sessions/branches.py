"""Moves a conversation between its branches, copies one, and erases the end of one."""

from collections.abc import Container, Iterable

from msgspec import structs

from roundel.sessions.approvals import PARKED_IDS, Status
from roundel.sessions.contents import Contents
from roundel.sessions.entries import START, Entry, split_blobs
from roundel.sessions.rows import ALWAYS, Row
from roundel.sessions.session import Session
from roundel.sessions.shelf import only
from roundel.sessions.traces import TEXTS
from roundel.sessions.values import PAST, Lasts, Values


async def branch_from(session: Session, position: int) -> None:
    """`Session.branch_from`, after which a hosted conversation's values and state are what they were there."""
    if position != session.history.head and session.root is session:
        if not _is_near(session, position):
            await session.load()
        await _rewind_values(session, position)
    session.branch_from(position)


def _is_near(session: Session, position: int) -> bool:
    """Whether the part of the thread that has been read is all that it takes to go back to this position."""
    path = session.history.path_to(session.history.head)
    return position in path and not session.contents.values.changed_outside(range(START, position + 1))


async def _rewind_values(session: Session, position: int) -> None:
    contents = session.contents
    if not contents.shelf or not contents.history.is_whole:
        return
    contents.changed_state()
    contents.seal_children()
    past = await contents.past_values()
    contents.values.rewind(past, {START, *session.history.path_to(position)})
    contents.forget_state()
    for path, (_, lasts) in list(contents.children.items()):
        if lasts is not Lasts.TURN:  # it is read again from the values
            del contents.children[path]


async def copy_branch(source: Session, position: int, target: Session, tells_of: Container[str | None]) -> None:
    """Begin `target` as `source` was at `position`: its messages, state and values, but no open work.

    Its model and its approvers are told of the calls that were approved later, in the runs with the ids `tells_of`.
    """
    await source.load()
    path = source.history.path_to(position)
    values = Values(source.contents.values.rows())
    values.rewind(await source.contents.past_values(), {START, *path})
    for name, value in values.current.items():
        if value.lasts is Lasts.BRANCH:
            target.contents.values.put(name, value.data, value.lasts)
    for row in target.contents.values.seal(START, START):
        target.contents.write(row)
    for record in source.contents.approvals.records.values():
        if record.result is not None and record.asked_at not in path and record.answered_in in tells_of:
            target.contents.approvals.add(
                structs.replace(record, status=Status.CLOSED, asked_at=ALWAYS, resumed_in={}, asker=None, decision=None)
            )
    messages = map(source.history.at, path)
    target.add(message for message in messages if message.audience != "nobody")


async def erase_from(session: Session, first_entry: int) -> None:
    """Erase for good the entries from this number on, and all that was remembered or approved during them.

    A call that was parked before them goes on waiting.
    """
    await session.load()
    history = session.history
    contents = session.contents
    first = history.entry(first_entry).first
    last_kept = history.entry(first_entry - 1).last if first_entry else START
    await _rewind_values(session, last_kept)
    for row in contents.values.seal(history.head, history.size):
        contents.write(row)
    for row in await contents.past_values():
        if row.after >= first:
            contents.write(Row("values", row.name, PAST, None))
    shelf = contents.shelf
    if shelf:
        for row in await shelf.store.read(shelf.key, "values", numbers=only(TEXTS)):
            if row.after >= first_entry:
                contents.write(Row("values", row.name, TEXTS, None))
    _erase_work(contents, first)
    for name in _blobs_in(history.entries[first_entry:]) - _blobs_in(history.entries[:first_entry]):
        contents.write(Row("blobs", name, 0, None))
    for number in range(first_entry, history.next_entry):
        contents.write(Row("messages", str(number), number, None))
    history.truncate(first_entry)
    contents.horizon = 0
    contents.erases = True


def _blobs_in(entries: Iterable[Entry]) -> set[str]:
    """The names of the rows that hold these entries' blobs."""
    names: set[str] = set()
    for entry in entries:
        _, blobs = split_blobs(entry)
        names.update(blobs)
    return names


def _erase_work(contents: Contents, first: int) -> None:
    """Erase the open work and the approvals that go with the messages from the position `first` on."""
    approvals = contents.approvals
    earlier = [record for record in approvals.with_others() if record.is_waiting and record.asked_at < first]
    going_on = {record.approval.id for record in earlier if record.parked_in or record.approval.kind == "person"}
    workspaces = tuple(record.parked_in for record in earlier if record.parked_in)

    def is_parked(name: str) -> bool:
        return bool(workspaces) and (name.startswith(workspaces) or name.endswith(PARKED_IDS.name))

    contents.values.drop(lambda name, value: value.lasts is not Lasts.BRANCH and not is_parked(name))
    for id, record in list(approvals.records.items()):
        stretch = record.resumed_in.get("")
        is_erased = record.asked_at >= first or (stretch and stretch.since >= first)
        if is_erased or (record.is_waiting and id not in going_on):
            approvals.remove(id)
