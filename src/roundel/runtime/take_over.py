"""A person in the agent's place. What they do is a run like any other, so it is stored, ordered and watched."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from roundel.agents.agent import Agent
from roundel.chat.exchange import Request, Response
from roundel.chat.updates import Emit, Notice
from roundel.content.caller import Caller, names_of
from roundel.content.messages import Message
from roundel.errors import RequestError
from roundel.sessions.approvals import Status
from roundel.sessions.session import Session
from roundel.sessions.values import Lasts, Slot

Action: TypeAlias = Literal["take_over", "say", "hand_back"]


class TakeOver(Struct, frozen=True):
    """Who has a thread. `name` is what its user and its model are told."""

    tenant: str
    user: str
    name: str


TAKEN_OVER = Slot("taken-over", TakeOver, Lasts.THREAD)
TAKEN_OVER_NOTICE = Notice("taken_over", "A member of staff has this conversation, and will answer.")


def check_action(action: Action, taken: TakeOver | None, by: Caller) -> None:
    """Raise unless `by` may do this. Anybody may take a thread or hand it back, but only whoever has it speaks."""
    if action != "take_over" and taken is None:
        raise RequestError(409, "not_taken_over", "Nobody has taken this thread over.")
    if action == "say" and taken and (taken.tenant, taken.user) != names_of(by):
        raise RequestError(409, "taken_by_another", f"{taken.name} has this thread. Take it over first.")


class Person(Agent):
    """A member of staff, for one turn. `words` is their name when they take over, and their text when they say it."""

    def __init__(self, action: Action, by: Caller, words: str) -> None:
        super().__init__()
        self._action = action
        self._by = by
        self._words = words

    @property
    def reads_all_history(self) -> bool:
        return False

    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        session = request.session
        assert session
        taken = session.read(TAKEN_OVER)
        said = []
        if self._action == "take_over":
            session.write(TAKEN_OVER, TakeOver(*names_of(self._by), self._words))
            _close_request_for_person(session)
        elif self._action == "hand_back":
            session.write(TAKEN_OVER, None)
        else:
            check_action("say", taken, self._by)  # again, now that this run has the thread
            assert taken
            said.append(Message("assistant", self._words, author=taken.name, metadata={"byStaff": True}))
        return Response(said, approvals=session.open_approvals)


class Listener(Agent):
    """Has the user's messages stored, for the person who has their thread."""

    @property
    def reads_all_history(self) -> bool:
        return False

    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        emit(TAKEN_OVER_NOTICE)
        return Response(approvals=request.session.open_approvals if request.session else ())


def _close_request_for_person(session: Session) -> None:
    approvals = session.contents.approvals
    for request in session.waiting:
        if request.kind == "person":
            approvals.edit(request.id).status = Status.CLOSED
