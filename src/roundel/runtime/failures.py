"""What a client is told about a failure, and what only the log is."""

import logging
from typing import NamedTuple

from roundel._util import new_id
from roundel.errors import RoundelError
from roundel.sessions.runs import Ending

log = logging.getLogger("roundel.hosting")


class Failure(NamedTuple):
    """A failure as a client may see it. `id` finds it in the log."""

    status: int
    code: str
    message: str
    id: str


class OutageLog:
    """For a chore that is repeated: logs its first failure, and no more until it has worked again."""

    def __init__(self, what_failed: str) -> None:
        self._what_failed = what_failed
        self._is_failing = False

    def failed(self, error: Exception) -> None:
        if not self._is_failing:
            log.warning("%s. This will be tried again: %s", self._what_failed, error)
        self._is_failing = True

    def worked(self) -> None:
        self._is_failing = False


def report(error: BaseException) -> Failure:
    """Log an error under a new id, and return its safe form."""
    kind = error if isinstance(error, RoundelError) else RoundelError
    failure = Failure(kind.status, kind.code, kind.public, new_id())
    if failure.status < 500:
        log.info("Error %s: %s: %s", failure.id, failure.code, error)
    else:
        # Our own errors name their cause, and a traceback would only bury it.
        unexpected = None if isinstance(error, RoundelError) else error
        log.error("Error %s: %s: %s", failure.id, failure.code, error, exc_info=unexpected)
    return failure


def failed(error: BaseException) -> Ending:
    """Log an error, and return the ending that a client may see."""
    failure = report(error)
    return Ending("failed", failure.code, f"{failure.message} (error {failure.id})", failure.status)
