"""A cap on the tokens that each caller may use."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections import OrderedDict
from typing import Any

from roundel._util import uninterrupted
from roundel.chat.ambient import current_context, holding
from roundel.chat.exchange import Request, Response
from roundel.chat.responder import Respond
from roundel.chat.tokens import message_tokens, text_tokens
from roundel.chat.updates import CallDelta, Emit, ReasoningDelta, TextDelta, Update
from roundel.errors import LimitError, ProviderError
from roundel.middleware.base import ModelMiddleware, options_tokens, require_positive
from roundel.middleware.lasting import Lasting
from roundel.middleware.limits import Allowance, Per

log = logging.getLogger("roundel.middleware")


class BudgetError(LimitError):
    """The caller has used up their tokens for this period."""

    code = "budget_exceeded"
    status = 429
    public = "The token budget for this period is used up."


class BudgetStore(ABC):
    """Tokens spent. Share one between processes to give them one budget that outlives a restart."""

    @abstractmethod
    async def add(self, key: str, tokens: int, seconds: float) -> int:
        """Atomically add to a count, and return it. `tokens` may be negative; the count never is.

        A count is forgotten `seconds` after it was first added to.
        """


class MemoryBudgets(BudgetStore):
    """This process's own counts."""

    def __init__(self) -> None:
        self._lasting = Lasting(OrderedDict[str, tuple[int, float]]())

    async def add(self, key: str, tokens: int, seconds: float) -> int:
        counts = self._lasting.get()
        now = time.monotonic()
        while counts and next(iter(counts.values()))[1] <= now:
            counts.popitem(last=False)
        count, ends = counts.get(key, (0, now))
        if ends <= now:
            count, ends = 0, now + seconds
            counts.pop(key, None)
        counts[key] = (count := max(0, count + tokens), ends)
        return count


class _Tab:
    """What one budget has charged during one run."""

    def __init__(self, budget: "TokenBudget") -> None:
        self.budget, self.tokens = budget, 0


class TokenBudget(ModelMiddleware):
    """Refuses model calls once a caller has used `tokens` in a period of `seconds`, which their first call starts.

    The call that crosses the line finishes. While a call runs, its input and its `max_tokens` (or else `reserve`)
    are held, so that parallel calls cannot all slip under it. A call that is cancelled or reports no usage is
    charged by estimate. Budgets that share a `store` count together if they have the same `name` and `seconds`.
    """

    cache_key = ()

    def __init__(
        self,
        tokens: int,
        seconds: float = 86_400,
        *,
        per: Per = "caller",
        reserve: int = 500,
        store: BudgetStore | None = None,
        name: str = "budget",
    ) -> None:
        require_positive(tokens=tokens, seconds=seconds)
        self.tokens, self.seconds, self._reserve = tokens, seconds, reserve
        self._allowance, self._store = Allowance(f"{name}/{seconds:g}", per), store or MemoryBudgets()

    async def remaining(self) -> int:
        """The tokens that the current caller has left."""
        return max(0, self.tokens - await self._store.add(self._allowance.key(), 0, self.seconds))

    async def around_run(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        # Before the run, so that a spent budget starts no tool and no remote agent.
        if not await self.remaining():
            raise self._refusal()
        tab = _Tab(self)
        with holding(tab):
            response = await super().around_run(request, emit, call_next)
        if (elsewhere := response.usage.total_tokens - tab.tokens) > 0:  # as by an agent on another server
            await self._charge(self._allowance.key(), elsewhere, held=0)
        return response

    async def __call__(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        key, pieces, used = self._allowance.key(), list[str](), 0
        sent = sum(map(message_tokens, request.messages)) + await options_tokens(request.options)
        # A request can name any max_tokens, and a negative one must not be a refund.
        held = sent + min(max(0, request.options.max_tokens or self._reserve), self.tokens)

        def count(update: Update) -> None:
            if type(update) is TextDelta:
                pieces.append(update.text)
            elif type(update) is ReasoningDelta or type(update) is CallDelta:
                pieces.append(update.delta)
            emit(update)

        before = await self._store.add(key, held, self.seconds) - held
        try:
            if before >= self.tokens:
                raise self._refusal()
            response = await call_next(request, count)
            usage = response.usage.total_tokens
            used = usage if response.usages else sent + sum(map(message_tokens, response.messages))
            return response
        except (asyncio.CancelledError, ProviderError) as error:
            # Hanging up just before the usage arrives must not make a call free.
            if pieces or isinstance(error, asyncio.CancelledError):
                used = sent + text_tokens("".join(pieces))
            raise
        finally:
            await self._charge(key, used, held)

    async def _charge(self, key: str, used: int, held: int) -> None:
        for tab in current_context().held:
            if type(tab) is _Tab and tab.budget is self:
                tab.tokens += used
        try:
            await uninterrupted(asyncio.ensure_future(self._store.add(key, used - held, self.seconds)))
        except Exception as error:  # the answer is paid for by now, so it is not thrown away
            log.warning("%d tokens could not be charged to a budget: %s", used, error)

    def _refusal(self) -> BudgetError:
        return BudgetError(f"The budget of {self.tokens} tokens in {self.seconds:g} s is used up.")
