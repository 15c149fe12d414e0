"""Approvals as the AI SDK has them: a state of a tool part.

Its client sends answers by itself only once every tool part in the last step of the last message is answered or done.
So an approval is put on its call's part only if the rest of that step allows this. Otherwise it gets a part of its own
in a new step: for a subagent's call, a workflow's question, or a call that was made before the user last spoke.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from roundel._util import new_id
from roundel.content.approvals import Approval
from roundel.content.messages import ToolCall
from roundel.protocols.agui.messages import write_interrupt
from roundel.protocols.ai_sdk.parts import Json

CONFIRM = "roundel_confirm"
"""The tool that stands for a yes-or-no question."""
INPUT = "roundel_input"
"""The client's tool whose output is the value that was asked for."""


class Verdict(Enum):
    """What a request says of an approval that its client shows."""

    UNANSWERED = auto()
    APPROVED = auto()
    REFUSED = auto()
    VOID = auto()
    """It was answered, but is unknown, has expired, or had another answer first."""


@dataclass
class Ask:
    """An approval on the tool part `part_id` of the client's message. `call_id` is that of the call that it gates."""

    approval_id: str
    part_id: str
    call_id: str | None
    has_own_part: bool
    verdict: Verdict = Verdict.UNANSWERED
    is_in_last_step: bool = True


def fit_on_calls(approvals: Sequence[Approval], waiting: Mapping[str, ToolCall], pending: Collection[str]) -> bool:
    """Whether each approval can go on its own call's part.

    That needs one yes-or-no approval for each call that is `waiting` in the last step, apart from the `pending` ones,
    which the client runs.
    """
    gated = {each.call.id: each.call for each in approvals if each.call and each.schema is None}
    left_to_server = {id: call for id, call in waiting.items() if id not in pending}
    return len(gated) == len(approvals) and gated == left_to_server


def describe(approval: Approval) -> Json:
    """The approval's descriptor. assistant-ui shows its `prompt`."""
    interrupt = write_interrupt(approval)
    optional = {"expiresAt": interrupt.get("expiresAt"), "alreadyRan": interrupt.get("metadata", {}).get("alreadyRan")}
    return {"prompt": interrupt["message"]} | {name: value for name, value in optional.items() if value}


def own_call(approval: Approval) -> ToolCall:
    """The call for an approval's own part. Its id also serves as the approval's there.

    That id is new each time, since a client gives an answer to the first part with the id, in any message.
    """
    id = f"{approval.id}~{new_id()}"
    if approval.schema is not None:
        return ToolCall(id, INPUT, {"message": approval.message, "schema": approval.schema})
    if approval.call is None:
        return ToolCall(id, CONFIRM, {"message": approval.message})
    return ToolCall(id, approval.call.name, approval.call.arguments)


def approval_of(own_part_id: str) -> str:
    """The id of the approval for which `own_call` made this one."""
    return own_part_id.rpartition("~")[0]
