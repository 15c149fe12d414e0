"""What every kind of tool has: its settings, its approval, and how a call is run."""

import asyncio
import copy
import functools
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any, TypeAlias, TypedDict

from roundel.chat.ambient import current_context
from roundel.chat.options import Offer, ToolSpec
from roundel.chat.responder import Handler
from roundel.chat.spans import hiding_all_but, traced
from roundel.content.approvals import check_approver
from roundel.errors import UsageError
from roundel.tools.context import Paused, ToolContext
from roundel.tools.injection import Need, taking_turns
from roundel.tools.predicates import ask_predicate, check_predicate

log = logging.getLogger("roundel.tools")

Arguments: TypeAlias = dict[str, Any]
ApprovalRule: TypeAlias = bool | Callable[..., bool | Awaitable[bool]]
Approver: TypeAlias = str | Callable[..., str | Awaitable[str | None] | None] | None
ToolHook: TypeAlias = Callable[[ToolContext, Callable[[], Awaitable[Any]]], Awaitable[Any]]
"""`async (ctx, call_next) -> result`, around a call that was validated and, if gated, approved."""

DEFAULT_TIMEOUT = 120.0
VALID_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class Tool(Offer, ABC):
    """A tool that the agent runs. `@tool` makes one from a function; subclass this for other kinds.

    `approval` is True, or a predicate that takes some of the arguments by name, or all of them as `**arguments`.
    `approver` is the scope of those who decide in the user's place, and by itself gates every call. It can be a
    function like `approval`, which gives a scope, or None for the user. An approval lapses after `expires_in` seconds.
    A tool may raise `Paused`, and one that does so for gated calls of its own is `resumable`.
    """

    resumable = False
    approver: Approver = None
    needs: Sequence[Need] = ()
    instructions: str | None = None  # joined to the agent's while this tool is on offer
    around_model: Handler | None = None  # middleware for the agent's model calls, while this tool is on offer
    gives_sources = False  # its result has numbered passages, which replies may cite
    is_stale = False  # a source's tool sets this once a call may have changed what the source has

    def __init__(
        self,
        spec: ToolSpec,
        *,
        approval: ApprovalRule = False,
        approver: Approver = None,
        expires_in: float | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        self._configure(spec.name, approval, approver, expires_in, timeout)
        self._check_predicates(spec.name, spec.schema.get("properties", ()))
        self.spec = spec

    def _configure(
        self,
        name: str,
        approval: ApprovalRule = False,
        approver: Approver = None,
        expires_in: float | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        if not VALID_NAME.fullmatch(name):
            raise UsageError(f"{name!r} cannot name a tool. Pass name= with 1 to 64 letters, digits, _ or -.")
        if not callable(approver):
            check_approver(approver)
        self.approval = approval or approver is not None
        self.approver = approver
        self.expires_in = expires_in
        self.timeout = timeout

    def _check_predicates(self, name: str, arguments: Collection[str]) -> None:
        for setting in (self.approval, self.approver):
            if callable(setting):
                check_predicate(name, setting, arguments)

    def _own_settings(self) -> "ToolSettings":
        return ToolSettings(
            approval=self.approval, approver=self.approver, expires_in=self.expires_in, timeout=self.timeout
        )

    @property
    def name(self) -> str:
        return self.spec.name

    def validate(self, arguments: Arguments) -> Arguments:
        """The arguments to run with. Raises `ToolError` if the model's are not acceptable."""
        return copy.deepcopy(arguments)

    @abstractmethod
    async def invoke(self, arguments: Arguments, ctx: ToolContext) -> Any:
        """Run with validated arguments. Return text, `Media`, a list of both, or anything that can be JSON."""

    async def needs_approval(self, arguments: Arguments) -> bool:
        """Whether a person must agree to this call. If the predicate fails, they must."""
        if not callable(self.approval):
            return bool(self.approval)
        try:
            return bool(await ask_predicate(self.approval, arguments, self._hidden_arguments()))
        except Exception:
            log.exception("The approval predicate of tool %r failed, so the call needs approval.", self.name)
            return True

    async def approver_of(self, arguments: Arguments) -> str | None:
        """The scope of those who decide this call, or None if the user does."""
        if not callable(self.approver):
            return self.approver
        approver: str | None = await ask_predicate(self.approver, arguments, self._hidden_arguments())
        check_approver(approver)
        return approver

    def _hidden_arguments(self) -> Arguments:
        """What a predicate may ask for by name, besides the model's arguments."""
        return {}

    async def run(self, arguments: Arguments, ctx: ToolContext) -> Any:
        """`invoke`, inside the run's hooks and this tool's time-out."""
        call_next = _inside_guards(ctx, functools.partial(self._result, arguments, ctx))
        with traced("tool", self.name, ctx.call.id) as span:
            if ctx.hooks:
                call_next = hiding_all_but(span, call_next)
            for hook in reversed(ctx.hooks):
                call_next = _inside_guards(ctx, functools.partial(hook, ctx, call_next))
            return await self._within_timeout(call_next, ctx)

    async def _result(self, arguments: Arguments, ctx: ToolContext) -> Any:
        value = await self.invoke(arguments, ctx)
        if ctx.later and value is ctx.later:  # no hook may take it for a result
            raise Paused([ctx.later.approval])
        return value

    async def _within_timeout(self, call_next: Callable[[], Awaitable[Any]], ctx: ToolContext) -> Any:
        try:
            async with asyncio.timeout(self.timeout) as deadline:
                ctx.deadline = deadline
                with taking_turns(ctx, deadline):
                    return await call_next()
        except asyncio.CancelledError as error:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            raise RuntimeError("Something that the tool awaited was cancelled.") from error
        except SystemExit as error:  # from argparse or click, say. In a task it would stop the whole event loop.
            raise RuntimeError("The tool tried to exit the process.") from error


def _inside_guards(ctx: ToolContext, call: Callable[[], Awaitable[Any]]) -> Callable[[], Awaitable[Any]]:
    """The call, wrapped in the run's guards, so that no hook is given what they would stop."""
    for watch in current_context().watches:
        call = functools.partial(watch.tool_call, ctx.call, call)
    return call


class ToolSettings(TypedDict, total=False):
    """The keyword arguments of `Tool`."""

    approval: ApprovalRule
    approver: Approver
    expires_in: float | None
    timeout: float | None


class ToolSource(Offer, ABC):
    """Tools that are looked up at the start of each run, such as an MCP server's."""

    known_tools: "Sequence[Tool | ToolSource]" = ()
    """Those that it is known to use before any run, for a host to check at start-up."""

    @abstractmethod
    async def list_tools(self) -> Sequence[Tool]:
        """The tools for the current run."""
