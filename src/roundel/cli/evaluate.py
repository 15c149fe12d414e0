"""`roundel eval`."""

import hashlib
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from roundel import Agent, ChatClient, as_chat_client, evaluation, providers
from roundel._util import run_blocking
from roundel.cli.output import complain, note
from roundel.cli.targets import load
from roundel.errors import UsageError
from roundel.evaluation.errors import JournalError
from roundel.evaluation.report import checked_threshold, report_path
from roundel.hosting import Caller, Host

_FUNCTION: Any = Callable
_EXACT = {
    "equals": evaluation.Equals,
    "contains": evaluation.Contains,
    "regex": evaluation.Regex,
    "tool_calls": evaluation.ToolCalls,
}
_JUDGED = {
    "relevance": evaluation.Relevance,
    "coherence": evaluation.Coherence,
    "groundedness": evaluation.Groundedness,
    "correctness": evaluation.Correctness,
    "rubric": evaluation.Rubric,
}
_CHECKS = f"One of {', '.join([*_EXACT, *_JUDGED])}; NAME=TEXT; or module:object for your own."


def evaluate(
    target: Annotated[str, Argument(help="module:object, for an agent, a client, a function or a Host.")],
    cases: Annotated[Path, Argument(help="A JSONL, CSV or YAML file.")],
    check: Annotated[list[str], Option("--check", "-c", help=f"{_CHECKS} May be repeated.")],
    agent: Annotated[str | None, Option(help="With a Host, the name of the agent.")] = None,
    user: Annotated[str | None, Option(help="With a Host, the user who asks.")] = None,
    tenant: Annotated[str | None, Option(help="That user's tenant.")] = None,
    scope: Annotated[list[str] | None, Option(help="A scope that the user has. May be repeated.")] = None,
    judge: Annotated[str | None, Option(help="module:object, for the agent or client that judges.")] = None,
    judge_model: Annotated[str | None, Option(help="Or a model that judges, such as openai:NAME.")] = None,
    threshold: Annotated[float, Option(help="Exit with 1 under this pass rate, from 0 to 1.")] = 1,
    report: Annotated[list[Path] | None, Option(help="Write a .json, .xml or .html file. May be repeated.")] = None,
    baseline: Annotated[Path | None, Option(help="An earlier .json report to compare with.")] = None,
    repeats: Annotated[int, Option(help="How often to ask each case.")] = 1,
    concurrency: Annotated[int, Option(help="How many to ask at once.")] = 8,
    timeout: Annotated[float, Option(help="Seconds for the target, and for each check.")] = 900,
    approve: Annotated[bool | None, Option("--approve/--refuse", help="The answer to every approval.")] = None,
    journal: Annotated[Path | None, Option(help="Keep finished results here, and skip them on every rerun.")] = None,
    fresh: Annotated[bool, Option("--fresh", help="Do not continue an unfinished run.")] = False,
    target_version: Annotated[str | None, Option(help="Stands for what the journal cannot see.")] = None,
    encoding: Annotated[str, Option(help="That of the cases file.", show_default="UTF-8")] = "utf-8-sig",
) -> None:
    """Score an agent, a client, a function or a hosted agent on a file of cases.

    After a run that was cut short, or that failed with errors, the same command skips the finished cases.
    """
    # Every mistake is found before the first model call is paid for.
    checked_threshold(threshold)
    if fresh and journal:
        raise UsageError("Give --fresh or --journal, not both. To start a journal again, delete its file.")
    paths = [report_path(path) for path in report or ()]
    inputs = {path.resolve() for path in (cases, journal) if path}
    for path in paths:
        if path.resolve() in inputs:
            raise UsageError(f"A report would replace {path.resolve().name}. Give it another name.")
    earlier = evaluation.Report.load(baseline) if baseline else None
    loaded = evaluation.load_cases(cases, encoding=encoding)
    found = load(target, Agent, ChatClient, _FUNCTION)
    judge_client = _judge(judge, judge_model)
    host = found if isinstance(found, Host) else None
    if host and not (agent and user):
        raise UsageError(f"{target} is a Host. Say which agent to ask, and as whom, with --agent and --user.")
    if not host and (agent or user or tenant or scope):
        raise UsageError(f"--agent, --user, --tenant and --scope are for a Host, and {target} is not one.")
    caller = Caller(user, tenant, scope or ()) if user else None
    evaluators = [evaluator for each in check for evaluator in _evaluators(each, judge_client)]
    name = f"{target} {agent}" if host else target
    unfinished = _automatic_journal(name, cases)
    if fresh:
        unfinished.unlink(missing_ok=True)

    async def run() -> evaluation.Report:
        async with AsyncExitStack() as clients:
            for each in (found, judge_client):
                if isinstance(each, ChatClient):
                    await clients.enter_async_context(each)
            start = partial(
                evaluation.evaluate,
                agent or found,
                loaded,
                evaluators,
                host=host,
                caller=caller,
                concurrency=concurrency,
                repeats=repeats,
                timeout=timeout,
                approve=approve,
                version=target_version,
                name=name,
            )
            if journal:
                return await start(journal=journal)
            return await _continuing(start, unfinished)

    outcome = run_blocking(run)
    print(outcome.table(earlier))
    for path in paths:
        outcome.save(path, baseline=earlier)
    passes = outcome.passes(threshold)
    if not journal and unfinished.exists():
        some_are_errors = 0 < outcome.overall.errors < len(outcome.results)
        if some_are_errors and not passes:
            note("The same command will try only the errors again. Add --fresh to ask every case.")
        else:
            # No journal can see a database or a server change, so one that nobody asked for must not outlive its run.
            unfinished.unlink(missing_ok=True)
    if not passes:
        complain(outcome.verdict(threshold))
        raise Exit(1)


def _automatic_journal(name: str, cases: Path) -> Path:
    """Where a run without --journal keeps its results until it has finished."""
    digest = hashlib.sha256(repr((name, cases.resolve())).encode()).hexdigest()
    return Path(f".roundel-eval-{digest[:12]}")


async def _continuing(start: Callable[..., Awaitable[evaluation.Report]], file: Path) -> evaluation.Report:
    """Run with a journal if one can be kept. It cannot for a remote agent with no version, or in a read-only folder."""
    try:
        return await start(journal=file)
    except JournalError:
        return await start()


def _judge(named: str | None, model: str | None) -> ChatClient | None:
    if named and model:
        raise UsageError("Give --judge or --judge-model, not both.")
    if model:
        return providers.client_for(model)
    if not named:
        return None
    found: Agent | ChatClient = load(named, Agent, ChatClient)
    if isinstance(found, Agent):
        return as_chat_client(found)
    return found


def _evaluators(given: str, judge: ChatClient | None) -> list[Any]:
    name, _, text = given.partition("=")
    arguments = [text] if text else []
    if name in _EXACT:
        return [_EXACT[name](*arguments)]
    if name in _JUDGED:
        if judge is None:
            raise UsageError(f"The check {name} needs --judge or --judge-model.")
        if text and name != "rubric":
            raise UsageError(f"The check {name} takes no text. For a criterion of your own, write rubric=TEXT.")
        return [_JUDGED[name](judge, *arguments)]
    if ":" not in name:
        raise UsageError(f"There is no check {name!r}. {_CHECKS}")
    found = load(given, evaluation.Evaluator, list, tuple, _FUNCTION)
    if isinstance(found, list | tuple):
        return list(found)
    return [found]
