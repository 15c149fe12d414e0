"""A run's questions to a person, and the answers."""

import time
from typing import Any, Literal, TypeAlias

from msgspec import Struct, field

from roundel._util import new_id
from roundel.content.messages import ToolCall
from roundel.errors import UsageError

ApprovalKind: TypeAlias = Literal["approval", "result", "person"]
"""What is waited for: a person's answer, the result of a deferred call, or somebody to take the thread over."""


class Answer(Struct, frozen=True, omit_defaults=True):
    """A person's answer to one `Approval`. Pass it in `resume=`."""

    id: str
    approved: bool
    reason: str | None = None
    value: Any = None


class EarlierCall(Struct, frozen=True):
    """An approved call that ran, and the start of its result."""

    tool: str
    arguments: dict[str, Any]
    result: str


class Approval(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Why a run paused: a gated `call`, or a question in `message`.

    With a `schema` it asks for a value of that shape, and without one for a yes or no. `expires_at` is Unix time.
    `already_ran` has the approved calls that ran on branches which the conversation has left. With an
    `approver`, a host takes the answer only from somebody else, who has that scope.
    """

    id: str = field(default_factory=new_id)
    call: ToolCall | None = None
    message: str | None = None
    schema: dict[str, Any] | None = None
    expires_at: float | None = None
    already_ran: tuple[EarlierCall, ...] = ()
    approver: str | None = None
    kind: ApprovalKind = "approval"

    @property
    def is_for_owner(self) -> bool:
        """Whether it is the conversation's own user who answers."""
        return self.approver is None and self.kind == "approval"

    @property
    def expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= time.time()

    def approve(self) -> Answer:
        """Say yes."""
        return Answer(self.id, True)

    def refuse(self, reason: str | None = None) -> Answer:
        """Say no. The model is told the reason."""
        return Answer(self.id, False, reason)

    def answer(self, value: Any) -> Answer:
        """Give the value that was asked for. To a yes-or-no question, that is True or False."""
        if self.schema is not None:
            return Answer(self.id, True, value=value)
        if not isinstance(value, bool):
            raise UsageError(
                f"This approval asks for a yes or no, not a {type(value).__name__}. "
                "Use approve(), refuse(reason), or answer() with True or False."
            )
        return Answer(self.id, value)


def check_approver(approver: str | None) -> None:
    """Raise unless it is None or one scope. A blank one must not pass for "the user decides"."""
    if approver is not None and not (isinstance(approver, str) and approver.split() == [approver]):
        raise UsageError(f'approver is one scope, such as "refunds:approve", not {approver!r}.')
