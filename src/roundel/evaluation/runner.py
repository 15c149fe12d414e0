"""Asks and scores every case, a few at a time."""

import asyncio
import copy
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from msgspec import Struct, structs

from roundel.chat.metering import metering
from roundel.content.usage import Usage
from roundel.errors import RoundelError, UsageError
from roundel.evaluation.attempts import Approve, Attempt, Hosted, Target, attempt
from roundel.evaluation.basis import field_digests, watched
from roundel.evaluation.cases import Case, as_text, without_ids
from roundel.evaluation.checks import Evaluator, Score
from roundel.evaluation.journal import Journal
from roundel.evaluation.results import Result

T = TypeVar("T")
log = logging.getLogger("roundel.evaluation")


class Job(Struct, frozen=True):
    """One repeat of one case. `id` is shown in reports, and `key` is a digest of the case's content."""

    id: str
    key: str
    repeat: int
    case: Case


@dataclass
class Runner:
    """Runs jobs against one target. What the target or an evaluator raises becomes an error in that job's result."""

    target: Target | Hosted
    evaluators: dict[str, Evaluator]
    approve: Approve
    timeout: float | None

    async def run_all(
        self, jobs: list[Job], concurrency: int, journal: Journal | None, advance: Callable[[], None]
    ) -> list[Result]:
        """The jobs' results, in order. `advance` is called as each is finished."""
        results: dict[int, Result] = {}
        waiting = enumerate(jobs)  # shared by the workers

        async def work() -> None:
            for index, job in waiting:
                results[index] = await self._reuse_or_run(job, journal)
                advance()

        async with asyncio.TaskGroup() as workers:
            for _ in range(min(concurrency, len(jobs))):
                workers.create_task(work())
        return [results[index] for index in range(len(jobs))]

    async def _reuse_or_run(self, job: Job, journal: Journal | None) -> Result:
        if journal and (job.key, job.repeat) in journal.finished:
            earlier = journal.finished[job.key, job.repeat]
            return structs.replace(earlier, id=job.id, reused=True)
        result = await self._run(job)
        if journal and result.status != "error":
            journal.add(result)
        await asyncio.sleep(0)  # a target that never waits must still let a cancellation in
        return result

    async def _run(self, job: Job) -> Result:
        case = job.case
        errors: dict[str, str] = {}
        reads = {name: set(evaluator.reads) for name, evaluator in self.evaluators.items() if evaluator.applies(case)}
        asked = storable(as_text(without_ids(case.input)))
        expected = None if case.expected is None else storable(as_text(case.expected))
        result = Result(job.id, job.key, job.repeat, asked, expected, errors=errors, fields=field_digests(case))

        started = time.perf_counter()
        usages: list[Usage] = []
        with metering(usages.append):
            answer = await self._guarded(self._attempt(case), "target", errors)
        result = structs.replace(result, seconds=time.perf_counter() - started, tokens=_tokens(usages))

        if answer is not None:
            result = await self._scored(result, answer, reads)
        return structs.replace(result, reads={name: sorted(fields) for name, fields in reads.items()})

    async def _scored(self, result: Result, answer: Attempt, reads: dict[str, set[str]]) -> Result:
        """The result with its answer and its scores. The metadata that each check reads is added to `reads`."""
        scores: dict[str, Score] = {}
        judge_usages: list[Usage] = []
        for name in reads:
            shown = structs.replace(answer, case=watched(answer.case, reads[name]))
            with metering(judge_usages.append):
                score = await self._guarded(_score(self.evaluators[name], shown), name, result.errors)
            if score is not None:
                scores[name] = score
        return structs.replace(
            result,
            output=storable(answer.text),
            tool_calls=[storable(f"{call.name} {as_text(call.arguments)}") for call in answer.tool_calls],
            scores=scores,
            tokens=max(result.tokens, answer.usage.total_tokens),  # a target may call a model through an SDK of its own
            judge_tokens=_tokens(judge_usages),
        )

    async def _attempt(self, case: Case) -> Attempt:
        if not isinstance(case.input, dict | list):
            return await attempt(self.target, case, self.approve)
        # A function that changes its input must not change what the checks and the next repeat see.
        answer = await attempt(self.target, structs.replace(case, input=copy.deepcopy(case.input)), self.approve)
        return structs.replace(answer, case=case)

    async def _guarded(self, work: Awaitable[T], name: str, errors: dict[str, str]) -> T | None:
        """Await `work` within the time-out. If it fails, put the cause in `errors` under `name`, and give None."""
        limit = asyncio.timeout(self.timeout)
        try:
            async with limit:
                return await work
        except (Exception, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            log.debug("%s failed.", name, exc_info=True)
            if limit.expired():
                errors[name] = f"No answer within {self.timeout} seconds."
            elif isinstance(error, RoundelError):
                errors[name] = storable(str(error))
            else:
                errors[name] = storable(f"{type(error).__name__}: {error}")
            return None


async def _score(evaluator: Evaluator, answer: Attempt) -> Score:
    score = await evaluator.score(answer)
    if not isinstance(score, Score):
        raise UsageError(f"An evaluator returns a Score, not {type(score).__name__}.")
    return Score(
        passed=bool(score.passed),
        reason=storable(str(score.reason)),
        value=None if score.value is None else float(score.value),
        grade=storable(str(score.grade)),
        rubric=storable(str(score.rubric)),
    )


def _tokens(usages: list[Usage]) -> int:
    return sum(usage.total_tokens for usage in usages)


def storable(text: str) -> str:
    """The text with each lone surrogate spelled out, since JSON cannot hold one."""
    if text.isascii():
        return text
    return text.encode(errors="backslashreplace").decode()
