"""Decides which input a run of a workflow works on: that of its function's unfinished call, or of a new one."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Literal

from msgspec import Struct

from roundel.agents import ledger
from roundel.agents.turn import UNDELIVERED, UNFINISHED, for_model
from roundel.chat.exchange import Request
from roundel.content.messages import Message
from roundel.sessions.session import Session
from roundel.sessions.values import Lasts, Slot
from roundel.workflows.checkpoint import RECORDS
from roundel.workflows.flow import STEPS


class Invocation(Struct, omit_defaults=True):
    """The latest call of the function. It saw the conversation up to the id `last`, and answers the ids `input`.

    A session that is another agent's model stores no messages, so there they are kept here, as `seen`.
    `ran_before` has the approvals whose calls ran in an earlier turn, and that no answer on this branch stands for.
    """

    last: str | None
    input: list[str]
    state: Literal["begun", "failed", "finished"] = "begun"
    waits_for: list[str] = []
    seen: list[Message] | None = None
    ran_before: list[str] = []


INVOCATION = Slot("flow-call", Invocation, Lasts.TURN)


def choose_invocation(session: Session, request: Request) -> Invocation:
    """The call that this run continues or begins. It is a finished one if there is nothing to do.

    A message that comes while a question is open is only kept: "yes please" must not start a second order.
    """
    new = session.add_input(request.messages)
    branch = for_model(session.history.branch)
    invocation = session.read(INVOCATION)
    # A caller that holds the history itself may have moved to another branch of it.
    if invocation and (invocation.last is None or invocation.last in session.history.on_branch):
        later = later_input(session, invocation)
        is_paused = invocation.state == "begun" and bool(session.open_approvals)
        goes_on = invocation.state != "finished" and (is_paused or request.resume or not new)
        if goes_on or not later:
            return invocation
        new = [message for message in new if message in later] or later
    elif branch and branch[-1].role != "user" and not new:
        return Invocation(None, [], "finished")
    asked = list(takewhile(lambda message: message.role == "user", reversed(new or branch)))
    return _begin(session, asked[::-1])


def _begin(session: Session, input: Sequence[Message]) -> Invocation:
    branch = session.history.branch
    _forget_steps(session)
    seen = for_model(branch) if session.is_view else None
    last = branch[-1].id if branch else None
    return Invocation(last, [message.id for message in input], seen=seen, ran_before=ledger.unreported(session))


def finish_invocation(session: Session, answer: list[Message]) -> None:
    last = session.history.branch[-1].id if session.history.branch else None
    _forget_steps(session)
    session.write(UNFINISHED, None)
    session.write(INVOCATION, Invocation(last, [], "finished"))
    if session.is_view:
        session.write(UNDELIVERED, answer)


def _forget_steps(session: Session) -> None:
    session.clear(RECORDS)
    session.clear(STEPS)


def count_seen(session: Session, invocation: Invocation) -> int:
    """How many of the branch's messages the call saw."""
    branch = session.history.branch
    for place in reversed(range(len(branch))):
        if branch[place].id == invocation.last:
            return place + 1
    return 0


def messages_seen(session: Session, invocation: Invocation) -> list[Message]:
    if invocation.seen is not None:
        return invocation.seen
    return for_model(session.history.branch[: count_seen(session, invocation)])


def input_of(session: Session, invocation: Invocation) -> list[Message]:
    ids = set(invocation.input)
    return [message for message in messages_seen(session, invocation) if message.id in ids]


def later_input(session: Session, invocation: Invocation) -> list[Message]:
    """What the user has said since the call began, except its own input again, which is how clients retry."""
    later = [message for message in session.history.branch[count_seen(session, invocation) :] if message.role == "user"]
    later = for_model(later)
    if not later:
        return []
    repeats = [tuple(message.parts) for message in input_of(session, invocation)]
    return [message for message in later if tuple(message.parts) not in repeats]
