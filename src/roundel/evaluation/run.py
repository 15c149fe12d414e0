"""Runs every case, a few at a time."""

import asyncio
import copy
import hashlib
import inspect
import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager
from datetime import UTC, datetime
from typing import Any, TypeAlias, TypeVar

from msgspec import json, structs

from roundel._util import run_blocking
from roundel.agents.agent import Agent
from roundel.chat.client import ChatClient
from roundel.chat.metering import metering
from roundel.content.caller import Caller
from roundel.content.usage import Usage
from roundel.errors import RoundelError, UsageError
from roundel.evaluation.attempts import Approve, Attempt, Hosted, Target, attempt, refuse_shared_session
from roundel.evaluation.basis import definition_of, field_digests, watched
from roundel.evaluation.cases import Case, as_cases, as_text, without_ids
from roundel.evaluation.checks import Check, Evaluator, Score
from roundel.evaluation.files import load_cases
from roundel.evaluation.fingerprint import Fingerprint
from roundel.evaluation.hosted import AgentHost
from roundel.evaluation.journal import Journal, open_journal
from roundel.evaluation.report import Report
from roundel.evaluation.results import Result

T = TypeVar("T")
Cases: TypeAlias = str | os.PathLike[str] | Iterable[Case | Mapping[str, Any] | str]
Evaluators: TypeAlias = Evaluator | Callable[..., Any] | Iterable[Evaluator | Callable[..., Any]]
_Job: TypeAlias = tuple[str, str, int, Case]  # with its id, its key and its repeat
log = logging.getLogger("roundel.evaluation")


async def evaluate(
    target: Target | str,
    cases: Cases,
    evaluators: Evaluators,
    *,
    host: AgentHost | None = None,
    caller: Caller | None = None,
    concurrency: int = 8,
    repeats: int = 1,
    timeout: float | None = 900,
    approve: Approve = None,
    journal: str | os.PathLike[str] | None = None,
    version: str | None = None,
    progress: bool | None = None,
    name: str | None = None,
) -> Report:
    """Ask the target each case and score its answers. A target or evaluator that fails makes that attempt an error.

    Args:
        target: An agent, a chat client, or a function of the case's input. With `host`, one of its agents.
        cases: A file's path, or the cases.
        evaluators: `Evaluator`s, or functions as `Check` takes them.
        host: Runs the agent for `caller`, with their services and limits. It stores no thread, and records the usage.
        caller: Who asks, with `host`. Neither `auth` nor `authorize` applies.
        concurrency: How many attempts are under way at once.
        repeats: How often each case is asked.
        timeout: Seconds for the target, and again for each evaluator.
        approve: The answer to every approval, or a function that gives it. Without one, a pause is an error.
        journal: A file that keeps finished results. A rerun reuses them while the case, the target and the
            evaluators are unchanged. Errors always run again.
        version: Stands for what the journal cannot see, such as a database or a server. Change it when they change.
        progress: Whether to show a bar on stderr. By default, if that is a terminal.
        name: The report's title.
    """
    _check_settings(concurrency, repeats, timeout)
    async with AsyncExitStack() as stack:
        opened = await _open_target(stack, target, host, caller)
        loaded = load_cases(cases) if isinstance(cases, str | os.PathLike) else as_cases(cases)
        runner = _Runner(opened, _by_name(evaluators, loaded), approve, timeout)
        jobs = [(id, key, repeat, case) for id, key, case in _identified(loaded) for repeat in range(1, repeats + 1)]
        as_given = {check: definition_of(evaluator) for check, evaluator in runner.evaluators.items()}
        started, clock = datetime.now(UTC).isoformat(timespec="seconds"), time.perf_counter()
        setup: object = opened
        if isinstance(opened, Hosted):
            setup = opened.agent.setup
            name = name or opened.agent.name
            concurrency = min(concurrency, opened.agent.most_at_once)
        kept = None
        if journal:
            kept = stack.enter_context(open_journal(journal, (setup, runner.evaluators, approve), version))
        advance = stack.enter_context(_progress(len(jobs), progress))
        try:
            ordered = await runner.run_all(jobs, concurrency, kept, advance)
        except* OSError as errors:
            raise UsageError(f"The journal {journal} cannot be written: {errors.exceptions[0]}.") from None
        seconds = time.perf_counter() - clock

    title = name or getattr(target, "name", None) or getattr(target, "__name__", type(target).__name__)
    # A check that counts its calls has changed by being run, and is still the same check to the next run.
    definitions = {check: sorted({as_given[check], definition_of(each)}) for check, each in runner.evaluators.items()}
    return Report(_storable(str(title)), started, list(runner.evaluators), ordered, seconds, definitions)


