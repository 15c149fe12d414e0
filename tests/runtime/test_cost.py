"""What a model call costs, and the reports of that."""

import asyncio
import decimal
import subprocess
import sys
from datetime import UTC, datetime
from decimal import Decimal
from itertools import product
from types import SimpleNamespace

import genai_prices
import pytest
from genai_prices.data import providers

from roundel import Agent, Response, Usage, as_agent, tool
from roundel.chat import price_list
from roundel.chat.metering import report_call
from roundel.chat.prices import Asked, Prices
from roundel.errors import ProviderError, UsageError
from roundel.hosting import Caller
from roundel.middleware import Cache, Fallback
from roundel.runtime.usage import record_call
from roundel.stores import MemoryStore
from roundel.testing import call
from tests.support.agui import new_host
from tests.support.money import PRICES, Model, calls, costing, say, serving, using
from tests.support.serving import until

ADA, SUE, BOB = Caller("ada", "acme"), Caller("sue", "acme"), Caller("bob", "globex")
OPENAI = {"provider": "openai", "address": "api.openai.com"}


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.xdist_group("postgres"))])
def store(request):
    return MemoryStore() if request.param == "sqlite" else request.getfixturevalue("postgres_url")


async def cost_of(model, **options):
    """One run's cost, on which the response, the listing and the report must agree."""
    async with serving(lambda: as_agent(model), **options) as host:
        reply = await say(host, ADA)
        [run] = [row async for row in host.runs.list()]
        [total] = await host.usage.report()
    assert reply.usage.cost == run.cost == total.cost
    return total.cost


async def test_each_kind_of_token_has_its_own_rate():
    rates = {"input": 0.1, "output": 0.4, "cached_input": 0.01, "cache_write": Decimal("0.125"), "reasoning": 3}
    reply = using(1000, 500, 600, 100, 200)
    assert await cost_of(Model(reply), prices={"mine": rates}) == Decimal("0.0007685")
    assert await cost_of(Model(reply), prices={"mine": {"input": 0.1, "output": 0.4}}) == Decimal("0.0003")


@pytest.mark.parametrize("moment", ["2025-01-01T03:00Z", "2026-12-15T03:00Z", "2027-06-01T20:00Z"])
async def test_list_prices_agree_with_the_library_for_every_size_of_prompt_and_time(moment, monkeypatch):
    now = datetime.fromisoformat(moment)
    monkeypatch.setattr(price_list, "datetime", SimpleNamespace(now=lambda zone: now))
    hosts = {"openai": "api.openai.com", "anthropic": "api.anthropic.com", "deepseek": "api.deepseek.com"}
    hosts |= {"google": "generativelanguage.googleapis.com", "perplexity": "api.perplexity.ai", "x-ai": "api.x.ai"}
    models = [(each.id, model.id) for each in providers if each.id in hosts for model in each.models]
    prices, compared = Prices(), 0
    for (seller, model), sent in product(models, (1000, 200_000, 200_001, 900_000)):
        cost = prices.priced(Usage(sent, 700, 300, 200, 100), Asked("openai", model, hosts[seller])).cost
        if cost is not None:
            parts = {"cache_read_tokens": 300, "cache_write_tokens": 200, "output_reasoning_tokens": 100}
            usage = genai_prices.Usage(input_tokens=sent, output_tokens=700, **parts)
            expected = genai_prices.calc_price(usage, model, provider_id=seller, genai_request_timestamp=now)
            assert cost == expected.total_price, (seller, model, sent)
            compared += 1
    assert compared > 3 * len(models)


@pytest.mark.parametrize(
    "provider, address, name, is_priced",
    [
        ("openai", "api.openai.com", "gpt-4o", True),
        ("azure", "shop.openai.azure.com", "gpt-4o", True),
        ("bedrock", None, "bedrock/amazon.nova-pro-v1:0", True),
        ("openai", "api.openai.com", "not-released-yet", False),
        ("openai", "api.openai.com", "whisper-1", False),
        ("openai", "127.0.0.1:8000", "gpt-4o", False),
        ("openai", "api.openai.com.gateway.example", "gpt-4o", False),
        ("anthropic", "gateway.example", "claude-sonnet-4-5", False),
        ("openai", None, "gpt-4o", False),
        ("bedrock", "gateway.example", "bedrock/amazon.nova-pro-v1:0", False),
    ],
)
async def test_a_list_price_applies_only_at_its_providers_own_address(provider, address, name, is_priced):
    cost = await cost_of(Model(using(1000, model=name), provider=provider, model=name, address=address))
    assert cost > 0 if is_priced else cost is None


