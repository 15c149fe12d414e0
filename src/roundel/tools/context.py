"""What a running tool can see and say."""

import asyncio
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from msgspec import json

from roundel._util import clock_stopped, parsed
from roundel.chat.ambient import HostedRun, current_context, current_run, take_permit
from roundel.chat.exchange import Hook
from roundel.chat.guards import redacted
from roundel.chat.shares import Permit, Shares
from roundel.chat.spans import traced
from roundel.chat.updates import Custom, Emit, Progress, StateChanged, StepFinished, StepStarted, Update
from roundel.content.approvals import Answer, Approval
from roundel.content.caller import WRITE_THREADS, Caller
from roundel.content.messages import ToolCall
from roundel.content.usage import Usage
from roundel.errors import BusyError, RoundelError, ToolError, UsageError
from roundel.sessions.session import Session
from roundel.sessions.values import Lasts, Slot

WORKSPACES = Slot("calls", Session, Lasts.TURN)
DAY = 24 * 3600.0


class Paused(RoundelError):
    """Raised by a tool whose own work waits for a person. The tool is called again with the answers."""

    def __init__(self, approvals: Sequence[Approval]) -> None:
        super().__init__("The tool is waiting for approval.")
        self.approvals = approvals


class Later:
    """What `ctx.defer` gives, and the tool returns. `id` is for `host.runs.complete`, and cannot be guessed."""

    def __init__(self, approval: Approval) -> None:
        self.approval = approval
        self.id = approval.id


class ToolContext:
    """Given to a tool that has a parameter of this type. The model does not see that parameter.

    `idempotency_key` is the same whenever this call is tried, also in a regenerated answer, and different for every
    other call: pass it to payment APIs. `run` is the hosted run, or None outside a host. `resume`, `hooks` and `usages`
    serve tools that run agents or tools of their own. Sync tools may call the methods from their thread.
    """

    def __init__(
        self,
        call: ToolCall,
        idempotency_key: str,
        session: Session,
        emit: Emit,
        *,
        resume: Sequence[Answer] = (),
        hooks: Sequence[Hook] = (),
        result_id: str | None = None,
    ) -> None:
        self.result_id = result_id or idempotency_key
        self.call = call
        self.idempotency_key = idempotency_key
        self.session = session
        self.resume = resume
        self.hooks = hooks
        self.run: HostedRun | None = current_run()
        self.usages: list[Usage] = []
        self.is_queued = False  # while the call waits for its turn, and so has done nothing
        self.deadline: asyncio.Timeout | None = None
        self.thread: Future[Any] | None = None  # a sync tool's, which may outlast the call
        self.later: Later | None = None
        self.on_defer: Callable[[Approval], None] | None = None
        self._emit: Emit | None = emit
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()

    @property
    def state(self) -> Any:
        """The JSON state shared with the client, who can change it too. Changes are sent when the tool returns."""
        return self.session.state

    @state.setter
    def state(self, value: Any) -> None:
        self.session.state = value

    @property
    def caller(self) -> Caller | None:
        """Who the hosted run is for."""
        return self.run.caller if self.run else None

    @property
    def context(self) -> list[dict[str, str]]:
        """The client's context entries, each with a `description` and a `value`."""
        return self.run.context if self.run else []

    @property
    def forwarded_props(self) -> Any:
        """The client's `forwardedProps`."""
        return self.run.props if self.run else None

    def emit(self, update: Update) -> None:
        """Send any update. It is dropped if the call has already ended."""
        if threading.get_ident() != self._loop_thread:
            self._loop.call_soon_threadsafe(self.emit, update)
        elif self._emit:
            self._emit(update)

    def defer(self, message: str, *, expires_in: float | None = DAY) -> Later:
        """Give this call's result later, through `host.runs.complete`. Return what this returns.

        The model is told `message` now. If no result has come in `expires_in` seconds, it is told that instead.
        """
        self._require_thread("defer")
        if self.later is None:
            approval = Approval(
                id=f"later-{int(time.time())}-{secrets.token_hex(16)}",
                call=self.call,
                message=redacted(message),
                schema={},
                expires_at=None if expires_in is None else time.time() + expires_in,
                kind="result",
            )
            self.later = Later(approval)
            self._on_loop(self.on_defer, approval)
        return self.later

    def ask_for_person(self, reason: str) -> None:
        """Put the thread in its tenant's inbox, unless it is there. The agent goes on until somebody takes over."""
        self._require_thread("ask_for_person")
        request = Approval(message=redacted(reason), approver=WRITE_THREADS, kind="person")
        self._on_loop(self._ask_for_person, request)

    def _ask_for_person(self, request: Approval) -> None:
        root = self.session.root
        if not any(each.kind == "person" for each in root.waiting):
            root.contents.approvals.ask(request, root.path, root.history.head)

    def _require_thread(self, method: str) -> None:
        if self.run and self.run.session is not self.session.root:
            raise UsageError(f"ctx.{method} needs a stored thread, and this call is not part of one.")
        self.session.contents.approvals.check_inbox()

    def _on_loop(self, keep: Callable[[Approval], None] | None, approval: Approval) -> None:
        """Call `keep` with the approval on the event loop's thread, unless the call has ended by then."""
        if threading.get_ident() != self._loop_thread:
            self._loop.call_soon_threadsafe(self._on_loop, keep, approval)
        elif keep and self._emit:
            keep(approval)

    def progress(self, message: str, **data: Any) -> None:
        """Tell the user how the call is going."""
        self.emit(Progress(self.call.id, message, _as_json_data(data)))

    def event(self, name: str, value: Any = None) -> None:
        """Send a custom event, with any JSON value."""
        self.emit(Custom(name, _as_json_data(value)))

    def publish_state(self) -> None:
        """Send the state now, if it has changed."""
        encoded = self._changed_guarded_state() if current_context().watches else self.session.changed_state()
        if encoded:
            self.emit(StateChanged(parsed(json.decode, encoded)))

    def _changed_guarded_state(self) -> bytes | None:
        """The state, redacted, if it has changed. The tool keeps its own object, which it may still be changing."""
        session = self.session
        own = session.state
        session.state = redacted(own)
        encoded = session.changed_state()
        session.state = own
        return encoded

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Show the enclosed work as a named step."""
        self.emit(StepStarted(name))
        try:
            with traced("step", redacted(name)):
                yield
        finally:
            self.emit(StepFinished(name))

    async def _take_permit(self, shares: Shares) -> Permit:
        """Wait for a turn, before the call has done anything. That time is no part of its time-out."""
        self.is_queued = True
        try:
            with clock_stopped(self.deadline):
                permit = await take_permit(shares)
        except BusyError as error:
            raise ToolError(f"The call was not run. {error}") from error
        self.is_queued = False
        return permit

    def workspace(self) -> Session:
        """A session of this call's own. It is saved with the conversation, survives a pause, and ends with the call."""
        return self.session.child_in(WORKSPACES[self.result_id], reported_in=self.result_id)

    def close(self) -> None:
        """End the call's updates. A sync tool that timed out is still running, and must not write to a later run."""
        self._emit = None


def _as_json_data(value: Any) -> Any:
    """A copy as plain JSON data, so that a bad value fails in the tool that sent it."""
    return json.decode(json.encode(value))
