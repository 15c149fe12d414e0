"""The one way in which an agent works for another: as its tool, or as a step of its workflow."""

from collections.abc import Sequence
from typing import Any, Literal

from roundel.agents.turn import TurnTaker, take_turn
from roundel.chat.exchange import Request, Response
from roundel.chat.metering import metering
from roundel.chat.spans import traced
from roundel.chat.updates import Emit, SubagentFinished, SubagentStarted, SubagentUpdate
from roundel.content.messages import Message
from roundel.content.usage import Usage
from roundel.tools.context import Paused


async def run_child(
    agent: TurnTaker,
    request: Request,
    emit: Emit,
    usages: list[Usage],
    *,
    id: str,
    call_id: str | None = None,
    later: Sequence[Message] = (),
) -> Response[Any]:
    """Start an agent in the request's session, or take it on from where it stopped. Raises `Paused` while it waits.

    Its updates are marked as those of the subagent `id`. What it uses is added to `usages`, also if it fails.
    An agent that waits has the request's messages already, and is sent only the `later` ones.
    """
    session = request.session
    assert session
    waiting = [record.approval for record in session.contents.approvals.waiting_in(session.path)]
    waiting_ids = {approval.id for approval in waiting}
    answers = [answer for answer in request.resume if answer.id in waiting_ids]
    if waiting and not answers and not any(approval.expired for approval in waiting):
        raise Paused(waiting)
    opening = () if waiting else request.messages
    request = request.replace(messages=[*opening, *later], resume=answers)
    outcome: Literal["success", "suspended", "failed"] = "failed"
    used: list[Usage] = []
    emit(SubagentStarted(id, agent.name or "agent", agent.description, call_id))
    try:
        with metering(used.append), traced("agent", agent.name or "agent"):
            response = await take_turn(agent, request, lambda update: emit(SubagentUpdate(id, update)))
        used = list(response.usages)
        outcome = "suspended" if response.approvals else "success"
    finally:
        usages += used
        emit(SubagentFinished(id, outcome))
    if response.approvals:
        raise Paused(response.approvals)
    if not response.messages and response.finish_reason != "empty":  # after a crash, it may have answered already
        return response.replace(messages=session.history.branch[-1:])
    return response
