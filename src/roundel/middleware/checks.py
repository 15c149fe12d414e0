"""Asks a guard's functions and judges about text. A check that fails blocks the text."""

import logging
import traceback
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from roundel._util import resolved
from roundel.agents.agent import Agent
from roundel.chat.ambient import current_context, within
from roundel.content.messages import labelled_data
from roundel.content.usage import Usage
from roundel.errors import Blocked, LimitError, UsageError

log = logging.getLogger("roundel.middleware")

Check: TypeAlias = Callable[[str], bool | Awaitable[bool | None] | None] | Agent
FAILED = "This could not be checked, so it was stopped. Please try again."


class CheckFailed(Blocked):
    """The text is blocked because a check failed to give a verdict."""

    def __init__(self) -> None:
        super().__init__(FAILED)


@dataclass
class Verdict:
    """Whether your instructions allow all of the texts."""

    allowed: bool


class Checker:
    """Runs a guard's checks during one run. They always run in the guard's context, wherever the text comes up."""

    def __init__(self, words: str) -> None:
        self.usages: list[Usage] = []
        self._words = words
        self._context = current_context()

    async def ask(self, checks: Sequence[Check], texts: Sequence[str]) -> None:
        """Raises `Blocked` unless every check allows every text."""
        if not texts:
            return
        context = self._context
        meters = (*context.meters, self.usages.append)
        try:
            with within(watches=(), is_judging=True, model_middleware=context.model_middleware, meters=meters):
                for check in checks:
                    if not await _allows(check, texts):
                        raise Blocked(self._words)
            return
        except Blocked as blocked:
            stop = Blocked(blocked.words)
        except LimitError:  # such as a spent budget. It fails the run, so that its caller learns the real cause
            raise
        except Exception as error:
            log_failure(error)
            stop = CheckFailed()
        raise stop  # out here, so that it carries no error that may quote the text


async def _allows(check: Check, texts: Sequence[str]) -> bool:
    if isinstance(check, Agent):
        response = await check.run(labelled_data("The texts to judge", texts), output=Verdict)
        return response.value.allowed
    for text in texts:
        verdict: object = await resolved(check(text))
        if verdict is not None and not isinstance(verdict, bool):
            raise _BadVerdictError(f"It returned {type(verdict).__name__}. Return True or False, or raise Blocked.")
        if verdict is False:
            return False
    return True


class _BadVerdictError(UsageError):
    pass


def log_failure(error: Exception) -> None:
    """Say where a guard failed, but not what the error says, which may quote the text."""
    what = str(error) if isinstance(error, _BadVerdictError) else type(error).__name__
    where = "".join(traceback.format_tb(error.__traceback__))
    log.error("A guard failed, so its text was blocked: %s\n%s", what, where)


def as_checks(given: Check | Sequence[Check] | None, name: str) -> tuple[Check, ...]:
    if given is None:
        return ()
    checks = tuple(given) if isinstance(given, list | tuple) else (given,)
    for check in checks:
        if not isinstance(check, Agent) and not callable(check):
            raise UsageError(f"{name} takes a function of the text, a judge agent, or a list of those, not {check!r}.")
    return checks
