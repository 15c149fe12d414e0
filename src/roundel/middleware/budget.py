"""Caps on the tokens and the money that callers may use."""

import asyncio
import logging
import time
from abc import abstractmethod
from collections.abc import Sequence
from decimal import Decimal
from functools import partial
from typing import Any, ClassVar, Literal, get_args

from roundel._util import uninterrupted
from roundel.agents.resumes import from_owner
from roundel.chat.ambient import HostedRun, current_context, current_run, within
from roundel.chat.client import ChatClient, ClientInfo
from roundel.chat.exchange import Request, Response
from roundel.chat.metering import PRICE_REQUIRED, metering, prices_in_use, report_usage, unmetered
from roundel.chat.prices import LIST_PRICES, Asked, unknown_price
from roundel.chat.responder import Handler, Respond
from roundel.chat.tokens import message_tokens
from roundel.chat.updates import Emit
from roundel.content.money import as_decimal, to_dollars, to_picodollars
from roundel.content.periods import Period, current_span
from roundel.content.usage import Usage
from roundel.errors import LimitError, UsageError
from roundel.middleware.accounts import Account, BudgetStore, MemoryBudgets, StoreAccount, TableAccount
from roundel.middleware.base import ModelMiddleware, options_tokens, require_positive
from roundel.middleware.limits import Allowance, Per
from roundel.sessions.rows import BudgetRow, BudgetUnit, Filter

log = logging.getLogger("roundel.middleware")


class BudgetError(LimitError):
    """The caller has used up their budget for this period."""

    code = "budget_exceeded"
    status = 429
    public = "The budget for this period is used up."