def evaluate_sync(target: Target | str, cases: Cases, evaluators: Evaluators, **settings: Any) -> Report:
    """`evaluate`, for scripts and tests that have no event loop."""
    return run_blocking(lambda: evaluate(target, cases, evaluators, **settings))


class _Runner:
    def __init__(
        self, target: Target | Hosted, evaluators: dict[str, Evaluator], approve: Approve, timeout: float | None
    ) -> None:
        self.target, self.evaluators, self.approve, self.timeout = target, evaluators, approve, timeout

    async def run_all(
        self, jobs: list[_Job], concurrency: int, journal: Journal | None, advance: Callable[[], None]
    ) -> list[Result]:
        """The jobs' results, in order."""
        results: dict[int, Result] = {}
        waiting = enumerate(jobs)

        async def work() -> None:
            for index, (id, key, repeat, case) in waiting:
                if journal and (earlier := journal.finished.get((key, repeat))):
                    results[index] = structs.replace(earlier, id=id, reused=True)
                else:
                    results[index] = result = await self.run(id, key, repeat, case)
                    if journal and result.status != "error":
                        journal.add(result)
                    await asyncio.sleep(0)  # a target that never waits must still let a cancellation in
                advance()

        async with asyncio.TaskGroup() as workers:
            for _ in range(min(concurrency, len(jobs))):
                workers.create_task(work())
        return [results[index] for index in range(len(jobs))]

    async def run(self, id: str, key: str, repeat: int, case: Case) -> Result:
        errors: dict[str, str] = {}
        reads = {name: set(evaluator.reads) for name, evaluator in self.evaluators.items() if evaluator.applies(case)}
        asked = _storable(as_text(without_ids(case.input)))
        expected = None if case.expected is None else _storable(as_text(case.expected))
        result = Result(id, key, repeat, asked, expected, errors=errors, fields=field_digests(case))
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
            output=_storable(answer.text),
            tool_calls=[_storable(f"{call.name} {as_text(call.arguments)}") for call in answer.tool_calls],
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
        limit = asyncio.timeout(self.timeout)
        try:
            async with limit:
                return await work
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
                raise
            log.debug("%s failed.", name, exc_info=True)
            cause = str(error) if isinstance(error, RoundelError) else f"{type(error).__name__}: {error}"
            errors[name] = f"No answer within {self.timeout} seconds." if limit.expired() else _storable(cause)
            return None


async def _score(evaluator: Evaluator, answer: Attempt) -> Score:
    score = await evaluator.score(answer)
    if not isinstance(score, Score):
        raise UsageError(f"An evaluator returns a Score, not {type(score).__name__}.")
    value = None if score.value is None else float(score.value)
    reason, grade, rubric = (_storable(str(text)) for text in (score.reason, score.grade, score.rubric))
    return Score(bool(score.passed), reason, value, grade, rubric)


def _tokens(usages: list[Usage]) -> int:
    return sum(usage.total_tokens for usage in usages)


