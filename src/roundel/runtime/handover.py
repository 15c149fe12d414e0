"""A queued run: as its thread keeps it, as a job names it, and what the runtime asks of the queue."""

from collections.abc import Collection
from typing import Any, Protocol, Self

from msgspec import Struct, json, structs, to_builtins

from roundel.chat.options import ChatOptions, ToolSpec
from roundel.chat.output import OutputFormat, output_format
from roundel.content.caller import Caller, StoredCaller
from roundel.errors import UsageError
from roundel.runtime.order import Order
from roundel.sessions.rows import Lease, SessionKey, StoredSession
from roundel.sessions.session import stored_slot
from roundel.sessions.values import Lasts, Slot


class Job(Struct, frozen=True):
    """All that the queue is told: whose run to finish. `token` is that of the lease under which it was accepted."""

    token: str
    key: SessionKey
    run_id: str
    user: str
    tenant: str | None
    scopes: list[str]
    claims: dict[str, Any]
    withheld: list[str]

    @classmethod
    def of(cls, lease: Lease, caller: Caller, claims: Collection[str]) -> Self:
        return cls(lease.token, lease.key, lease.run_id, **structs.asdict(StoredCaller.of(caller, claims)))

    @property
    def caller(self) -> Caller:
        return StoredCaller(self.user, self.tenant, self.scopes, self.claims, self.withheld).caller

    @property
    def lease(self) -> Lease:
        return Lease(self.key, self.run_id, self.token)


class Handover(Struct):
    """A run's request, in its thread from when it is accepted until the save that records its ending.

    Its options are `tools`, `format` and, by name, the other `settings`.
    """

    job: Job
    order: Order
    tools: list[ToolSpec] = []
    format: OutputFormat | None = None
    settings: dict[str, Any] = {}
    attempts: int = 0

    @classmethod
    def of(cls, job: Job, order: Order, options: ChatOptions) -> Self:
        """Raises for options that cannot be stored."""
        settings = options.given()
        tools = settings.pop("tools", [])
        specs = [tool for tool in tools if isinstance(tool, ToolSpec)]
        if len(specs) < len(tools) or options.extra_headers:
            raise UsageError(
                "A durable run is stored until a worker takes it, so its options cannot have extra_headers, or tools "
                "other than ToolSpecs. Give those to the agent in its factory."
            )
        format = output_format(settings.pop("response_format", None))
        return cls(job, order, specs, format, json.decode(json.encode(to_builtins(settings))))

    @property
    def options(self) -> ChatOptions:
        return ChatOptions(**self.settings, tools=self.tools, response_format=self.format)


HANDOVER = Slot("handover", Handover, Lasts.THREAD)


def active_run(stored: StoredSession) -> Lease | None:
    """The run that has the thread. A durable one has it also while it is queued, or between two workers."""
    handover = stored_slot(stored, HANDOVER)
    return handover.job.lease if handover else stored.lease


class Queue(Protocol):
    """Where the runs of durable agents wait for a worker."""

    agents: frozenset[str]
    props: frozenset[str]

    @property
    def is_available(self) -> bool:
        """Whether the queue answered lately. Reading this makes no call."""
        ...

    async def add(self, lease: Lease, caller: Caller) -> Job:
        """Queue a job for a run that has its lease, or refuse the run."""
        ...

    async def restore(self, job: Job) -> None:
        """Queue a job again if it has been lost."""
        ...

    async def cancel(self, job: Job) -> None: ...

    async def is_cancelled(self, job: Job) -> bool: ...
