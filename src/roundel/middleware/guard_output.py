"""Holds what a run says until a guard's checks have allowed it."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from msgspec import json

from roundel.chat.announcer import checked, spell_out
from roundel.chat.exchange import Request, Response
from roundel.chat.guards import redacted
from roundel.chat.responder import BaseGuard, Respond
from roundel.chat.updates import (
    CallDelta,
    CallStarted,
    Custom,
    Emit,
    MessageDone,
    Progress,
    ReasoningDelta,
    StateChanged,
    SubagentUpdate,
    TextDelta,
    Update,
    discard,
)
from roundel.chat.watch import Watch
from roundel.content.messages import Message, ToolCall
from roundel.errors import Blocked, ToolError
from roundel.middleware.checks import Check, Checker
from roundel.middleware.rewriting import text_of_data, texts_in
from roundel.sessions.session import Session
from roundel.sessions.state import EMPTY
from roundel.tools.results import error_result, to_result

_DELTAS = (TextDelta, ReasoningDelta, CallStarted, CallDelta)
_WITHHELD = "The tool ran, but a guard withheld its result."


class OutputWatch(Watch):
    """One `Guard` in one run. It checks each text once. After a text is `blocked`, no model or tool is called."""

    def __init__(self, guard: BaseGuard, checks: Sequence[Check], checker: Checker, session: Session | None) -> None:
        super().__init__(guard)
        self.blocked: Blocked | None = None
        self._checks = checks
        self._checker = checker
        self._allowed: set[str] = set()
        self._session = session
        self._allowed_state: bytes | None = None

    def unchecked(self, texts: Sequence[str]) -> list[str]:
        return [text for text in texts if text not in self._allowed]

    async def check_texts(self, texts: Sequence[str]) -> None:
        self._raise_if_blocked()
        try:
            await self._ask(texts)
        except Blocked as blocked:
            self.blocked = blocked
            raise

    async def check(self, message: Message) -> None:
        await self._ask(texts_in(message))

    async def model_call(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        if not self._checks:
            return await call_next(request, emit)
        self._raise_if_blocked()
        queue = _UpdateQueue(self, emit)
        if emit is not discard:
            emit = queue.emit
        try:
            response = checked(await call_next(request, emit), call_next)
            await queue.drain()
            texts = [text for message in response.messages for text in texts_in(message)]
            texts += [approval.message for approval in response.approvals if approval.message]
            await self.check_texts(texts)
        except Exception:
            await queue.drain()  # what ran before the failure is still shown
            raise
        finally:
            queue.close()
        return response

    async def tool_call(self, call: ToolCall, call_next: Callable[[], Awaitable[Any]]) -> Any:
        if not self._checks:
            return await call_next()
        self._raise_if_blocked()
        try:
            value = await self._with_allowed_state(call_next)
        except ToolError as error:
            if str(error) == _WITHHELD or await self._allows([f"Error: {error}"]):
                raise
        else:
            if isinstance(value, Iterator):
                value = list(value)
            if await self._allows(texts_in(Message("tool", [to_result(call, value)]))):
                return value
        self._allowed.add(error_result(call, f"Error: {_WITHHELD}").content)
        raise ToolError(_WITHHELD)

    async def _with_allowed_state(self, call_next: Callable[[], Awaitable[Any]]) -> Any:
        """Run a tool, and undo its change to the session's state if that is blocked: clients are shown the state."""
        session = self._session
        if session is None:
            return await call_next()
        if self._allowed_state is None:
            self._allowed_state = _encoded(session.state)
        try:
            value = await call_next()
        except Exception:
            await self._check_state(session)
            raise
        await self._check_state(session)
        return value

    async def _check_state(self, session: Session) -> None:
        state = _encoded(session.state)
        if state == self._allowed_state:
            return
        if await self._allows(text_of_data(json.decode(state))):
            self._allowed_state = state
        else:
            session.state = json.decode(self._allowed_state or EMPTY)

    async def _allows(self, texts: Sequence[str]) -> bool:
        try:
            await self._ask(texts)
        except Blocked:
            return False
        return True

    async def _ask(self, texts: Sequence[str]) -> None:
        new = self.unchecked(texts)
        await self._checker.ask(self._checks, redacted(new))
        self._allowed.update(new)

    def _raise_if_blocked(self) -> None:
        if self.blocked:
            raise Blocked(self.blocked.words)


class _UpdateQueue:
    """Lets updates out in their order, each once its text is allowed. A message is spelled out when it is whole."""

    def __init__(self, watch: OutputWatch, emit: Emit) -> None:
        self._watch = watch
        self._emit = emit
        self._waiting: deque[Update] = deque()
        self._task: asyncio.Task[None] | None = None

    def emit(self, update: Update) -> None:
        inner = _innermost(update)
        if isinstance(inner, _DELTAS):
            return
        if not self._waiting and not self._watch.unchecked(_texts_of(inner)):
            _let_out(update, self._emit)
            return
        self._waiting.append(update)
        if len(self._waiting) == 1:
            self._task = asyncio.create_task(self._work())

    async def drain(self) -> None:
        while self._task and self._waiting:
            await self._task

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def _work(self) -> None:
        while self._waiting:
            update = self._waiting[0]
            texts = self._watch.unchecked(_texts_of(_innermost(update)))
            with suppress(Blocked):  # the watch has noted it, and ends the run
                if texts:
                    await self._watch.check_texts(texts)
                _let_out(update, self._emit)
            self._waiting.popleft()


def _encoded(state: object) -> bytes:
    """The state as JSON. A value that is not JSON is no error here: publishing the state reports it."""
    return json.encode(state, enc_hook=repr)


def _innermost(update: Update) -> Update:
    while type(update) is SubagentUpdate:
        update = update.update
    return update


def _let_out(update: Update, emit: Emit) -> None:
    if type(update) is SubagentUpdate:
        _let_out(update.update, lambda inner: emit(SubagentUpdate(update.subagent_id, inner)))
        return
    if type(update) is MessageDone:
        spell_out(update.message, emit)
    emit(update)


def _texts_of(update: Update) -> list[str]:
    if type(update) is MessageDone:
        return texts_in(update.message)
    if type(update) is Progress:
        return text_of_data([update.message, update.data])
    if type(update) is Custom:
        return text_of_data(update.value)
    if type(update) is StateChanged:
        return text_of_data(update.state)
    return []
