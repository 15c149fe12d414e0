"""What comes before and after a turn that a member of staff takes."""

from roundel.agents.agent import Agent
from roundel.content.caller import WRITE_THREADS, Caller, reaches
from roundel.errors import RequestError, UsageError
from roundel.runtime.access import Access
from roundel.runtime.saved import thread_not_found
from roundel.runtime.take_over import TAKEN_OVER, Action, Person, check_action
from roundel.sessions.inbox import InboxFilter


async def check_staff(access: Access, thread: str, action: Action, by: Caller) -> None:
    """Raise unless `by` may do this in the thread as it is now. To the staff of another tenant, there is none."""
    if not isinstance(by, Caller):
        raise UsageError(f"by is a Caller, not {type(by).__name__}.")
    if WRITE_THREADS not in by.scopes:
        raise RequestError(403, "forbidden", f"This needs the scope {WRITE_THREADS}.")
    saved = await access.read(thread) if reaches(by, access.caller.tenant, WRITE_THREADS) else None
    if saved is None:
        raise thread_not_found()
    check_action(action, saved.session.read(TAKEN_OVER), by)


async def as_person(access: Access, action: Action, by: Caller, words: str) -> Agent:
    """The agent for a turn of staff's. Their words are later sent to a model, so the thread's `Redact` applies."""
    person = Person(action, by, words)
    if action != "say":
        return person
    access.scope.check_without_request((Agent, access.choice.identity), "a run from code")
    guards = (await access.agent()).guards
    return person.use(*(guard for guard in guards if guard.acts_first))


async def go_on_with_decisions(access: Access, thread: str) -> None:
    """After a hand-back: start what was decided meanwhile, and needs a model."""
    saved = await access.read(thread)
    inbox = access.runtime.inbox
    pending = saved.session.contents.approvals.with_others() if saved else []
    store = await access.store()
    for record in pending:
        where = InboxFilter(key=access.key(thread), ids=[record.approval.id], state="decided")
        for row in (await store.find_inbox(where)).rows:
            if inbox:
                inbox.carry_out(row)
