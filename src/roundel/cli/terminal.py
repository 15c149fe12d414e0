"""A conversation with any agent, in the terminal."""

import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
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
    at_keyboard = sys.stdin.isatty()
    if at_keyboard:
        with suppress(ImportError):
            import readline  # noqa: F401 - importing it gives input() line editing and history
        note("Ctrl-C stops an answer. Ctrl-D leaves.")
    lines = iter(partial(ask, "> "), None) if at_keyboard else sys.stdin
    for line in lines:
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
        """Take a run's failure out of the log of a host in this process, to show it in place of the client's error."""
        if record.funcName != failures.report.__name__ or record.levelno < logging.ERROR:
            return True
        found = [argument for argument in record.args or () if isinstance(argument, RoundelError)]
        causes.extend(found)
        return not found

    def explain(error: RoundelError) -> RoundelError:
        if isinstance(error, RemoteAgentError) and error.upstream_status == 401:
            return UsageError(f"{url} refused the request (401). Pass a valid key with --key or ROUNDEL_API_KEY.")
        if causes:
            return causes.pop()
        return error

    failures.log.addFilter(keep_cause)
    try:
        session = agent.join(thread) if thread else None
        converse(agent, background, session, explain, after_turn)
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
    is_mid_line = False
    try:
        async with updates:
            async for update in updates:
                notes = _notes(update)
                if update.text:
                    print(plain(update.text), end="", flush=True)
                    is_mid_line = True
                elif is_mid_line and (notes or type(update) is MessageDone):
                    print(flush=True)
                    is_mid_line = False
                for each in notes:
                    note(f"[{each}]")
            return await updates.response()
    finally:
        if is_mid_line:
            print(flush=True)


def _notes(update: Update) -> list[str]:
    if type(update) is MessageDone:
        calls = [_as_code(call) for call in update.message.tool_calls]
        results = [f"-> {result.content}" for result in update.message.tool_results]
        sources = dict.fromkeys(f"source: {each.title or each.url}" for each in update.message.citations)
        return [_shortened(text) for text in [*calls, *results, *sources]]
    if type(update) is SubagentStarted:
        return [f"asking {update.name}"]
    if isinstance(update, Notice | Progress):
        return [update.message]
    return []


def _shortened(text: str) -> str:
    if len(text) > 200:
        return f"{text[:200]}..."
    return text


def _as_code(call: ToolCall) -> str:
    arguments = ", ".join(f"{name}={value!r}" for name, value in call.arguments.items())
    return f"{call.name}({arguments})"


def decide(approval: Approval) -> Answer:
    """Only a yes approves. The end of input refuses, and so does other text, which becomes the reason."""
    question = approval.message or "Go on?"
    if approval.call:
        question = f"Allow {_as_code(approval.call)}?"
    if approval.schema is not None:
        return _ask_for_value(approval, approval.message or question)
    reply = (ask(f"{one_line(question)} [y/N] ") or "").strip()
    if is_yes(reply):
        return approval.approve()
    if reply.lower() in ("", "n", "no"):
        return approval.refuse()
    return approval.refuse(reply)


def _ask_for_value(approval: Approval, question: str) -> Answer:
    is_text = (approval.schema or {}).get("type") == "string"
    if not is_text:
        question += f" (JSON for {json.encode(approval.schema).decode()})"
    while True:
        reply = (ask(f"{one_line(question)} ") or "").strip()
        if not reply:
            return approval.refuse()
        if is_text:
            return approval.answer(reply)
        try:
            return approval.answer(json.decode(reply))
        except DecodeError as error:
            complain(f"{error}. An empty line declines.")
