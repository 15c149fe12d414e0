"""Other people's threads: finding, reading, taking over, exporting and deleting them."""

from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Annotated, Any
from urllib.parse import quote

from msgspec import Meta, Raw, convert
from starlette.responses import Response

from roundel.content.approvals import ApprovalKind
from roundel.content.caller import READ_THREADS, WRITE_THREADS
from roundel.hosting.endpoints.admin.operations import Body, Operations, Shape
from roundel.hosting.endpoints.admin.paging import one_page
from roundel.hosting.endpoints.admin.shapes import Key, Limit, Listing, Messages, Next, Person
from roundel.hosting.endpoints.admin.staff import Address, FoundThread, Name, Staff
from roundel.hosting.endpoints.agui.stream import EventStream
from roundel.hosting.endpoints.branches import branches_of
from roundel.hosting.endpoints.files import file_response
from roundel.hosting.endpoints.outcomes import last_run
from roundel.hosting.endpoints.threads import earlier_page
from roundel.hosting.references import Reference, References
from roundel.protocols.agui.messages import write_interrupt, write_messages
from roundel.runtime.access import Access
from roundel.runtime.export import export_thread
from roundel.runtime.follow import watch
from roundel.runtime.listings import moment
from roundel.runtime.saved import SavedThread, thread_not_found
from roundel.runtime.take_over import TAKEN_OVER
from roundel.sessions.pages import Page, last_page
from roundel.sessions.rows import Filter, RunStatus, SessionKey, SessionSummary

operations = Operations()

Words = Annotated[str, Meta(pattern=r"\S")]
Earlier = Annotated[str | None, Meta(description="The `before` of the page before this one, if there is one.")]


class ThreadQuery(Listing, kw_only=True):
    thread: Name | None = None
    search: Annotated[Name, Meta(description="Words that are all in its title or its messages.")] = ""


class ThreadSummary(Shape):
    key: Key
    id: str
    agent: str
    owner: Person
    title: str
    updated_at: datetime


class ThreadPage(Shape):
    items: list[ThreadSummary]
    next: Next


class LastPageQuery(Shape):
    limit: Limit = 50


class EarlierPageQuery(Shape):
    before: str
    limit: Limit = 50


class Waiting(Shape):
    """What the thread waits for from somebody other than its owner."""

    kind: ApprovalKind
    tool_call_id: str | None


class TakenOver(Shape):
    by: Person
    name: str


class LastRun(Shape):
    """The run that left the thread as it is. If it failed, `code` and `message` are what its client was told."""

    id: str
    status: RunStatus
    code: str | None
    message: str | None


class Thread(Shape):
    """`interrupts` are AG-UI's, and only the owner can answer them."""

    key: Key
    id: str
    agent: str
    owner: Person
    title: str
    active_run_id: str | None
    last_run: LastRun | None
    taken_over: TakenOver | None
    waiting: list[Waiting]
    interrupts: list[dict[str, Any]]
    state: Any
    messages: Messages
    earlier: Earlier


class MessagePage(Shape):
    messages: Messages
    earlier: Earlier


class Branch(Shape):
    """`forksAfter` is the last message that it shares with the current branch, and `preview` what it has next."""

    id: str
    current: bool
    forks_after: str | None
    first_message_id: str | None
    preview: str | None


class Branches(Shape):
    items: list[Branch]


class TakeOver(Body):
    """The user and the model are told `name`, or else the caller's user id."""

    name: Annotated[str, Meta(pattern=r"\S", max_length=200)] | None = None


class Say(Body):
    """With the same `runId` again it is said once, so a request whose answer was lost can be repeated."""

    text: Words
    run_id: str | None = None


class HandBack(Body):
    """An empty object."""


@operations.add("GET", "/threads", READ_THREADS)
async def list_threads(staff: Staff, query: ThreadQuery) -> ThreadPage:
    """List or search threads, the one with the latest turn first."""
    search = query.search.strip() or None
    tenant = staff.tenants(query.tenant)
    where = Filter(tenant=tenant, user=query.user, agent=query.agent, thread=query.thread, search=search)
    async with staff.stores(where) as stores:
        sources = [partial(store.find_sessions, where) for store in stores]
        rows, rest = await one_page(sources, query, lambda row: row.updated_at)
    return ThreadPage([_summary(row) for row in rows if row.user is not None and await staff.may_use(row.agent)], rest)


@operations.add("GET", "/threads/{key}", READ_THREADS)
async def read_thread(staff: Staff, key: str, query: LastPageQuery) -> Thread:
    """Read a thread, with the turns that hold its last `limit` messages."""
    found = await staff.find_thread(key)
    async with staff.reading(found, "read") as access:
        saved = await _saved(access, found)
        shelf = await access.shelf(found.thread.id)
        page = await last_page(saved.session.history, shelf, query.limit)
        last = await last_run(saved, shelf)
    session = saved.session
    taken = session.read(TAKEN_OVER)
    shown = _shown(page, references_for(staff, key, found))
    return Thread(
        key=str(found.address),
        id=found.address.thread,
        agent=found.address.agent,
        owner=Person.of(found.thread.owner),
        title=saved.title,
        active_run_id=saved.active.run_id if saved.active else None,
        last_run=LastRun(**last) if last else None,
        taken_over=TakenOver(Person(taken.tenant or None, taken.user), taken.name) if taken else None,
        waiting=[Waiting(each.kind, each.call.id if each.call else None) for each in session.waiting],
        interrupts=[write_interrupt(approval) for approval in session.approvals],
        state=Raw(session.state_json),
        messages=shown.messages,
        earlier=shown.earlier,
    )