async def test_the_served_model_sets_the_list_price_and_a_given_price_comes_first():
    def model():
        return Model(using(10**6, model="gpt-4o-mini-2024-07-18"), model="gpt-4o", **OPENAI)

    assert await cost_of(model()) == Decimal("0.15")
    for name in ("gpt-4o", "openai:gpt-4o", "gpt-4o-mini-2024-07-18", "openai:*"):
        assert await cost_of(model(), prices={name: {"input": 7, "output": 0}}) == 7
    assert await cost_of(model(), prices={"azure:gpt-4o": {"input": 7, "output": 0}}) == Decimal("0.15")


async def test_the_embedded_model_is_free():
    assert await cost_of(Model(using(1000, model="small"), provider="local", model="small")) == 0


@pytest.mark.parametrize("has_client", [False, True])
def test_the_list_is_loaded_only_when_needed_off_the_event_loop_and_if_possible_at_start_up(has_client):
    program = """
import asyncio, sys, threading
from roundel import as_agent
from roundel.providers import client_for
from tests.support.money import *
from tests.support.agui import CALLERS

importers = set()
sys.addaudithook(lambda event, given: event == "import" and "genai_prices" in given[0] and importers.add(thread()))
thread = lambda: threading.current_thread().name

async def main():
    if sys.argv[1] == "True":
        client_for("openai:gpt-4o", base_url="https://api.openai.com/v1", api_key="never used")
    for address in ("127.0.0.1:8000", "api.openai.com"):
        async with serving(lambda: as_agent(Model(using(1, model="gpt-4o"), model="gpt-4o", address=address))) as host:
            print((await say(host, CALLERS["ada"])).usage.cost, *importers)
asyncio.run(main())
"""
    command = [sys.executable, "-c", program, str(has_client)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == ["None roundel-prices_0" if has_client else "None", "0.0000025 roundel-prices_0"]


async def test_a_sum_with_an_unpriced_call_is_unknown_and_says_what_is_known(store):
    helper = as_agent(Model(using(5, model="other"), model="other"), name="helper")
    model = Model(costing(1, [call("helper", task="x")]), costing(0.5), costing(2))
    async with serving(lambda: as_agent(model, tools=[helper.as_tool()]), store=store) as host:
        assert (await say(host, ADA)).usage.cost is None
        await say(host, BOB)
        assert [row.cost async for row in host.runs.list()] == [2, None]
        rows = await host.usage.report(by=["tenant"])
        assert [(row.cost, row.priced_cost, row.unpriced_calls) for row in rows] == [(None, 1.5, 1), (2, 2, 0)]
        assert [row.cost for row in await host.usage.report(tenant="acme", by=["model"])] == [1.5, None]


async def test_a_cost_stays_when_prices_change_and_when_its_user_is_erased(store):
    for rate in (1000, 3000):
        prices = {"mine": {"input": rate, "output": 0}}
        async with serving(lambda: as_agent(Model(using(1000))), store=store, prices=prices) as host:
            await say(host, ADA if rate == 1000 else SUE)
            await host.erase(ADA)
            rows = await host.usage.report(tenant="acme", by=["user", "agent", "model", "day", "month"])
    assert [(row.user, row.cost) for row in rows] == [(None, 1), ("sue", 3)]


async def test_sums_are_exact_whatever_their_size_and_the_applications_precision(store):
    with decimal.localcontext(prec=3):
        async with serving(lambda: as_agent(Model()), store=store) as host:
            await host.store.add_usage(calls(30, "999999999.999999999999") + calls(3, "0.1") + calls(1, "1e-12"))
            [total] = await host.usage.report(since=datetime.min, until=datetime.max)
    assert total.cost == Decimal("30000000000.299999999971")


async def test_a_servers_absurd_counts_neither_fail_a_save_nor_refund(store):
    model = Model(using(2**70, model="mine\0"), using(2**62), using(-5000, 1), using(1, cost=Decimal("NaN")))
    async with serving(lambda: as_agent(model), store=store) as host:
        for _ in range(4):
            await say(host, ADA)
        [total] = await host.usage.report()
    assert (total.estimated_calls, total.cost) == (3, Decimal("2000000.003"))


async def test_a_stopped_call_costs_its_estimate_and_a_live_run_has_no_cost_yet():
    model = Model(["Some words ", asyncio.Event()])
    async with serving(lambda: as_agent(model)) as host:
        run = await host.thread("desk", "t", owner=ADA).start("Hello")
        await until(lambda: model.requests)
        assert [row.cost async for row in host.runs.list()] == [None]
        await run.cancel()
        await until(lambda: not host.runtime.open_runs.places)
        [row] = [row async for row in host.runs.list()]
    assert row.usage.estimated
    assert row.cost == Decimal(row.usage.input_tokens + 2 * row.usage.output_tokens) / 1000 > 0


async def test_a_resume_that_is_tried_again_costs_both_attempts():
    @tool(approval=True)
    def pay() -> str:
        return "paid"

    def look() -> str:
        return "seen"

    model = Model(costing(1, [call("pay")]), costing(2, [call("look")]), ProviderError("down"), costing(4))
    async with serving(lambda: as_agent(model, tools=[pay, look])) as host:
        thread = host.thread("desk", "t", owner=ADA)
        answers = [approval.approve() for approval in (await thread.run("Pay")).approvals]
        with pytest.raises(ProviderError):
            await thread.run(resume=answers, run_id="again")
        await thread.run(resume=answers, run_id="again")
        assert [row.cost async for row in host.runs.list()] == [6, 1]


async def test_a_backup_is_priced_as_itself_and_a_cached_answer_is_free():
    backup = Model(using(10**6, model="gpt-4o-mini"), model="gpt-4o-mini", **OPENAI)
    client = Model(ProviderError("down")).use(Cache(), Fallback(backup))
    async with serving(lambda: as_agent(client)) as host:
        await say(host, ADA)
        await say(host, ADA)
        assert [row.cost async for row in host.runs.list()] == [0, Decimal("0.15")]


async def test_what_an_agent_only_reports_has_a_given_price_but_never_a_list_price():
    class Own(Agent):
        async def respond(self, request, emit):
            usages = [Usage(1000, model="mine"), Usage(1000, provider="openai", model="gpt-4o")]
            return Response.of("ok").replace(usages=usages)

    async with serving(lambda: Own()) as host:
        await say(host, ADA)
        assert [(row.model, row.cost) for row in await host.usage.report(by="model")] == [("gpt-4o", None), ("mine", 1)]


async def test_embeddings_are_priced_inside_a_run_and_outside_one():
    usage, asked = Usage(10**6), Asked("openai", "text-embedding-3-small", "api.openai.com")

    async def search() -> str:
        await report_call(usage, asked)
        return "found"

    model = Model(costing(1, [call("search")]), costing(1))
    async with serving(lambda: as_agent(model, tools=[search])) as host:
        await say(host, ADA)
        await record_call(host.runtime, usage, asked, tenant="acme", user="", agent="articles")
        rows = await host.usage.report(by="agent", since=datetime(2020, 1, 1, tzinfo=UTC))
    assert [(row.agent, row.cost) for row in rows] == [("articles", Decimal("0.02")), ("desk", Decimal("2.02"))]


@pytest.mark.parametrize(
    "price, words",
    [
        (0.1, "needs both rates"),
        ({"input": 1}, "needs both rates"),
        (PRICES["mine"] | {"cached": 1}, "The rates are input, output, cached_input"),
        ({"input": -1, "output": 1}, "The input rate"),
        ({"input": 1, "output": float("nan")}, "The output rate"),
        ({"input": "1", "output": 1}, "a number"),
        ({"input": 1.5e-7, "output": 6e-7}, "for a million tokens"),
    ],
)
def test_a_bad_price_is_refused_when_the_host_is_built(price, words):
    with pytest.raises(UsageError, match=words):
        new_host(prices={"mine": price})
