"""Collects the tool calls and results of an attempt, at every depth."""

from collections.abc import Awaitable, Callable
from typing import Any

from roundel.chat.exchange import Request, Response
from roundel.chat.responder import Middleware, Respond
from roundel.chat.updates import Emit, MessageDone, SubagentUpdate, Update
from roundel.content.messages import Message, ToolCall
from roundel.tools.context import ToolContext


class ToolRecorder(Middleware):
    """Middleware for an agent. It finds models' calls in the updates, and the calls that code made with a tool hook."""

    cache_key = ()

    def __init__(self) -> None:
        self._messages: dict[str, Message] = {}
        self._seen_by_hook: dict[str, ToolCall] = {}  # by the id of the message that was made up for each

    @property
    def messages(self) -> list[Message]:
        """Those with calls or results, in the order in which they were made."""
        asked_by_models: set[str] = set()
        for message in self._messages.values():
            if message.id not in self._seen_by_hook:
                asked_by_models.update(call.id for call in message.tool_calls)
        # The hook sees a model's calls too.
        repeats = {message_id for message_id, call in self._seen_by_hook.items() if call.id in asked_by_models}
        return [message for message in self._messages.values() if message.id not in repeats]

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
        message_id = f"call of {ctx.result_id}"
        self._seen_by_hook[message_id] = ctx.call
        self.add(Message("assistant", [ctx.call], message_id))
        return call_next()
