"""The one contract that clients and agents share, and the middleware that wraps it."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeAlias, TypeVar

from roundel._util import Class
from roundel.chat.announcer import Announcer, checked
from roundel.chat.exchange import Request, Response
from roundel.chat.options import NO_OPTIONS, ChatOptions
from roundel.chat.updates import Emit, discard
from roundel.content.approvals import Answer
from roundel.content.messages import Messages, to_messages
from roundel.errors import UsageError
from roundel.sessions.session import Session

T = TypeVar("T")
Respond: TypeAlias = Callable[[Request, Emit], Awaitable[Response[Any]]]
"""The shape of `respond`, and of the `call_next` that middleware is given."""
Handler: TypeAlias = Callable[[Request, Emit, Respond], Awaitable[Response[Any]]]
"""What `use()` takes: `async (request, emit, call_next) -> Response`, as a function or a `Middleware`."""


class Responder(ABC):
    """Something that answers requests: the base of `ChatClient` and `Agent`."""

    @abstractmethod
    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        """Answer one request, passing updates to `emit` on the way.

        Streaming is optional: messages that were only returned are emitted afterwards.
        """

    @property
    def guards(self) -> "tuple[BaseGuard, ...]":
        """The guards among its middleware and that of all that it wraps, outermost first."""
        return ()

    def get_service(self, service_type: Class[T], key: object = None) -> T | None:
        """This object, or one that it wraps, of the given type."""
        return self if key is None and isinstance(self, service_type) else None


async def respond_announced(respond: Respond, request: Request, emit: Emit) -> Response[Any]:
    """Call `respond`, with updates for all of the response, whether or not it was streamed."""
    if emit is discard:
        return checked(await respond(request, emit), respond)
    announcer = Announcer(emit)
    response = checked(await respond(request, announcer.emit), respond)
    announcer.announce(response.messages)
    return response


def make_request(messages: Messages, options: ChatOptions | None, resume: Iterable[Answer], session: Any) -> Request:
    """The request behind a public call."""
    if not isinstance(options, ChatOptions | None):
        raise UsageError(f"options must be a ChatOptions, not {type(options).__name__}.")
    answers = tuple(resume)
    if not all(isinstance(answer, Answer) for answer in answers):
        raise UsageError("resume takes answers: pass approval.approve() or approval.refuse() for each approval.")
    return Request(to_messages(messages), options or NO_OPTIONS, session, answers)


class Middleware(ABC):
    """Wraps a client or an agent. A plain async function with the signature of `__call__` works too."""

    @abstractmethod
    async def __call__(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        """Handle one request, usually by awaiting `call_next(request, emit)`."""

    def bind(self, target: Responder) -> Handler:
        """The handler for one wrapped target. Override it to look at the target; never keep it on `self`."""
        return self

    def get_service(self, service_type: Class[T]) -> T | None:
        """This object, or one that it stands for, of the given type."""
        return self if isinstance(self, service_type) else None


class BaseGuard(Middleware):
    """Middleware that the rest of a run must know of, since text is stored and traced in places that it does not wrap.

    One that `acts_first` is also put around all the middleware that is outside it.
    """

    acts_first = False

    @property
    def may_stop_input(self) -> bool:
        return False

    @abstractmethod
    async def admit(self, request: Request) -> Request:
        """The request as it may be stored before its run begins."""

    async def admit_data(self, data: T, session: Session | None) -> T:
        """Plain data that comes with a request, as it may be stored."""
        return data


class Layer:
    """One middleware around one target."""

    __slots__ = ("_handler", "guards", "middleware")

    def __init__(self, middleware: Handler, target: Responder) -> None:
        if isinstance(middleware, type) or not callable(middleware):
            raise UsageError(f"use() takes middleware objects or async functions, not {middleware!r}.")
        self.middleware = middleware
        self.guards = (middleware, *target.guards) if isinstance(middleware, BaseGuard) else target.guards
        self._handler = middleware.bind(target) if isinstance(middleware, Middleware) else middleware

    async def respond(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        return checked(await self._handler(request, emit, call_next), self.middleware)

    def get_service(self, service_type: Class[T], key: object) -> T | None:
        if key is not None:
            return None
        if isinstance(self.middleware, Middleware):
            return self.middleware.get_service(service_type)
        return self.middleware if isinstance(self.middleware, service_type) else None
