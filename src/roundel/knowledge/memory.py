"""Facts about one user, which outlast their threads."""

from collections.abc import AsyncIterator, Callable, Sequence

from msgspec import structs

from roundel.chat.ambient import current_run
from roundel.chat.exchange import Request
from roundel.chat.guards import guarded
from roundel.chat.spans import NOT_TRACED
from roundel.content.caller import Caller
from roundel.content.messages import labelled_data
from roundel.errors import ToolError, UsageError
from roundel.knowledge.adding import Adder, open_corpus
from roundel.knowledge.bases import list_owners, owner_of
from roundel.knowledge.documents import Added, Passage
from roundel.knowledge.knowledge import OwnedKnowledge
from roundel.knowledge.retrieval import last_question
from roundel.knowledge.searching import check_search
from roundel.knowledge.setup import Setup
from roundel.knowledge.sources import digest_of, prepared
from roundel.knowledge.splitting import clean
from roundel.knowledge.writes import Learnt
from roundel.middleware.context import Context, ContextProviders
from roundel.stores import corpora
from roundel.stores.facts import MEMORY, Fact, read_facts
from roundel.tools.function import FunctionTool

MAX_FACT = 1000
MAX_FACTS = 1000
_INSTRUCTIONS = (
    "You have a memory of this user. Use `remember` when they tell you something about themselves that will matter in "
    "later conversations, and never for what only a tool or a document says. Use `forget` when they ask you to."
)


class RefusedFactError(UsageError, ToolError):
    """A fact is blank or too long, or the memory is full."""


def _is_trial() -> bool:
    run = current_run()
    return run is not None and run.is_trial


class UserMemory:
    """One user's facts. An evaluation reads them, and what it adds or forgets is answered but not carried out."""

    def __init__(self, setup: Setup, caller: Caller) -> None:
        self._setup = setup
        self._owner = owner_of(MEMORY, "user", caller)
        self._knowledge = OwnedKnowledge(setup, self._owner, caller)

    async def add(self, text: str, *, replaces: str | None = None) -> Fact:
        """Remember a fact, in the place of the one with the id `replaces`. Inside a run, its guards apply."""
        if not isinstance(text, str) or len(text) > MAX_FACT or not clean(text).strip():
            raise RefusedFactError(f"A fact is text of 1 to {MAX_FACT:,} characters.")
        text = await guarded(clean(text).strip())
        id = digest_of([self._owner, " ".join(text.casefold().split())])[:12]  # so that it is kept only once
        if _is_trial():
            return Fact(id, text, [])
        run = current_run()
        learnt = Learnt(run.key, run.run_id, replaces) if run else Learnt(instead_of=replaces)
        corpus = await open_corpus(self._setup, self._owner, learnt)
        if replaces is not None and not await self._find([replaces]):
            raise RefusedFactError("No fact has the id in `replaces`.")
        if corpus.size >= MAX_FACTS and replaces is None and not await self._find([id]):
            raise RefusedFactError(f"The memory is full, with {MAX_FACTS:,} facts. Forget or replace one first.")
        adder = Adder(self._setup, corpus, self._knowledge._bill, Added(1), learnt=learnt)
        await adder.add_group([prepared(id, [Passage(text)], title=None, url=None, metadata={})])
        stored = await self._find([id])
        return stored[0] if stored else Fact(id, text, [])

    async def search(self, query: str, *, limit: int = 5) -> Sequence[Fact]:
        """The facts that bear most on the query."""
        ids = [hit.document_id for hit in await self._knowledge.search(query, limit=limit)]
        return sorted(await self._find(ids), key=lambda fact: ids.index(fact.id))

    async def forget(self, *ids: str) -> int:
        """Delete facts for good, and return how many there were."""
        if _is_trial():
            return len(await self._find(ids))
        return await self._knowledge.remove(*ids)

    async def reembed(self, on_progress: Callable[[int, int], object] = lambda done, total: None) -> int:
        """After a change of embedder, embed every fact again."""
        return await self._knowledge.reembed(on_progress)

    async def _find(self, ids: Sequence[str]) -> Sequence[Fact]:
        valid = [id for id in ids if isinstance(id, str) and id.isascii() and id.isalnum()]
        if not valid:
            return []
        return await self._setup.read(read_facts, self._owner, valid)

    async def _all(self) -> Sequence[Fact]:
        return await self._setup.read(read_facts, self._owner, None)

    async def _relevant(self, query: str, limit: int) -> Sequence[Fact]:
        """The facts to show. While there are few, that is all: no search links "vegetarian" to "book me a table"."""
        corpus = await self._setup.read(corpora.find, self._owner)
        if corpus is None or not corpus.size:
            return []
        if corpus.size <= limit:
            return await self._all()
        return await self.search(query, limit=limit)

    async def list(self) -> AsyncIterator[Fact]:
        """All the facts, newest first."""
        for fact in await self._all():
            yield fact


class Memory(ContextProviders):
    """What `host.memory` gives. In `use()`, it shows an agent the relevant facts, and lets it remember and forget."""

    name = "memory"

    def __init__(self, setup: Setup, recall: int) -> None:
        check_search(recall, None)
        super().__init__(self._context)
        self._setup = setup
        self._recall = recall
        self._tools = [FunctionTool(self._remember, "remember"), FunctionTool(self._forget, "forget")]

    def of(self, caller: Caller) -> UserMemory:
        """The memory of this tenant's user. It reads nothing, and checks no scope."""
        return UserMemory(self._setup, caller)

    async def owners(self) -> list[Caller]:
        """A caller for each user who has had facts, for work on them all."""
        return await list_owners(self._setup, MEMORY, "user")

    def _for_this_run(self) -> UserMemory:
        run = current_run()
        if run is None:
            raise UsageError("Outside a host's run, nobody says whose memory to use. Run it with host.thread(...).")
        return self.of(run.caller)

    async def _context(self, request: Request) -> Context:
        facts = await self._for_this_run()._relevant(last_question(request), self._recall)
        data = [{"id": fact.id, "fact": fact.text} for fact in facts]
        # The facts go just before the user's message, and so leave the prompt's cached beginning as it was.
        shown = structs.replace(labelled_data("What you remember about the user", data), metadata=NOT_TRACED)
        return Context(instructions=_INSTRUCTIONS, messages=shown if data else None, tools=self._tools)

    async def _remember(self, fact: str, replaces: str | None = None) -> str:
        """Remember something about the user in later conversations, or correct what you remember.

        Args:
            fact: One short sentence that makes sense by itself.
            replaces: The id of the fact that this one corrects.
        """
        added = await self._for_this_run().add(fact, replaces=replaces or None)
        return f"Remembered, with the id {added.id}."

    async def _forget(self, id: str) -> str:
        """Forget something about the user.

        Args:
            id: The id of the fact.
        """
        if not await self._for_this_run().forget(id):
            raise ToolError("No fact has that id.")
        return "Forgotten."
