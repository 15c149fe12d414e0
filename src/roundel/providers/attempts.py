"""Tries a model call until it works or time runs short, and tells the caller why they are still waiting."""

import asyncio
import logging
import math
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from roundel.chat.ambient import current_run
from roundel.chat.builder import ReplyBuilder
from roundel.chat.exchange import Response
from roundel.chat.updates import MODEL_RETRY, MODEL_SILENT
from roundel.errors import (
    AttachmentRefusedError,
    ContextOverflowError,
    ProviderConnectionError,
    ProviderError,
    ProviderQuotaError,
)

log = logging.getLogger("roundel.providers")

SILENT_SECONDS = 20.0
"""How long a model may send nothing before the caller is told."""
_MAX_RETRY_AFTER = 60.0
_NEVER_RETRIED = (AttachmentRefusedError, ContextOverflowError, ProviderQuotaError)  # whatever their status


@dataclass(slots=True)
class Attempt:
    """One try. It gives up after `idle_timeout` seconds of silence, and notes how long its server asked it to wait."""

    idle_timeout: float
    asked_wait: float = 0.0


async def retrying(
    call: Callable[[Attempt], Awaitable[Response[Any]]],
    reply: ReplyBuilder,
    name: str,
    *,
    idle_timeout: float,
    max_retries: int,
) -> Response[Any]:
    """Make the call, and retry it after a temporary failure unless some of the reply has been emitted.

    In a hosted run it stops in time for the run to fail with the model's own error, or to ask a backup.
    """
    clock = asyncio.get_running_loop().time
    run = current_run()
    deadline = run.deadline if run else math.inf
    retries = 0
    while True:
        began = clock()
        attempt = Attempt(_idle_timeout_for(deadline - began, idle_timeout))
        watch = _SilenceWatch(reply)
        try:
            return await call(attempt)
        except ProviderError as error:
            delay = _retry_delay(error, retries, attempt.asked_wait)
            if reply.started or retries >= max_retries or delay is None:
                raise
            # Retry only if there is time for another try as long as this one, and as much again for a backup.
            took = clock() - began
            if clock() + delay + 2 * took > deadline:
                raise
            retries += 1
            log.info("Retrying %s in %.1f s: %s", name, delay, error)
            reply.notice(MODEL_RETRY, f"The model did not answer. Trying again ({retries} of {max_retries}).")
        finally:
            watch.stop()
        await asyncio.sleep(delay)


def _idle_timeout_for(seconds_left: float, idle_timeout: float) -> float:
    """The idle time-out, shortened so that a silent model times out before its run does.

    A run that is nearly out of time is left to time out itself, since that is no fault of the model's.
    """
    if seconds_left < SILENT_SECONDS:
        return idle_timeout
    return min(idle_timeout, 0.9 * seconds_left)


class _SilenceWatch:
    """Emits a notice each time that a reply stops growing. It checks on a timer, so a token costs no more."""

    __slots__ = ("_quiet_looks", "_reply", "_size", "_timer")

    def __init__(self, reply: ReplyBuilder) -> None:
        self._reply = reply
        self._size = reply.size
        self._quiet_looks = 0
        self._look_later()

    def _look_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(SILENT_SECONDS / 2, self._look)

    def _look(self) -> None:
        self._look_later()
        if self._reply.size != self._size:
            self._size = self._reply.size
            self._quiet_looks = 0
            return
        self._quiet_looks += 1
        if self._quiet_looks == 2:
            self._reply.notice(MODEL_SILENT, f"The model has sent nothing for {SILENT_SECONDS:g} s. Still waiting.")

    def stop(self) -> None:
        self._timer.cancel()


def _retry_delay(error: ProviderError, retries: int, asked: float) -> float | None:
    """Seconds to wait, or None if trying again would not help soon."""
    status = error.upstream_status or 0
    is_temporary = isinstance(error, ProviderConnectionError) or status in (408, 429) or status >= 500
    if not is_temporary or isinstance(error, _NEVER_RETRIED) or asked > _MAX_RETRY_AFTER:
        return None
    return asked + random.uniform(0.1, 0.5) * 2.0 ** min(retries, 4)
