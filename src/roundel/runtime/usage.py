"""Records model calls in the host's store."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal

from roundel._util import new_id
from roundel.chat.ambient import HostedRun
from roundel.chat.prices import Asked
from roundel.content.caller import names_of
from roundel.content.usage import Usage
from roundel.errors import RoundelError, StoreError
from roundel.runtime.runtime import Runtime
from roundel.sessions.rows import UsageRow

log = logging.getLogger("roundel.hosting")
_RETRY_SECONDS = 0.5
_NOTHING = Usage(cost=Decimal(0))


class Bill:
    """A run's meter. A call goes into `with_next_save`, if the thread is in the host's store, or is written now."""

    def __init__(self, runtime: Runtime, hosted: HostedRun, token: str) -> None:
        hosted.bill = self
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
        self._summed = 0  # and how many the run's record has
        self.keep_sum()

    def add(self, usage: Usage) -> None:
        """Record a call that has been priced."""
        caller = self._caller
        row = UsageRow(new_id(), time.time(), *names_of(caller), self._agent, self._token, usage)
        self.usages.append(usage)
        self._rows.append(row)
        self.keep_sum()
        if self.with_next_save is None:
            self._runtime.open_runs.start_chore(self._write_soon())
        else:
            self.with_next_save.append(row)

    def keep_sum(self) -> None:
        """Add the calls to the run's record, if it has one yet. That is saved with each step, for a later attempt."""
        contents = self._contents
        if contents is None or contents.run is None:
            return
        total = contents.run.usage or _NOTHING
        for usage in self.usages[self._summed :]:
            total = total + usage if total.total_tokens else usage
            contents.run_has_changed = True
        contents.run.usage = total
        self._summed = len(self.usages)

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
        """Write what is left, also of a run that lost its thread. If the store is down, that is done later."""
        rows = self._rows[self._written :] if self.with_next_save is None else unsaved
        self._written = len(self._rows)
        try:
            if rows:
                await self.store.add_usage(rows)
        except StoreError:
            self._runtime.unrecorded += rows
        except RoundelError as error:
            log.error("These model calls could not be recorded: %s. %s", rows, error)


async def record_after_outages(runtime: Runtime) -> None:
    """Until cancelled: store the calls that found the store down. What is left then goes to the log."""
    rows = runtime.unrecorded
    try:
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            count = len(rows)
            with suppress(StoreError):
                if rows:
                    await runtime.store.add_usage(rows[:count])
                    del rows[:count]
    finally:
        if rows:
            log.error("These model calls could not be recorded: %s", rows)


async def record_call(runtime: Runtime, usage: Usage, asked: Asked, *, tenant: str, user: str, agent: str) -> None:
    """Price and store a model call that belongs to no run, such as one that embeds a document."""
    await runtime.prices.prepare(asked)
    usage = runtime.prices.priced(usage, asked)
    await runtime.store.add_usage([UsageRow(new_id(), time.time(), tenant, user, agent, "", usage)])
