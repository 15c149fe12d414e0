"""What a run is asked to do, whichever way it came in."""

from collections.abc import Sequence
from typing import Any

from msgspec import Raw, Struct

from roundel.chat.exchange import Response
from roundel.content.approvals import Answer
from roundel.content.messages import Message
from roundel.errors import RequestError
from roundel.runtime.limits import invalid
from roundel.sessions.state import from_client

NO_STATE = Raw(b"null")
CODE = "code"
STAFF = "staff"
"""The `via` of a turn that a member of staff takes in the agent's place."""


class Unable(Struct, frozen=True, omit_defaults=True):
    """What a run's caller has no way to give. Each is the advice with which a run that waits for it fails."""

    approve: str | None = None
    give_input: str | None = None
    run_tools: str | None = None

    def check(self, response: Response[Any]) -> None:
        approvals = response.approvals
        if self.give_input and any(approval.schema is not None for approval in approvals):
            raise RequestError(400, "input_required", f"The agent asked a person for input, {self.give_input}")
        if self.approve and approvals:
            what = f"The call to {approvals[0].call.name}" if approvals[0].call else "The next step"
            raise RequestError(400, "approval_required", f"{what} needs approval, so it was not run. {self.approve}")
        if self.run_tools and not approvals and response.tool_calls:
            message = f"The agent called a tool that its client must run, {self.run_tools}"
            raise RequestError(400, "client_tool_required", message)


class Order(Struct, omit_defaults=True):
    """A run's input, as plain data, so that any worker can carry it out.

    With `after`, the run branches from that position. `state` replaces the thread's, and with `wants_state` the
    thread's is sent to the reader first. `note` is stored with the run, for the endpoint `via`.
    `is_listed` says whether the thread shows in its owner's listing, and None leaves that as it is. `actor` is the
    user who caused the run, if that is not its caller.
    """

    messages: Sequence[Message] = ()
    resume: Sequence[Answer] = ()
    background: Sequence[Message] = ()
    context: list[dict[str, str]] = []
    props: Any = None
    after: int | None = None
    state: Raw = NO_STATE
    wants_state: bool = False
    unable: Unable = Unable()
    is_listed: bool | None = True
    via: str = CODE
    note: Any = None
    actor: str | None = None

    @property
    def state_json(self) -> bytes | None:
        return None if self.state == NO_STATE else bytes(self.state)

    def take_state(self, given: Raw) -> None:
        """Use a client's state. An empty one means that it has none, so it is then sent the thread's."""
        try:
            state = from_client(bytes(given))
        except ValueError as error:
            raise invalid(f"state is not valid: {str(error)[:200]}") from None
        self.wants_state = state is None
        if state:
            self.state = Raw(state)
