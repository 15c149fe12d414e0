"""Gives an agent knowledge: as a tool that it may call, or as passages that are found before each turn."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias, Unpack

from roundel.chat.ambient import holding
from roundel.chat.exchange import Request, Response
from roundel.chat.options import ToolSpec
from roundel.chat.responder import Handler, Middleware, Respond, Responder
from roundel.chat.updates import Emit
from roundel.errors import ToolError, UsageError
from roundel.knowledge.citing import INSTRUCTIONS, Citing, current_numbering, found_by, numbered, shown
from roundel.knowledge.documents import Hit
from roundel.knowledge.searching import check_search
from roundel.middleware.context import Context, ContextProviders
from roundel.tools.base import Arguments, Tool, ToolSettings
from roundel.tools.context import ToolContext

Find: TypeAlias = Callable[[str], Awaitable[Sequence[Hit]]]
_PARAMETERS = {
    "type": "object",
    "properties": {"query": {"type": "string", "description": "A question, or the words or code to look for."}},
    "required": ["query"],
}


class Retrievable(ABC):
    """What an agent can be given. Whose documents it searches is never up to the model."""

    name: str

    @abstractmethod
    async def _search_for_run(self, query: str, limit: int, where: Mapping[str, Any] | None) -> Sequence[Hit]: ...

    def as_tool(
        self,
        *,
        name: str | None = None,
        description: str | None = None,
        limit: int = 5,
        where: Mapping[str, Any] | None = None,
        **settings: Unpack[ToolSettings],
    ) -> Tool:
        """A tool with one parameter, `query`. The answers that use its passages cite them."""
        check_search(limit, where)
        description = description or f"Search {self.name}. Use it before you answer a question that they may cover."
        spec = ToolSpec(name or f"search_{self.name}", description, _PARAMETERS)
        return _SearchTool(spec, self.name, lambda query: self._search_for_run(query, limit, where), **settings)

    def as_context(
        self, *, limit: int = 3, where: Mapping[str, Any] | None = None, min_similarity: float | None = None
    ) -> Middleware:
        """Middleware that searches for the user's message before each turn, for a model that is poor with tools.

        The passages are not stored, though their citations are. One below `min_similarity` is left out.
        """
        check_search(limit, where)

        async def find(query: str) -> Sequence[Hit]:
            hits = await self._search_for_run(query, limit, where)
            if min_similarity is None:
                return hits
            return [hit for hit in hits if hit.similarity is None or hit.similarity >= min_similarity]

        return _BeforeEachTurn(self.name, find)


class _SearchTool(Tool):
    instructions = INSTRUCTIONS
    gives_sources = True

    def __init__(self, spec: ToolSpec, source: str, find: Find, **settings: Unpack[ToolSettings]) -> None:
        super().__init__(spec, **settings)
        self.around_model = Citing(partial(found_by, spec.name))
        self._source = source
        self._find = find

    def validate(self, arguments: Arguments) -> Arguments:
        query = arguments.get("query")
        if type(query) not in (str, int):  # a model may give a part's number as a number
            raise ToolError("Invalid arguments: query must be a string.")
        return {"query": str(query)}

    async def invoke(self, arguments: Arguments, ctx: ToolContext) -> str:
        hits = await self._find(arguments["query"])
        if not hits:
            return "Nothing was found."
        return shown(self._source, numbered(hits, ctx.session)).text


class _BeforeEachTurn(Middleware):
    def __init__(self, source: str, find: Find) -> None:
        self._source = source
        self._find = find

    def bind(self, target: Responder) -> Handler:
        return partial(self._respond, target)

    async def __call__(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        raise UsageError("as_context() must know what it wraps. Pass it to use() instead of calling it.")

    async def _respond(self, target: Responder, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        hits = await self._find(last_question(request))
        with holding(current_numbering()):
            sources = numbered(hits, request.session or request.parent)
            passages = shown(self._source, sources) if sources else None
            # The instructions are the same with no passages, so that providers' prompt caches keep working.
            context = Context(instructions=INSTRUCTIONS, messages=passages)
            show = ContextProviders(lambda _: context).bind(target)
            cite = Citing(lambda _: sources).bind(target)
            return await show(request, emit, lambda request, emit: cite(request, emit, call_next))


def last_question(request: Request) -> str:
    """The text that began the turn. After a pause, that is in the session and not in the request."""
    history = request.session.history.branch if request.session else ()
    for messages in (request.messages, history):
        for message in reversed(messages):
            if message.begins_turn:
                return message.text
    return ""
