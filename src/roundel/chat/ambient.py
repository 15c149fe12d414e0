"""The hosted run that the current code serves, for tools and middleware that must know their caller."""

import time
from collections.abc import Hashable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from roundel.chat.caller import Caller
    from roundel.chat.responder import Handler
    from roundel.runtime.services import Scope
    from roundel.sessions.session import Session
    from roundel.sessions.store import SessionKey


@dataclass(slots=True)
class HostMemory:
    """What a host keeps for middleware that is built anew for each request. `since` is when it began to serve."""

    since: float = field(default_factory=time.perf_counter)
    kept: dict[Hashable, Any] = field(default_factory=dict)


@dataclass(slots=True)
class HostedRun:
    """Who a run is for. `context`, `props` and `headers` come from the client, so they prove nothing.

    A stateless run has no `session`, and the thread in its `key` is empty.
    """

    key: "SessionKey"
    run_id: str
    caller: "Caller"
    services: "Scope"
    session: "Session | None"
    model_calls_left: int
    context: list[dict[str, str]] = field(default_factory=list)
    props: Any = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    host_memory: HostMemory | None = field(default=None, repr=False)


hosted_run: ContextVar[HostedRun | None] = ContextVar("roundel.hosted_run", default=None)
model_middleware: "ContextVar[tuple[Handler, ...]]" = ContextVar("roundel.model_middleware", default=())
"""What an agent's middleware has put around each model call of the current run, outermost first."""


def current_run() -> HostedRun | None:
    """The hosted run that this task belongs to, or None outside a host."""
    return hosted_run.get()
