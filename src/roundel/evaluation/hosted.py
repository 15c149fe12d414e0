"""What an evaluation needs of a host."""

from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, runtime_checkable

from roundel.chat.exchange import Request, Response
from roundel.chat.responder import Handler
from roundel.content.caller import Caller


class HostedTarget(Protocol):
    """One of a host's agents, for one caller."""

    name: str
    most_at_once: int

    @property
    def setup(self) -> object:
        """The code and the values that shape its answers."""

    async def run(self, request: Request, middleware: Handler) -> Response[Any]:
        """Take one turn in the request's session, inside the middleware."""


@runtime_checkable
class AgentHost(Protocol):
    """A `Host`."""

    def trial(self, agent: Any, caller: Caller) -> AbstractAsyncContextManager[HostedTarget]: ...
