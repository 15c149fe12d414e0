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
from roundel.content.messages import Message
from roundel.errors import RequestError
from roundel.hosting.endpoints.mcp import transcript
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
    """One call of an agent's tool.

    A client sends filled `forms` by repeating the call that asked for them, so its `message` is then stored already.
    """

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
        """Run the agent, or with nothing to say read the thread. An error is an outcome too, for the calling model."""
        try:
            access.runtime.limits.check_id("thread_id", self.thread_id)
            if self.message or self.forms:
                return await self._run_agent(access, run_id, detach)
            return await self._read_news(access)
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
            order = Order(unable=self._unable, via=VIA)
            earlier = self._earlier(session)
            if self.forms:
                order.resume = await self._read_answers(session)
            elif self.message:
                order.messages = [Message("user", self.message)]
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
        notices = [update for update in run.feed.read_latest(0) if type(update) is Notice]
        return Outcome(ended.ending, transcript.answer_in(response), response.approvals, notices, earlier)

    def _earlier(self, session: Session) -> list[Message]:
        """What was said between the caller's previous message and this one."""
        if not self.message:
            return []
        messages = transcript.last_two_turns(session)
        if self.forms:  # this message is in the thread already
            messages = messages[: transcript.start_of_last_turn(messages)]
        return transcript.unprompted(messages)

    async def _read_answers(self, session: Session) -> list[Answer]:
        await load_records(session, self.forms)
        answers = []
        for id, filled in self.forms.items():
            record = session.contents.approvals.get(id)
            if record is None or not record.approval.is_for_owner:
                raise RequestError(404, "approval_not_found", "Nothing in this thread waits for that answer.")
            answer = read_form(record.approval, filled)
            if answer:
                answers.append(answer)
        return answers

    async def _read_news(self, access: Access) -> Outcome:
        saved = await access.read(self.thread_id)
        if saved is None:
            raise RequestError(404, "thread_not_found", "There is no such thread. Send a message to begin one.")
        session = saved.session
        answer = transcript.last_answer(session)
        if saved.active:
            return Outcome(Ending("finished"), answer, notices=[WORKING])
        self._unable.check(Response(approvals=session.approvals))
        awaited = [each for each in session.waiting if each.kind != "person"]
        notices = []
        if awaited:
            notices.append(waiting_notice(awaited))
        if session.read(TAKEN_OVER):
            notices.append(TAKEN_OVER_NOTICE)
        return Outcome(Ending("finished"), answer, session.approvals, notices)
