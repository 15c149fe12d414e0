"""The agent: anything that takes a turn in a conversation."""

from collections.abc import Iterable
from functools import partial
from typing import Any, TypeVar, Unpack

from typing_extensions import TypeForm

from roundel._util import Class, run_blocking
from roundel.agents.subagent import AgentTool
from roundel.agents.turn import TurnTaker, as_new_turn, pass_on, take_turn
from roundel.chat.exchange import Request, Response
from roundel.chat.options import ChatOptions
from roundel.chat.output import Value
from roundel.chat.responder import BaseGuard, Handler, Layer, make_request
from roundel.chat.stream import Stream
from roundel.chat.updates import Emit, discard
from roundel.content.approvals import Answer
from roundel.content.messages import Messages
from roundel.errors import UsageError
from roundel.sessions.session import Session
from roundel.sessions.turn import Stage
from roundel.tools.tool import Tool, ToolSettings

T = TypeVar("T")


class Agent(TurnTaker):
    """Subclasses write `respond`. One agent serves many runs at once, so a run must keep nothing on `self`."""

    def __init__(self, name: str | None = None, description: str | None = None) -> None:
        self.name = name
        self.description = description

    async def run(
        self,
        messages: Messages = None,
        *,
        session: Session | None = None,
        options: ChatOptions | None = None,
        resume: Iterable[Answer] = (),
        output: TypeForm[Value] = None,  # type: ignore[assignment]
        output_retries: int = 2,
    ) -> Response[Value]:
        """Take one turn. If the response has `approvals`, the run paused: call again with `resume`.

        With `output`, the response's `value` is the answer parsed as that type. An invalid answer is sent back
        `output_retries` times, and then raises `OutputError`.
        """
        return await self._ask(make_request(messages, options, resume, session), discard, output, output_retries)

    def stream(
        self,
        messages: Messages = None,
        *,
        session: Session | None = None,
        options: ChatOptions | None = None,
        resume: Iterable[Answer] = (),
        output: TypeForm[Value] = None,  # type: ignore[assignment]
        output_retries: int = 2,
    ) -> Stream[Value]:
        """Like `run`, with updates as they come."""
        request = make_request(messages, options, resume, session)
        return Stream(lambda emit: self._ask(request, emit, output, output_retries))

    def run_sync(
        self,
        messages: Messages = None,
        *,
        session: Session | None = None,
        options: ChatOptions | None = None,
        resume: Iterable[Answer] = (),
        output: TypeForm[Value] = None,  # type: ignore[assignment]
        output_retries: int = 2,
    ) -> Response[Value]:
        """`run`, for scripts that have no event loop."""
        return run_blocking(
            lambda: self.run(
                messages, session=session, options=options, resume=resume, output=output, output_retries=output_retries
            )
        )

    def use(self, *middleware: Handler) -> "Agent":
        """A new agent that runs this one inside the middleware, the first outermost."""
        agent = self
        for each in reversed(middleware):
            agent = LayeredAgent(agent, each)
        return agent

    def as_tool(
        self, name: str | None = None, description: str | None = None, **settings: Unpack[ToolSettings]
    ) -> Tool:
        """This agent as another's tool. Each call starts afresh, streams as a subagent, and may pause for approval."""
        return AgentTool(self, name, description, **settings)

    async def _ask(self, request: Request, emit: Emit, output: Any, retries: int) -> Response[Any]:
        if not isinstance(request.session, Session | None):
            raise UsageError(f"session must be a Session, not {type(request.session).__name__}.")
        return await take_turn(self, as_new_turn(request), emit, output, retries)


class DelegatingAgent(Agent):
    """Forwards everything to `inner`. Subclass it to change one thing."""

    stage = Stage.ON_ITS_WAY

    def __init__(self, inner: Agent, name: str | None = None, description: str | None = None) -> None:
        super().__init__(name or inner.name, description or inner.description)
        self.inner = inner

    @property
    def has_middleware(self) -> bool:
        return True

    @property
    def reads_all_history(self) -> bool:
        return self.inner.reads_all_history

    @property
    def guards(self) -> tuple[BaseGuard, ...]:
        return self.inner.guards

    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        return await pass_on(self.inner, request.session, request, emit)

    def get_service(self, service_type: Class[T], key: object = None) -> T | None:
        return super().get_service(service_type, key) or self.inner.get_service(service_type, key)


class LayeredAgent(DelegatingAgent):
    """What `use` returns."""

    stage = Stage.IN_MIDDLEWARE

    def __init__(self, inner: Agent, middleware: Handler) -> None:
        super().__init__(inner)
        self.layer = Layer(middleware, inner)

    @property
    def guards(self) -> tuple[BaseGuard, ...]:
        return self.layer.guards

    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        return await self.layer.respond(request, emit, partial(pass_on, self.inner, request.session))

    def get_service(self, service_type: Class[T], key: object = None) -> T | None:
        return self.layer.get_service(service_type, key) or super().get_service(service_type, key)
