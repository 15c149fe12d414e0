"""A guard at work in one run: the points at which the run hands it text."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any

from roundel.chat.exchange import Request, Response
from roundel.chat.responder import BaseGuard, Respond
from roundel.chat.updates import Emit
from roundel.content.messages import Message, ToolCall


class Watch(ABC):
    """One guard in one run. It is in the run's context, so it reaches every model and tool, at any depth."""

    def __init__(self, guard: BaseGuard) -> None:
        self.guard = guard

    @abstractmethod
    async def model_call(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        """Goes around each layer of a client, so that no middleware is nearer to the model than the guard."""

    @abstractmethod
    async def tool_call(self, call: ToolCall, call_next: Callable[[], Awaitable[Any]]) -> Any:
        """Goes around a tool, and around each of its hooks."""

    async def check(self, message: Message) -> None:
        """Raises `Blocked` for output that must not be kept."""

    def redact_message(self, message: Message) -> Message:
        return message

    def redact_data(self, data: Any) -> Any:
        """Text or plain data, with the guarded text in it replaced."""
        return data

    def arguments(self, tool: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """What a tool is given for the model's arguments. Raises `ToolError` if it cannot run on them."""
        return arguments