class _Budget(ModelMiddleware):
    """Amounts are whole numbers: tokens, or picodollars. `period` is a calendar's, or a number of seconds."""

    cache_key = ()
    _unit: ClassVar[BudgetUnit]
    _markers: ClassVar[tuple[object, ...]] = ()
    """Added to the context's `held` around each model call, to tell inner layers what this budget requires."""

    def __init__(self, period: Period | float, per: Per, reserve: int, store: BudgetStore | None, name: str) -> None:
        self._uses_table = isinstance(period, str) and store is None
        if self._uses_table and callable(per):
            raise UsageError(
                'A budget with a period counts from the usage table, so per is "all", "tenant" or "caller". '
                "A TokenBudget that has a store= or seconds= takes a function too."
            )
        if not isinstance(reserve, int) or reserve < 0:
            raise UsageError(f"reserve is a number of tokens, not {reserve!r}.")
        self._period = period
        self._per = per
        self._reserve = reserve
        period_name = period if isinstance(period, str) else f"{period:g}"
        self._allowance = Allowance(f"{name}/{period_name}", per)
        self._store = store or MemoryBudgets()

    @property
    @abstractmethod
    def _limit(self) -> int:
        """The amount that may be spent in a period."""

    @abstractmethod
    def _amount(self, usage: Usage) -> int:
        """The amount that a finished call used."""

    @abstractmethod
    async def _estimate(self, asked: Asked, usage: Usage) -> int:
        """The amount of a call that has yet to be made."""

    def _in_units(self, amount: int) -> Decimal:
        if self._unit == "tokens":
            return Decimal(amount)
        return to_dollars(amount)

    def bind_model(self, client: ChatClient) -> Handler:
        return partial(self._around_call, client.info)

    async def around_run(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        # Before the run, so that a spent budget starts no tool and no remote agent.
        if not _only_brings_decisions(request) and not await self._left():
            raise self._refusal()
        metered: list[Usage] = []
        with metering(metered.append):
            response = await super().around_run(request, emit, call_next)
        # An agent that calls a model through an SDK of its own reports that usage only in its response.
        elsewhere = unmetered(response.usages, metered)
        if elsewhere:
            await self._settle_reported(self._account(), report_usage(elsewhere))
        return response

    async def _settle_reported(self, account: Account, usages: Sequence[Usage]) -> None:
        """Charge for calls that were not made through Roundel."""
        await self._settle(account, usages)

    async def __call__(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        return await self._around_call(ClientInfo("unknown"), request, emit, call_next)

    async def _around_call(self, info: ClientInfo, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        options = request.options
        input_tokens = sum(map(message_tokens, request.messages)) + await options_tokens(options)
        # A request can name any max_tokens, and a negative one must not be a refund.
        output_tokens = max(0, options.max_tokens or self._reserve)
        asked = Asked(info.provider, options.model or info.model, info.address)
        estimate = await self._estimate(asked, Usage(input_tokens, output_tokens))
        account = self._account()
        used: list[Usage] = []
        context = current_context()
        try:
            spent_before = await account.hold(min(estimate, self._limit))
            if spent_before >= self._limit:
                raise self._refusal()
            with within(meters=(*context.meters, used.append), held=(*context.held, account, *self._markers)):
                response = await call_next(request, emit)
                report_usage(unmetered(response.usages, used))  # middleware may answer through an SDK of its own
                return response
        finally:
            await self._settle(account, used)

    async def _settle(self, account: Account, usages: Sequence[Usage]) -> None:
        amount = sum(map(self._amount, usages))
        try:
            await uninterrupted(asyncio.ensure_future(account.settle(amount)))
        except Exception as error:  # the answer is paid for by now, so it is not thrown away
            log.warning("%s %s could not be charged to a budget: %s", self._in_units(amount), self._unit, error)

    async def _left(self) -> int:
        return max(0, self._limit - await self._account().spent())

    def _account(self) -> Account:
        period = self._period
        if not isinstance(period, str):
            return StoreAccount(self._store, self._allowance.key(), period)
        start, end = current_span(period)
        run = current_run()
        if run and self._uses_table:
            return self._table_account(run, period, start.timestamp())
        seconds_left = end.timestamp() - time.time() + 1
        return StoreAccount(self._store, f"{self._allowance.key()}{start:%Y%m%d}", seconds_left)

    def _table_account(self, run: HostedRun, period: Period, since: float) -> Account:
        tenant = run.caller.tenant or ""
        reported_budget = None
        if self._per == "all":
            where = Filter(since=since)
        elif self._per == "tenant" and tenant:
            where = Filter(tenant=tenant, since=since)
            reported_budget = BudgetRow(tenant, run.key.agent, self._unit, period, self._in_units(self._limit))
        else:  # a caller with no tenant is one of their own
            where = Filter(tenant=tenant, user=str(run.caller.user), since=since)
        return TableAccount(run, self._unit, where, reported_budget)

    def _refusal(self) -> BudgetError:
        period = self._period
        span = f"for this {period}" if isinstance(period, str) else f"in {period:g} s"
        return BudgetError(f"The budget of {self._in_units(self._limit):f} {self._unit} {span} is used up.")


class TokenBudget(_Budget):
    """Refuses model calls once `tokens` are used. The call that crosses the line finishes.

    With a calendar `period`, in a host, it counts all of the caller's or tenant's calls in the usage table. Otherwise
    it counts the calls that pass through it, for `seconds` (a day) from the first, in memory or in `store`. Budgets
    that share a `store` count together if they have the same `name` and period.

    While a call runs, its input and its `max_tokens` (or else `reserve`) are held, so that parallel calls cannot all
    slip under the line.
    """

    _unit = "tokens"

    def __init__(
        self,
        tokens: int,
        seconds: float | None = None,
        *,
        per: Per = "caller",
        period: Period | None = None,
        reserve: int = 500,
        store: BudgetStore | None = None,
        name: str = "budget",
    ) -> None:
        if period is not None and seconds is not None:
            raise UsageError("Give a TokenBudget seconds or a period, not both.")
        self.tokens = tokens
        self.seconds = 86_400 if seconds is None else seconds
        require_positive(tokens=tokens, seconds=self.seconds)
        span = self.seconds if period is None else _checked_period(period)
        super().__init__(span, per, reserve, store, name)

    async def remaining(self) -> int:
        """The tokens that the current run's caller has left."""
        return await self._left()

    @property
    def _limit(self) -> int:
        return self.tokens

    def _amount(self, usage: Usage) -> int:
        return max(0, usage.total_tokens)

    async def _estimate(self, asked: Asked, usage: Usage) -> int:
        return usage.total_tokens


class CostBudget(_Budget):
    """Refuses model calls once `dollars` are spent in a calendar `period`. The call that crosses the line finishes.

    In a host it counts all of the caller's or tenant's calls in the usage table, and outside one the calls that pass
    through it. It holds what a call may cost, as `TokenBudget` does. A model whose price is not known is not called,
    and raises `UnknownPriceError`.
    """

    _unit = "dollars"
    _markers = (PRICE_REQUIRED,)

    def __init__(
        self,
        dollars: float | Decimal,
        *,
        per: Literal["all", "tenant", "caller"] = "caller",
        period: Period = "month",
        reserve: int = 500,
    ) -> None:
        amount = as_decimal(dollars)
        if amount is None or amount < 0:
            raise UsageError(f"A CostBudget is a number of dollars, zero or more, not {dollars!r}.")
        self.dollars = amount
        super().__init__(_checked_period(period), per, reserve, None, "cost")

    async def remaining(self) -> Decimal:
        """The dollars that the current run's caller has left."""
        return to_dollars(await self._left())

    @property
    def _limit(self) -> int:
        return to_picodollars(self.dollars)

    def _amount(self, usage: Usage) -> int:
        return to_picodollars(usage.cost or Decimal(0))

    async def _estimate(self, asked: Asked, usage: Usage) -> int:
        prices = prices_in_use(current_context()) or LIST_PRICES
        rates = await prices.require(asked, usage.input_tokens)
        return rates.cost(usage)

    async def _settle_reported(self, account: Account, usages: Sequence[Usage]) -> None:
        """Also fails the run if a call has no price, which could not be known sooner. It would otherwise be free."""
        await super()._settle_reported(account, usages)
        for usage in usages:
            if usage.cost is None:
                raise unknown_price(usage.provider, usage.model)


def _only_brings_decisions(request: Request) -> bool:
    """Whether the run only carries out other people's decisions, which a spent budget does not stop.

    A refund that a supervisor has approved must not wait for next month. Model calls after it are still refused.
    """
    return bool(request.resume) and not request.messages and not from_owner(request)


def _checked_period(period: Period) -> Period:
    if period not in get_args(Period):
        raise UsageError(f'period is "day", "week" or "month", not {period!r}.')
    return period
