"""Records model calls in the host's store."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal

from roundel._util import new_id
from roundel.chat.ambient import HostedRun
from roundel.chat.prices import Asked
from roundel.content.usage import Usage
from roundel.errors import RoundelError
from roundel.runtime.runtime import Runtime
from roundel.sessions.contents import Contents
from roundel.sessions.rows import UsageRow

log = logging.getLogger("roundel.hosting")
_NOTHING = Usage(cost=Decimal(0))


class Bill:
    """A run's meter. A call goes into `with_next_save`, if the thread is in the host's store, or is written now."""

    def __init__(self, runtime: Runtime, hosted: HostedRun, token: str) -> None:
        self.usages: list[Usage] = []
        self.with_next_save: list[UsageRow] | None = None
        self.prices = runtime.prices
        self.store = runtime.store
        self._runtime = runtime
        self._caller = hosted.caller
        self._agent = hosted.key.agent
        self._contents = hosted.session.contents if hosted.session else None
        self._token = token
        self._rows: list[UsageRow] = []
        self._written = 0  # how many of the rows `write` has stored
        if self._contents and self._contents.run:
            self._contents.run.usage = self._contents.run.usage or _NOTHING

    def add(self, usage: Usage) -> None:
        usage = self.prices.priced(usage)
        caller = self._caller
        row = UsageRow(new_id(), time.time(), caller.tenant or "", caller.user, self._agent, self._token, usage)
        self.usages.append(usage)
        self._rows.append(row)
        if self._contents:
            _add_to_record(self._contents, usage)
        if self.with_next_save is None:
            self._runtime.open_runs.start_chore(self._write_soon())
        else:
            self.with_next_save.append(row)

    async def write(self) -> None:
        """Store the calls so far without waiting for a save, so that budgets on every worker count them."""
        count = len(self._rows)
        if count > self._written:
            await self.store.add_usage(self._rows[self._written :])
            self._written = max(self._written, count)

    async def _write_soon(self) -> None:
        with suppress(RoundelError):  # `settle` tries again
            await self.write()

    async def settle(self, unsaved: Sequence[UsageRow] = ()) -> None:
        """Write what is left, also of a run that lost its thread. It is paid for, so a failure is only logged."""
        rows = self._rows[self._written :] if self.with_next_save is None else unsaved
        self._written = len(self._rows)
        try:
            if rows:
                await self.store.add_usage(rows)
        except RoundelError as error:
            log.error("These model calls could not be recorded: %s. %s", rows, error)


def _add_to_record(contents: Contents, usage: Usage) -> None:
    """The sum is saved with each step, since another attempt may take the run over."""
    if record := contents.run:
        record.usage = record.usage + usage if record.usage and record.usage.total_tokens else usage
        contents.run_has_changed = True


async def record_call(runtime: Runtime, usage: Usage, asked: Asked, *, tenant: str, user: str, agent: str) -> None:
    """Price and store a model call that belongs to no run, such as one that embeds a document."""
    await runtime.prices.prepare(asked)
    usage = runtime.prices.priced(usage, asked)
    await runtime.store.add_usage([UsageRow(new_id(), time.time(), tenant, user, agent, "", usage)])
