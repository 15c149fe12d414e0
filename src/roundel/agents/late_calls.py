"""What a model and its user are told of a call that waits for somebody else, and then of its outcome."""

from collections.abc import Sequence
from typing import Any

from msgspec import structs

from roundel.chat.options import ToolSpec
from roundel.chat.updates import Notice
from roundel.content.approvals import Answer, Approval
from roundel.content.messages import Event, Message, Text, ToolCall, ToolResult
from roundel.errors import ToolError
from roundel.sessions.session import Session
from roundel.tools.context import ToolContext
from roundel.tools.tool import Arguments, Tool

FINISHED = "call_finished"
"""The name of the event that brings a parked call's outcome."""

NO_RESULT_IN_TIME = "No result came in time: outcome unknown. It may have taken effect, so check before you try again."
ALREADY_WAITING = "The call was not run: the same call is already waiting for approval. You will be told its outcome."
BEHIND_WAITING = "The call was not run: one before it is still waiting. Make it again when you know that one's outcome."
_NEEDS_APPROVAL = "It needs the approval of a member of staff, who has been asked."
_WHAT_NEXT = "Its outcome will come as an event. Until then, do not repeat the call or say that it is done."


def interim_result(call: ToolCall, waits_for: Sequence[Approval]) -> ToolResult:
    """What stands in the history as a parked call's result."""
    reasons = [(each.message or "") if each.kind == "result" else _NEEDS_APPROVAL for each in waits_for]
    return ToolResult(call.id, " ".join(["This call is waiting.", *dict.fromkeys(reasons), _WHAT_NEXT]))


def waiting_notice(waits_for: Sequence[Approval]) -> Notice:
    """Tells the user of approvals that only somebody else can answer."""
    if any(each.kind == "approval" for each in waits_for):
        return Notice("waiting", "This is waiting for a member of staff.")
    return Notice("waiting", "This is waiting for a result.")


def outcome_event(call: ToolCall, result: ToolResult, id: str) -> Message:
    """A parked call's outcome. It names the call in full, which may be on another branch or out of the window."""
    outcome = "error" if result.is_error else "result"
    data = {"callId": call.id, "tool": call.name, "arguments": call.arguments, outcome: result.content}
    message = Event(FINISHED, data).message()
    content = [Text(message.text), *result.media] if result.media else message.content
    return structs.replace(message, id=id, content=content)


def is_output(message: Message) -> bool:
    """Whether a run made this message, and was not given it. An outcome has the user's role, as every event does."""
    return message.role != "user" or message.event == FINISHED


def outcomes_left_behind(session: Session, left_head: int) -> list[Message]:
    """The outcomes that came on the branch that was just left, unless their calls were left with them."""
    history = session.history
    left = [message for message in map(history.at, history.path_to(left_head)) if message.id not in history.on_branch]
    left_calls = {call.id for message in left for call in message.tool_calls}
    return [message for message in left if message.event == FINISHED and _call_id(message) not in left_calls]


def _call_id(outcome: Message) -> str | None:
    event = Event.of(outcome)
    if event and isinstance(event.data, dict):
        return event.data.get("callId")
    return None


class LateResult(Tool):
    """Stands in for a tool that deferred, so that its result passes the same hooks as any other."""

    def __init__(self, call: ToolCall, answer: Answer) -> None:
        super().__init__(ToolSpec(call.name, ""))
        self._answer = answer

    async def invoke(self, arguments: Arguments, ctx: ToolContext) -> Any:
        if not self._answer.approved:
            raise ToolError(self._answer.reason or "The work failed.")
        return self._answer.value
