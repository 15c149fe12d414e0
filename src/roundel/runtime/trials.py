"""Runs a hosted agent as a caller, in conversations that are never stored. An evaluation asks its cases this way."""

import asyncio
from collections.abc import Callable
from typing import Any

from roundel._util import new_id, uninterrupted
from roundel.agents.agent import Agent
from roundel.chat.ambient import current_context, within
from roundel.chat.exchange import Request, Response
from roundel.chat.responder import Handler, Respond
from roundel.chat.updates import Emit
from roundel.content.caller import Caller
from roundel.content.usage import Usage
from roundel.errors import RunError, UsageError
from roundel.runtime.access import Access
from roundel.runtime.agents import Choice
from roundel.runtime.order import Order
from roundel.runtime.run import Run
from roundel.runtime.runtime import ISOLATION_KEY, Runtime


class Trial:
    """Each of its runs has the caller's services and limits, and is in the usage table, like a run from code."""

    def __init__(self, runtime: Runtime, choice: Choice, caller: Caller) -> None:
        if not isinstance(caller, Caller):
            raise UsageError(f"caller is a Caller, not {type(caller).__name__}.")
        self.name = choice.identity
        self.most_at_once = min(runtime.limits.runs_per_caller, runtime.limits.runs_of_one_tenant)
        self.runtime = runtime
        self.choice = choice
        self.caller = caller

    @property
    def setup(self) -> object:
        """All that the host brings to an answer."""
        services = self.runtime.services
        factories = [registration.factory for registration in services.registrations.values()]
        return self.name, self.choice.instance, factories, services.overrides, self.caller, self.runtime.limits

    async def check(self) -> None:
        """Raise if no run could begin."""
        needed = [ISOLATION_KEY] if self.choice.instance else [ISOLATION_KEY, (Agent, self.name)]
        async with self.runtime.scope_of(self.caller) as scope:
            for key in needed:
                scope.check_without_request(key, "an evaluation")
            await self.runtime.isolation_key(scope, self.caller)

    async def run(self, request: Request, middleware: Handler) -> Response[Any]:
        """Take one turn in the request's session, inside the middleware. Cancelling this call cancels the run."""
        turn = _Turn(self, request, middleware, current_context().meters)
        task = self.runtime.start_task(turn.take())  # not in this task, since a run takes over its task's cancellation
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            (turn.accepted or task).cancel()
            await uninterrupted(asyncio.gather(task, return_exceptions=True))
            raise


class _Turn:
    """One run of a trial. `meters` are those of whoever asked for it."""

    def __init__(
        self, trial: Trial, request: Request, middleware: Handler, meters: tuple[Callable[[Usage], None], ...]
    ) -> None:
        self.accepted: Run | None = None
        self._trial = trial
        self._request = request
        self._middleware = middleware
        self._meters = meters

    async def take(self) -> Response[Any]:
        trial = self._trial
        request = self._request
        trial.runtime.limits.check_counts(messages=len(request.messages))
        async with trial.runtime.scope_of(trial.caller) as scope:
            access = await Access.of(trial.runtime, scope, trial.caller, trial.choice)
            async with access.open_run(None, new_id()) as run:
                run.hosted.session = request.session
                run.hosted.is_trial = True
                agent = (await access.agent()).use(self._metered, self._middleware)
                await run.accept(agent, Order(request.messages, request.resume))
                self.accepted = run
                ended = await run.finish()
        if run.error:
            raise run.error
        if ended.ending.status != "finished":
            raise RunError(503, "cancelled", "The host stopped the run.")
        return ended.response

    async def _metered(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        with within(meters=(*current_context().meters, *self._meters)):
            return await call_next(request, emit)
