"""A model that says what a test tells it to."""

import asyncio
import re
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

from roundel._util import resolved
from roundel.chat.builder import ReplyBuilder
from roundel.chat.client import ChatClient, ClientInfo
from roundel.chat.exchange import Request, Response
from roundel.chat.updates import Emit
from roundel.content.messages import Reasoning, ToolCall
from roundel.content.usage import Usage
from roundel.errors import UsageError

Piece: TypeAlias = str | ToolCall | Reasoning | BaseException | asyncio.Event
Reply: TypeAlias = Piece | Sequence[Piece] | Response[Any]
Script: TypeAlias = Callable[[Request], Reply | Awaitable[Reply]]


def call(name: str, /, **arguments: Any) -> ToolCall:
    """A tool call for a script."""
    return ToolCall("", name, arguments)


class ScriptedClient(ChatClient):
    """Gives its `replies` in order, and then asks `otherwise`. `requests` has everything that it was sent.

    A reply is text, a `call(...)`, `Reasoning`, an exception to raise, an `asyncio.Event` to wait for, a list of
    those, a whole `Response`, or a function from the request to any of them. Text is streamed word by word.
    """

    def __init__(self, *replies: Reply | Script, otherwise: Reply | Script | None = None) -> None:
        self.replies = deque(replies)
        self._otherwise = otherwise
        self.requests: list[Request] = []

    @property
    def info(self) -> ClientInfo:
        return ClientInfo("scripted", "scripted")

    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        self.requests.append(request)
        given = self.replies.popleft() if self.replies else self._otherwise
        if given is None:
            raise UsageError(f"The script has no reply for request {len(self.requests)}.")
        reply = await resolved(given(request)) if callable(given) else given
        if isinstance(reply, Response):
            return reply
        pieces = reply if isinstance(reply, list | tuple) else [reply]
        builder = ReplyBuilder(request, emit, "scripted")
        words = 0
        for piece in pieces:
            await asyncio.sleep(0)
            if isinstance(piece, str):
                for word in re.findall(r"\S+\s*|\s+", piece):
                    builder.text(word)
                    words += 1
            elif isinstance(piece, ToolCall):
                builder.arguments(builder.call(piece.name, piece.id), piece.unparsed or piece.arguments_json)
            elif isinstance(piece, Reasoning):
                builder.reasoning(piece.text, new=True).opaque = piece.opaque
            elif isinstance(piece, asyncio.Event):
                await piece.wait()
            elif isinstance(piece, BaseException):
                raise piece
            else:
                raise UsageError(f"{piece!r} cannot be part of a scripted reply.")
        return builder.finish(usage=Usage(len(request.messages), words, provider="scripted", model="scripted"))
