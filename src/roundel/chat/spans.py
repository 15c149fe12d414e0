"""Notes what a run does while it does it: a tree of its model calls, tools, steps and subagents."""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, Self, TypeAlias

from msgspec import structs

from roundel.chat.ambient import RunContext, current_context, entering
from roundel.chat.exchange import Request, Response
from roundel.content.usage import Usage

NOT_TRACED = {"roundel.traced": False}
"""The metadata of a message whose text no trace may keep, since a deletion elsewhere must reach every copy of it."""
SpanKind: TypeAlias = Literal["model", "tool", "step", "agent"]
_UNTRACED = nullcontext()


class Span:
    """A block of work, and the spans that began in it, on any task. One with no `kind` only gathers those.

    It holds no text of an error, which can quote a key. What a model is sent inside a span that `hides_text` may yet be
    blocked or replaced, and so must not be kept.
    """

    __slots__ = ("_block", "call_id", "children", "ended", "error", "hides_text", "kind", "name", "started", "status")

    def __init__(self, kind: SpanKind | None = None, name: str = "", call_id: str | None = None) -> None:
        self.kind = kind
        self.name = name
        self.call_id = call_id
        self.children: list[Span] = []
        self.started = time.time()
        self.ended: float | None = None
        self.error: type[BaseException] | None = None
        self.status: int | None = None  # of the model server's refusal
        self.hides_text = False

    def __enter__(self) -> Self:
        context = current_context()
        if context.span:
            context.span.children.append(self)
            self.hides_text = context.span.hides_text or context.is_judging
        self._block = entering(self._inside(context))
        self._block.__enter__()
        return self

    def _inside(self, context: RunContext) -> RunContext:
        return structs.replace(context, span=self)

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, traceback: object) -> None:
        self._block.__exit__()
        del self._block  # it refers back to this span
        self.ended = time.time()
        if kind:
            self.error = kind
            self.status = getattr(error, "upstream_status", None)

    def model_calls(self) -> Iterator["ModelSpan"]:
        """The requests that left for a model inside this span, at any depth."""
        for child in self.children:
            if type(child) is ModelSpan and child.is_sent:
                yield child
            yield from child.model_calls()


class ModelSpan(Span):
    """One call of a client, behind all middleware."""

    __slots__ = ("messages", "provider", "request", "response", "usages")

    def __init__(self, provider: str, model: str | None, request: Request) -> None:
        super().__init__("model", request.options.model or model or provider)
        self.provider = provider
        self.request = request
        self.messages = list(request.messages)  # the request's own list may be changed for a second try
        self.response: Response[Any] | None = None
        self.usages: list[Usage] = []

    def _inside(self, context: RunContext) -> RunContext:
        return structs.replace(context, span=self, meters=(*context.meters, self.usages.append))

    @property
    def is_sent(self) -> bool:
        """False for a client that only wraps others."""
        return not self.children or next(self.model_calls(), None) is None


def traced(kind: SpanKind, name: str, call_id: str | None = None) -> AbstractContextManager[Span | None]:
    """A span, if anything gathers them."""
    if current_context().span:
        return Span(kind, name, call_id)
    return _UNTRACED


def hiding_all_but(span: Span | None, work: Callable[[], Awaitable[Any]]) -> Callable[[], Awaitable[Any]]:
    """Keep no text of what happens in a tool's span, except inside `work`, which is the tool itself.

    The rest is its hooks. A model that a hook asks may be shown a result which that hook then replaces.
    """
    if span is None or span.hides_text:
        return work
    span.hides_text = True

    async def shown() -> Any:
        with Span() as inner:
            inner.hides_text = False
            return await work()

    return shown
