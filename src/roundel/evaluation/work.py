"""Collects the tool calls and results of an attempt, at every depth."""

from collections.abc import Awaitable, Callable
from typing import Any

from roundel.chat.exchange import Request, Response
from roundel.chat.responder import Middleware, Respond
from roundel.chat.updates import Emit, MessageDone, SubagentUpdate, Update
from roundel.content.messages import Message, ToolCall
from roundel.tools.context import ToolContext


class Work(Middleware):
    """Goes around an agent. Updates show what models asked for, and a hook shows the calls that code made."""

    cache_key = ()

    def __init__(self) -> None:
        self._messages: dict[str, Message] = {}
        self._by_hook: dict[str, ToolCall] = {}

    @property
    def messages(self) -> list[Message]:
        """Those with calls or results, in the order in which they were made."""
        asked = {
            call.id for id, message in self._messages.items() if id not in self._by_hook for call in message.tool_calls
        }
        repeats = {id for id, call in self._by_hook.items() if call.id in asked}
        return [message for id, message in self._messages.items() if id not in repeats]

    def add(self, message: Message) -> None:
        if message.tool_calls or message.tool_results:
            self._messages[message.id] = message

    async def __call__(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        def listen(update: Update) -> None:
            inner = update
            while type(inner) is SubagentUpdate:
                inner = inner.update
            if type(inner) is MessageDone:
                self.add(inner.message)
            emit(update)

        return await call_next(request.replace(hooks=(*request.hooks, self._note_call)), listen)

    def _note_call(self, ctx: ToolContext, call_next: Callable[[], Awaitable[Any]]) -> Awaitable[Any]:
        id = f"call of {ctx.result_id}"
        self._by_hook[id] = ctx.call
        self.add(Message("assistant", [ctx.call], id))
        return call_next()