def _storable(text: str) -> str:
    """JSON cannot hold half of a surrogate pair."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


async def _open_target(
    stack: AsyncExitStack, target: Target | str, host: AgentHost | None, caller: Caller | None
) -> Target | Hosted:
    if host is not None or caller is not None:
        if not isinstance(host, AgentHost) or caller is None:
            raise UsageError('A hosted agent needs both its Host and a Caller: evaluate("name", ..., host=, caller=).')
        return Hosted(await stack.enter_async_context(host.trial(target, caller)))
    advice = 'For one of a host\'s agents, write evaluate("name", ..., host=host, caller=caller).'
    if not isinstance(target, Agent | ChatClient) and not callable(target):
        raise UsageError(f"A target is an agent, a chat client or a function, not {type(target).__name__}. {advice}")
    if not isinstance(target, Agent | ChatClient) and not _takes_one_argument(target):
        raise UsageError(
            f"A target is an agent, a chat client, or a function of one argument: the case's input. {advice}"
        )
    refuse_shared_session(target)
    return target


def _check_settings(concurrency: int, repeats: int, timeout: float | None) -> None:
    for setting, value in {"concurrency": concurrency, "repeats": repeats}.items():
        if not isinstance(value, int) or value < 1:
            raise UsageError(f"{setting} must be a whole number from 1 up, not {value!r}.")
    if timeout is not None and not timeout > 0:
        raise UsageError(f"timeout must be more than 0 seconds, or None, not {timeout!r}.")


def _takes_one_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind("")
    except TypeError:
        return False
    except ValueError:  # some built-in functions do not say
        pass
    return True


def _by_name(given: Evaluators, cases: list[Case]) -> dict[str, Evaluator]:
    """The evaluators, once it is sure that each has a case and each case has one."""
    if not cases:
        raise UsageError("There are no cases to evaluate.")
    named: dict[str, Evaluator] = {}
    for each in given if isinstance(given, Iterable) else [given]:
        if isinstance(each, type) or not (isinstance(each, Evaluator) or callable(each)):
            raise UsageError(f"An evaluator is an object such as Equals(), or a function, not {each!r}.")
        evaluator = each if isinstance(each, Evaluator) else Check(each)
        if not any(map(evaluator.applies, cases)):
            raise UsageError(f"The check {evaluator.name} would score nothing: no case has {evaluator.needs!r}.")
        name, number = (stem := _storable(evaluator.name)), 1
        while name in named or name in ("target", "overall"):
            name = f"{stem}_{(number := number + 1)}"
        named[name] = evaluator
    if not named:
        raise UsageError("There are no evaluators, so nothing would be checked.")
    for number, case in enumerate(cases, 1):
        if not any(evaluator.applies(case) for evaluator in named.values()):
            needs = " or ".join(sorted({repr(evaluator.needs) for evaluator in named.values()}))
            raise UsageError(f"No check applies to case {case.id or number}. Give it {needs}, or remove it.")
    return named


def _identified(cases: list[Case]) -> Iterator[tuple[str, str, Case]]:
    """Each case with its id and a key for its content. A case with no id keeps its key when it moves."""
    copies: Counter[str] = Counter()
    ids = Counter(str(case.id) for case in cases if case.id is not None)
    if twice := [id for id, count in ids.items() if count > 1]:
        raise UsageError(f"Two cases have the id {twice[0]!r}. Give each its own.")
    for number, case in enumerate(cases, 1):
        content = structs.replace(case, input=without_ids(case.input))
        try:
            digest = hashlib.sha256(json.encode(content)).hexdigest()[:32]
        except (TypeError, ValueError):
            digest = Fingerprint(content).state[:32]
        copies[digest] += 1
        id = f"case-{number}" if case.id is None else str(case.id)
        while case.id is None and id in ids:
            id += "'"
        yield _storable(id), f"{digest}-{copies[digest]}", case


@contextmanager
def _progress(total: int, shown: bool | None) -> Iterator[Callable[[], None]]:
    if not (sys.stderr.isatty() if shown is None else shown):
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = ("Evaluating", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True))
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        yield lambda: bar.advance(task)
