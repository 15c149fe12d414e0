"""What one tool call asks of the runtime: a run, or a look at what has happened in its thread."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mcp_types import ElicitResult

from roundel.agents.late_calls import waiting_notice
from roundel.agents.resumes import load_records
from roundel.chat.exchange import Response
from roundel.chat.updates import Notice
from roundel.content.approvals import Answer, Approval
from roundel.content.messages import Media, Message
from roundel.errors import RequestError
from roundel.hosting.endpoints.mcp.questions import read_form
from roundel.runtime.access import Access
from roundel.runtime.failures import failed
from roundel.runtime.feed import Feed
from roundel.runtime.order import Order, Unable
from roundel.runtime.run import Run
from roundel.runtime.take_over import TAKEN_OVER, TAKEN_OVER_NOTICE
from roundel.sessions.runs import Ending
from roundel.sessions.session import Session

VIA = "mcp"
WORKING = Notice("working", "The agent is still working.")

_NO_TOOLS = "which MCP cannot carry. Use AG-UI."
_NO_FORMS = (
    "Answer it in another client, or leave out thread_id to begin anew. Asking here needs a client with elicitation, "
    "and over HTTP also protocol version 2026-07-28."
)
_WITH_FORMS = Unable(run_tools=_NO_TOOLS)
_WITHOUT_FORMS = Unable(
    f"This client cannot ask its user. {_NO_FORMS}", f"which this client cannot. {_NO_FORMS}", _NO_TOOLS
)


@dataclass
class Outcome:
    """How a turn ended. `earlier` is what was said since the caller's last turn, which MCP could not tell them then."""

    ending: Ending
    answer: Sequence[Message] = ()
    approvals: Sequence[Approval] = ()
    notices: Sequence[Notice] = ()
    earlier: Sequence[Message] = ()


@dataclass
class Turn:
    """With `forms`, the call is the repeat of one that asked, whose `message` is stored already."""

    thread_id: str
    message: str | None
    forms: Mapping[str, ElicitResult]
    can_ask: bool
    feed: asyncio.Future[Feed] = field(default_factory=asyncio.Future)
    """Done once there is a run."""
    _run: Run | None = None
    _has_left: bool = False

    def leave(self) -> None:
        """The client has cancelled its call, or has gone."""
        self._has_left = True
        if self._run:
            self._run.reader_left()

    async def take(self, access: Access, run_id: str, *, detach: bool) -> Outcome:
        """A refusal is an outcome too, since it is the calling model that must read it."""
        try:
            access.runtime.limits.check_id("thread_id", self.thread_id)
            if self.message or self.forms:
                return await self._run_agent(access, run_id, detach)
            return await self._look(access)
        except Exception as error:
            return Outcome(failed(error))

    @property
    def _unable(self) -> Unable:
        return _WITH_FORMS if self.can_ask else _WITHOUT_FORMS

    async def _run_agent(self, access: Access, run_id: str, detach: bool) -> Outcome:
        agent = await access.agent()
        async with access.open_run(self.thread_id, run_id) as run:
            run.is_detached = detach
            session = run.session
            said = _said(session)
            order = Order(unable=self._unable, via=VIA)
            if self.forms:
                order.resume = await self._read_answers(session)
                said = said[: _last_words(said)] if self.message else []
            elif self.message:
                order.messages = [Message("user", self.message)]
            earlier = _unprompted(said)
            if not order.messages and not order.resume:
                return Outcome(Ending("finished"), approvals=session.approvals, earlier=earlier)
            await run.accept(agent, order)
            self._run = run
            self.feed.set_result(run.feed)
            if self._has_left:
                run.reader_left()
            ended = await run.finish()
        response = ended.response
        if ended.ending.status != "finished":
            return Outcome(ended.ending, earlier=earlier)
        return Outcome(ended.ending, _answer(response), response.approvals, _notices(run.feed), earlier)

    async def _read_answers(self, session: Session) -> list[Answer]:
        await load_records(session, self.forms)
        answers = []
        for id, filled in self.forms.items():
            record = session.contents.approvals.get(id)
            if record is None or not record.approval.is_for_owner:
                raise RequestError(404, "approval_not_found", "Nothing in this thread waits for that answer.")
            if answer := read_form(record.approval, filled):
                answers.append(answer)
        return answers

    async def _look(self, access: Access) -> Outcome:
        saved = await access.read(self.thread_id)
        if saved is None:
            raise RequestError(404, "thread_not_found", "There is no such thread. Send a message to begin one.")
        session = saved.session
        said = _said(session)
        answer = [each for each in said[_last_words(said) :] if _says_something(each)]
        if saved.active:
            return Outcome(Ending("finished"), answer, notices=[WORKING])
        self._unable.check(Response(approvals=session.approvals))
        awaited = [each for each in session.waiting if each.kind != "person"]
        notices = [waiting_notice(awaited)] if awaited else []
        if session.read(TAKEN_OVER):
            notices.append(TAKEN_OVER_NOTICE)
        return Outcome(Ending("finished"), answer, session.approvals, notices)


def _said(session: Session) -> list[Message]:
    """The thread from the user's last message but one, as people see it."""
    history = session.history
    said = []
    turns = 0
    for message in reversed(history.branch):
        said.append(message)
        turns += _is_users(message)
        if turns == 2:
            break
    return history.visible(said[::-1])


def _is_users(message: Message) -> bool:
    return message.role == "user" and not message.event


def _last_words(said: Sequence[Message]) -> int:
    """Where the user last spoke."""
    return max((index for index, message in enumerate(said) if _is_users(message)), default=0)


def _unprompted(said: Sequence[Message]) -> list[Message]:
    """What staff have said since the user last spoke, and what the agent has said to events."""
    found = []
    follows_event = False
    for message in said[_last_words(said) :]:
        follows_event = follows_event or bool(message.event)
        if _says_something(message) and (follows_event or is_by_staff(message)):
            found.append(message)
    return found


def is_by_staff(message: Message) -> bool:
    return bool(message.metadata and message.metadata.get("byStaff"))


def _answer(response: Response[object]) -> list[Message]:
    """The message that has the response's text, and those that have files."""
    said = [each for each in response.messages if _says_something(each)]
    last_text = next((each for each in reversed(said) if each.text), None) if response.text else None
    return [each for each in said if each is last_text or files_of(each)]


def _says_something(message: Message) -> bool:
    return message.role == "assistant" and bool(message.text or files_of(message))


def files_of(message: Message) -> list[Media]:
    return [part for part in message.parts if type(part) is Media]


def _notices(feed: Feed) -> list[Notice]:
    return [update for update in feed.read_latest(0) if type(update) is Notice]
