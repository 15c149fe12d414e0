"""`evaluate`: checks its arguments, runs the cases and makes the report."""

import hashlib
import inspect
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager
from datetime import UTC, datetime
from typing import Any, TypeAlias

from msgspec import json, structs

from roundel._util import run_blocking
from roundel.agents.agent import Agent
from roundel.chat.client import ChatClient
from roundel.content.caller import Caller
from roundel.errors import UsageError
from roundel.evaluation.attempts import Approve, Hosted, Target, refuse_shared_session
from roundel.evaluation.basis import definition_of
from roundel.evaluation.cases import Case, as_cases, without_ids
from roundel.evaluation.checks import Evaluator
from roundel.evaluation.files import load_cases
from roundel.evaluation.fingerprint import Fingerprint
from roundel.evaluation.function_check import Check
from roundel.evaluation.hosted import AgentHost
from roundel.evaluation.journal import open_journal
from roundel.evaluation.report import Report
from roundel.evaluation.runner import Job, Runner, storable

Cases: TypeAlias = str | os.PathLike[str] | Iterable[Case | Mapping[str, Any] | str]
Evaluators: TypeAlias = Evaluator | Callable[..., Any] | Iterable[Evaluator | Callable[..., Any]]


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
        checks = _by_name(evaluators, loaded)
        runner = Runner(opened, checks, approve, timeout)
        jobs = list(_jobs(loaded, repeats))
        as_given = {check: definition_of(evaluator) for check, evaluator in checks.items()}
        started_at = datetime.now(UTC).isoformat(timespec="seconds")
        started = time.perf_counter()
        setup: object = opened
        if isinstance(opened, Hosted):
            setup = opened.agent.setup
            name = name or opened.agent.name
            concurrency = min(concurrency, opened.agent.most_at_once)
        opened_journal = None
        if journal:
            opened_journal = stack.enter_context(open_journal(journal, (setup, checks, approve), version))
        advance = stack.enter_context(_progress(len(jobs), progress))
        try:
            results = await runner.run_all(jobs, concurrency, opened_journal, advance)
        except* OSError as errors:
            raise UsageError(f"The journal {journal} cannot be written: {errors.exceptions[0]}.") from None
        seconds = time.perf_counter() - started

    title = name or getattr(target, "name", None) or getattr(target, "__name__", type(target).__name__)
    # A check that counts its calls has changed by being run, and is still the same check to the next run.
    definitions = {check: sorted({as_given[check], definition_of(evaluator)}) for check, evaluator in checks.items()}
    return Report(storable(str(title)), started_at, list(checks), results, seconds, definitions)


def evaluate_sync(target: Target | str, cases: Cases, evaluators: Evaluators, **settings: Any) -> Report:
    """`evaluate`, for scripts and tests that have no event loop."""
    return run_blocking(lambda: evaluate(target, cases, evaluators, **settings))


async def _open_target(
    stack: AsyncExitStack, target: Target | str, host: AgentHost | None, caller: Caller | None
) -> Target | Hosted:
    if host is not None or caller is not None:
        if not isinstance(host, AgentHost) or caller is None:
            raise UsageError('A hosted agent needs both its Host and a Caller: evaluate("name", ..., host=, caller=).')
        return Hosted(await stack.enter_async_context(host.trial(target, caller)))
    advice = 'For one of a host\'s agents, write evaluate("name", ..., host=host, caller=caller).'
    if not isinstance(target, Agent | ChatClient):
        if not callable(target):
            kind = type(target).__name__
            raise UsageError(f"A target is an agent, a chat client or a function, not {kind}. {advice}")
        if not _takes_one_argument(target):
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
    """The evaluators, each under a name of its own. Raises if one applies to no case, or none applies to a case."""
    if not cases:
        raise UsageError("There are no cases to evaluate.")
    named: dict[str, Evaluator] = {}
    if not isinstance(given, Iterable):
        given = [given]
    for evaluator in map(_as_evaluator, given):
        if not any(map(evaluator.applies, cases)):
            raise UsageError(f"The check {evaluator.name} would score nothing: no case has {evaluator.needs!r}.")
        name = _unused_name(storable(evaluator.name), taken={*named, "target", "overall"})
        named[name] = evaluator
    if not named:
        raise UsageError("There are no evaluators, so nothing would be checked.")
    for number, case in enumerate(cases, 1):
        if not any(evaluator.applies(case) for evaluator in named.values()):
            needs = " or ".join(sorted({repr(evaluator.needs) for evaluator in named.values()}))
            raise UsageError(f"No check applies to case {case.id or number}. Give it {needs}, or remove it.")
    return named


def _as_evaluator(given: object) -> Evaluator:
    if isinstance(given, Evaluator):
        return given
    if isinstance(given, type) or not callable(given):
        raise UsageError(f"An evaluator is an object such as Equals(), or a function, not {given!r}.")
    return Check(given)


def _unused_name(wanted: str, taken: set[str]) -> str:
    name = wanted
    number = 1
    while name in taken:
        number += 1
        name = f"{wanted}_{number}"
    return name


def _jobs(cases: list[Case], repeats: int) -> Iterator[Job]:
    """A job for each repeat of each case. Its key comes from the case's content, so it stays when the case moves."""
    copies: Counter[str] = Counter()
    ids = Counter(str(case.id) for case in cases if case.id is not None)
    twice = [case_id for case_id, count in ids.items() if count > 1]
    if twice:
        raise UsageError(f"Two cases have the id {twice[0]!r}. Give each its own.")
    for number, case in enumerate(cases, 1):
        digest = _content_digest(case)
        copies[digest] += 1
        if case.id is None:
            case_id = f"case-{number}"
            while case_id in ids:
                case_id += "'"
        else:
            case_id = storable(str(case.id))
        for repeat in range(1, repeats + 1):
            yield Job(case_id, f"{digest}-{copies[digest]}", repeat, case)


def _content_digest(case: Case) -> str:
    content = structs.replace(case, input=without_ids(case.input))
    try:
        return hashlib.sha256(json.encode(content)).hexdigest()[:32]
    except (TypeError, ValueError):
        return Fingerprint(content).state[:32]


@contextmanager
def _progress(total: int, shown: bool | None) -> Iterator[Callable[[], None]]:
    """Gives a function that moves the progress bar on by one."""
    if shown is None:
        shown = sys.stderr.isatty()
    if not shown:
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = ("Evaluating", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True))
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        yield lambda: bar.advance(task)
