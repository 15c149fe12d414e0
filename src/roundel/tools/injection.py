"""The parameters of a tool that its host fills in: services, and the caller."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar

from roundel.chat.ambient import current_run, holding
from roundel.content.caller import Caller
from roundel.errors import ToolError, UsageError
from roundel.tools.annotations import is_subclass, unwrapped
from roundel.tools.callables import held_by
from roundel.tools.context import ToolContext

T = TypeVar("T")
log = logging.getLogger("roundel.tools")


class FromHost:
    """The mark that `Injected` leaves on a type."""


Injected: TypeAlias = Annotated[T, FromHost]
"""`db: Injected[Database]` gives a tool the host's service of that type. The model does not see the parameter."""


class Need(NamedTuple):
    """A parameter that the host fills in. Where nothing provides it, one with a default keeps that."""

    parameter: str
    kind: Any
    has_default: bool
    is_optional: bool

    @property
    def is_required(self) -> bool:
        return not self.has_default and not self.is_optional

    @property
    def is_caller(self) -> bool:
        return is_subclass(self.kind, Caller)


def need_of(parameter: inspect.Parameter) -> Need | None:
    """What a parameter asks of the host, if anything. Its annotation must have been resolved."""
    kind, metadata, is_optional = unwrapped(parameter.annotation)
    if any(each is FromHost for each in metadata):
        others = [each for each in metadata if each is not FromHost]
        if others:  # `Annotated[Engine, "replica"]` is a service of its own
            kind = Annotated[kind, *others]
    elif not is_subclass(kind, Caller):
        return None
    return Need(parameter.name, kind, parameter.default is not parameter.empty, is_optional)


def check_needs(tool: str, needs: Sequence[Need], provides: Callable[[object], bool]) -> None:
    """Raise if a host lacks a service that the tool cannot do without."""
    for need in needs:
        if need.is_required and not need.is_caller and not provides(need.kind):
            raise UsageError(
                f"Tool '{tool}' needs {_name(need)} for its parameter '{need.parameter}', which is not registered. "
                f"Register a factory that returns {_name(need)} with @host.service."
            )


def check_current_run(tool: str, needs: Sequence[Need]) -> None:
    """Raise if this run could not fill in the tool's parameters."""
    run = current_run()
    if run:
        check_needs(tool, needs, run.services.provides)
        return
    for need in needs:
        if need.is_required:
            raise UsageError(
                f"Tool '{tool}' needs a host's {_name(need)}, and this run has no host. Run the agent in a Host, "
                f"bind '{need.parameter}' with functools.partial, or let it be None."
            )


@contextmanager
def taking_turns(ctx: ToolContext, deadline: asyncio.Timeout) -> Iterator[None]:
    """Lend a call the scoped services that it asks for in this block. No other call gets them until it ends."""
    loan = ctx.run.services.new_loan(deadline) if ctx.run else None
    if loan is None:
        yield
        return
    try:
        with holding(loan):
            yield
    finally:
        loan.end(ctx.thread)


async def injected(function: Callable[..., Any], needs: Sequence[Need], ctx: ToolContext) -> dict[str, Any]:
    """The values for `needs`. It first waits until no other call is using them, or a service that `function` holds."""
    check_current_run(ctx.call.name, needs)
    values: dict[str, Any] = {need.parameter: None for need in needs if not need.has_default}
    if ctx.run is None:
        return values
    services = ctx.run.services
    ctx.is_queued = True
    await services.borrow([need.kind for need in needs], held_by(function))
    for need in needs:
        if services.provides(need.kind):
            values[need.parameter] = await _service(need, services.get, ctx.call.name)
        elif need.is_caller:
            values[need.parameter] = ctx.caller
    ctx.is_queued = False
    return values


async def _service(need: Need, get: Callable[[Any], Any], tool: str) -> Any:
    try:
        return await get(need.kind)
    except ToolError:
        raise
    except Exception as error:
        log.exception("Tool %r was not run, because its %s could not be built.", tool, _name(need))
        raise ToolError("The call was not run: a service that it needs is not available.") from error


def _name(need: Need) -> str:
    return getattr(need.kind, "__name__", None) or repr(need.kind)