@operations.add("GET", "/threads/{key}/messages", READ_THREADS)
async def read_earlier_messages(staff: Staff, key: str, query: EarlierPageQuery) -> MessagePage:
    """Read the page before another."""
    found = await staff.find_thread(key)
    async with staff.reading(found, "read") as access:
        page = await earlier_page(access, found.thread.id, query.before, query.limit)
    return _shown(page, references_for(staff, key, found))


@operations.add("GET", "/threads/{key}/branches", READ_THREADS)
async def list_branches(staff: Staff, key: str) -> Branches:
    """List a thread's branches, oldest first. Its export has their messages."""
    found = await staff.find_thread(key)
    async with staff.reading(found, "read") as access:
        session = (await _saved(access, found)).session
        await session.load()
    return Branches(convert(branches_of(session.history), list[Branch]))


@operations.add("GET", "/threads/{key}/events", READ_THREADS, media_type="text/event-stream")
async def watch_thread(staff: Staff, key: str) -> None:
    """Stream the AG-UI events of the run that has the thread, and of each later one."""
    found = await staff.find_thread(key)
    encode = EventStream(found.thread.id, watching=True).encode
    async with staff.reading(found, "watch") as access:
        saved = await _saved(access, found)
        shelf = await access.shelf(found.thread.id)
        with (
            replace(access, caller=staff.caller).reserved_place(),  # or staff could use up the owner's places
            staff.visit.streaming(encode, references=references_for(staff, key, found)) as feed,
        ):
            await watch(staff.runtime, shelf, feed, saved)


@operations.add("GET", "/threads/{key}/files/rf_{file}", READ_THREADS, media_type="*/*")
async def read_file(staff: Staff, key: str, file: str) -> Response:
    """Download an attachment, or all of a shortened result. Messages have these URLs."""
    found = await staff.find_thread(key)
    reference = Reference.parse(file)
    if reference and reference.thread != found.thread.id:  # under a shared isolation key, it may be anybody's
        reference = None
    async with staff.reading(found, "read") as access:
        return await file_response(access, reference)


@operations.add("GET", "/threads/{key}/export", READ_THREADS)
async def export(staff: Staff, key: str) -> dict[str, Any]:
    """Export a thread, with its attachments, other branches, runs and feedback."""
    found = await staff.find_thread(key)
    await staff.audit("export", found)
    async with staff.access(found) as access:
        exported = await export_thread(await access.shelf(found.thread.id))
    if exported is None:
        raise thread_not_found()
    return exported


@operations.add("POST", "/threads/{key}/take-over", WRITE_THREADS)
async def take_over(staff: Staff, key: str, body: TakeOver) -> None:
    """Answer in the agent's place, once the live run has ended."""
    found = await staff.find_thread(key)
    await found.thread.take_over(by=staff.caller, name=body.name)


@operations.add("POST", "/threads/{key}/say", WRITE_THREADS)
async def say(staff: Staff, key: str, body: Say) -> None:
    """Write to the user. It gets 409 unless the caller has taken the thread over."""
    found = await staff.find_thread(key)
    if body.run_id is not None:
        staff.visit.limits.check_id("runId", body.run_id)
    await found.thread.say(body.text, by=staff.caller, run_id=body.run_id)


@operations.add("POST", "/threads/{key}/hand-back", WRITE_THREADS)
async def hand_back(staff: Staff, key: str, body: HandBack) -> None:
    """Let the agent answer again."""
    found = await staff.find_thread(key)
    await found.thread.hand_back(by=staff.caller)


@operations.add("DELETE", "/threads/{key}", WRITE_THREADS)
async def delete_thread(staff: Staff, key: str) -> None:
    """Delete a thread for good, and stop its run."""
    found = await staff.find_thread(key)
    await staff.audit("delete", found)
    await found.thread.delete()


def references_for(staff: Staff, key: str, found: FoundThread) -> References:
    """The API's own path is taken from the request, since it may have parameters or lie under a prefix."""
    thread_path = f"/threads/{key}"
    path: str = staff.visit.request.scope["path"].partition(thread_path)[0]
    return References(staff.visit.limits.result_length, quote(path + thread_path), found.thread.id)


async def _saved(access: Access, found: FoundThread) -> SavedThread:
    saved = await access.read(found.thread.id)
    if saved is None:
        raise thread_not_found()
    return saved


def _summary(row: SessionSummary) -> ThreadSummary:
    assert row.user is not None
    address = Address.of(SessionKey(row.isolation, row.agent, row.thread), row.tenant, row.user)
    owner = Person(row.tenant, row.user)
    return ThreadSummary(str(address), row.thread, row.agent, owner, row.title, moment(row.updated_at))


def _shown(page: Page, references: References) -> MessagePage:
    messages = write_messages(references.in_stored(page.messages))
    return MessagePage(messages, str(page.earlier) if page.earlier else None)
