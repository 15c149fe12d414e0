"""A conversation with any agent, in the terminal."""

import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from msgspec import DecodeError, json

from roundel import Agent, Answer, Approval, Response, RoundelError, Session, Stream, ToolCall, Update
from roundel.chat.updates import MessageDone, Notice, Progress, SubagentStarted
from roundel.cli.background import Background
from roundel.cli.output import ask, complain, is_yes, note, one_line, plain
from roundel.errors import RemoteAgentError, UsageError
from roundel.remote import AGUIAgent
from roundel.runtime import failures


def converse(
    agent: Agent,
    background: Background,
    session: Session | None = None,
    explain: Callable[[RoundelError], RoundelError] = lambda error: error,
    after_turn: Callable[[], None] = lambda: None,
) -> None:
    """Answer each line of input until it ends. At a keyboard, an error or Ctrl-C ends only the turn."""
    session = session or Session()
    if at_keyboard := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 - importing it gives input() line editing and history
        note("Ctrl-C stops an answer. Ctrl-D leaves.")
    while (line := ask("> ") if at_keyboard else sys.stdin.readline() or None) is not None:
        try:
            if line.strip():
                _take_turn(agent, background, session, line.strip())
                after_turn()
        except RoundelError as error:
            if not at_keyboard:
                raise explain(error) from None
            complain(explain(error))
        except KeyboardInterrupt:
            if not at_keyboard:
                raise
            note("Stopped.")


def converse_over_agui(
    url: str,
    headers: dict[str, str],
    background: Background,
    thread: str | None = None,
    after_turn: Callable[[], None] = lambda: None,
) -> None:
    """`converse`, with the agent at an AG-UI endpoint."""
    agent = AGUIAgent(url, headers=headers)
    causes: list[RoundelError] = []

    def keep_cause(record: logging.LogRecord) -> bool:
        """A host tells only its log why a run failed. If it is in this process, that is the one line to show."""
        reported = record.funcName == failures.report.__name__ and record.levelno >= logging.ERROR
        found = [each for each in record.args or () if reported and isinstance(each, RoundelError)]
        causes.extend(found)
        return not found

    def explain(error: RoundelError) -> RoundelError:
        if isinstance(error, RemoteAgentError) and error.upstream_status == 401:
            return UsageError(f"{url} refused the request (401). Pass a valid key with --key or ROUNDEL_API_KEY.")
        return causes.pop() if causes else error

    failures.log.addFilter(keep_cause)
    try:
        converse(agent, background, agent.join(thread) if thread else None, explain, after_turn)
    finally:
        failures.log.removeFilter(keep_cause)
        background.run(agent.aclose())


def _take_turn(agent: Agent, background: Background, session: Session, line: str) -> None:
    response = background.run(_show_run(agent, session, line, ()))
    while response.approvals:
        answers = [decide(approval) for approval in response.approvals]
        response = background.run(_show_run(agent, session, None, answers))
    if response.finish_reason == "empty":
        note("The model gave an empty reply.")


async def _show_run(agent: Agent, session: Session, line: str | None, answers: Sequence[Answer]) -> Response[Any]:
    updates: Stream[Any] = agent.stream(line, session=session, resume=answers)
    in_line = False
    try:
        async with updates:
            async for update in updates:
                notes = _notes(update)
                if update.text:
                    print(plain(update.text), end="", flush=True)
                    in_line = True
                elif in_line and (notes or type(update) is MessageDone):
                    print(flush=True)
                    in_line = False
                for each in notes:
                    note(f"[{each}]")
            return await updates.response()
    finally:
        if in_line:
            print(flush=True)


def _notes(update: Update) -> list[str]:
    if type(update) is MessageDone:
        calls = [_written(call) for call in update.message.tool_calls]
        results = [f"-> {result.content}" for result in update.message.tool_results]
        sources = dict.fromkeys(f"source: {each.title or each.url}" for each in update.message.citations)
        return [text if len(text) <= 200 else f"{text[:200]}..." for text in [*calls, *results, *sources]]
    if type(update) is SubagentStarted:
        return [f"asking {update.name}"]
    return [update.message] if isinstance(update, Notice | Progress) else []


def _written(call: ToolCall) -> str:
    return f"{call.name}({', '.join(f'{name}={value!r}' for name, value in call.arguments.items())})"


def decide(approval: Approval) -> Answer:
    """Only a yes approves. The end of input refuses, and so does other text, which becomes the reason."""
    question = f"Allow {_written(approval.call)}?" if approval.call else approval.message or "Go on?"
    if approval.schema is not None:
        return _ask_for_value(approval, approval.message or question)
    reply = (ask(f"{one_line(question)} [y/N] ") or "").strip()
    if is_yes(reply):
        return approval.approve()
    return approval.refuse(None if reply.lower() in ("", "n", "no") else reply)


def _ask_for_value(approval: Approval, question: str) -> Answer:
    is_text = (approval.schema or {}).get("type") == "string"
    form = "" if is_text else f" (JSON for {json.encode(approval.schema).decode()})"
    while reply := (ask(f"{one_line(question + form)} ") or "").strip():
        try:
            return approval.answer(reply if is_text else json.decode(reply))
        except DecodeError as error:
            complain(f"{error}. An empty line declines.")
    return approval.refuse()
