"""Records one run's model calls in the host's store."""

import logging
import time
from collections.abc import Sequence

from roundel._util import new_id
from roundel.chat.ambient import HostedRun
from roundel.content.usage import Usage
from roundel.errors import RoundelError
from roundel.runtime.runtime import Runtime
from roundel.sessions.rows import UsageRow

log = logging.getLogger("roundel.hosting")


class Bill:
    """A run's meter. A call goes into `with_next_save`, if the thread is in the host's store, or is written now."""

    def __init__(self, runtime: Runtime, hosted: HostedRun, token: str) -> None:
        self.usages: list[Usage] = []
        self.with_next_save: list[UsageRow] | None = None
        self._runtime = runtime
        self._hosted = hosted
        self._token = token
        self._unsaved: list[UsageRow] = []

    def add(self, usage: Usage) -> None:
        caller = self._hosted.caller
        row = UsageRow(
            new_id(), time.time(), caller.tenant or "", caller.user, self._hosted.key.agent, self._token, usage
        )
        self.usages.append(usage)
        if self.with_next_save is not None:
            self.with_next_save.append(row)
            return
        self._unsaved.append(row)
        self._runtime.open_runs.start_chore(self._write_soon())

    async def _write_soon(self) -> None:
        rows = list(self._unsaved)
        try:
            if rows:
                await self._runtime.store.add_usage(rows)
        except RoundelError:
            return  # `settle` tries again
        self._unsaved = [row for row in self._unsaved if row not in rows]

    async def settle(self, unsaved: Sequence[UsageRow] = ()) -> None:
        """Write what is left, also of a run that lost its thread. It is paid for, so a failure is only logged."""
        rows = [*self._unsaved, *unsaved]
        self._unsaved = []
        try:
            if rows:
                await self._runtime.store.add_usage(rows)
        except RoundelError as error:
            log.error("These model calls could not be recorded: %s. %s", rows, error)
