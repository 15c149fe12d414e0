import asyncio
import contextvars
import datetime
import enum
import functools
import gc
import threading
import weakref
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from roundel import ChatOptions, Media, Text, ToolCall, ToolContext, ToolError, as_agent, tool
from roundel.errors import UsageError
from roundel.testing import ScriptedClient, call
from tests.support.serving import until
from tests.tools.calling import results, said


class Colour(enum.Enum):
    RED = "red"


class Address(BaseModel):
    city: str


@dataclass
class Tenant:
    name: str


def test_the_docstring_and_annotations_describe_the_tool():
    def search(title: str, ctx: ToolContext, limit: int = 5):
        """Find books.

        Args:
            title: Part of a title.
        """

    spec = tool(search).spec
    assert (spec.name, spec.description) == ("search", "Find books.")
    assert spec.schema == {
        "type": "object",
        "properties": {
            "title": {"type": "string", "description": "Part of a title."},
            "limit": {"type": "integer", "default": 5},
        },
        "required": ["title"],
        "additionalProperties": False,
    }


async def test_arguments_arrive_as_their_declared_types():
    def ship(to: Address, on: datetime.date, colour: Colour, size: tuple[int, int], gift: bool = False):
        return repr((to, on.year, colour.name, size, gift))

    arguments = {"to": {"city": "Oslo"}, "on": "2030-01-02", "colour": "red", "size": [1, 2]}
    assert await said(ship, **arguments) == "(Address(city='Oslo'), 2030, 'RED', (1, 2), False)"


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (call("pay"), "amount: Field required"),
        (call("pay", amount="lots"), "amount: Input should be a valid integer"),
        (call("pay", amount=0), "amount: Input should be greater than 0"),
        (call("pay", amount=1, note="long"), "note: String should have at most 3"),
        (call("pay", amount=1, ctx="mine"), "ctx: Extra inputs are not permitted"),
        (ToolCall("", "pay", unparsed='{"amount": 1'), "not a complete JSON object"),
        (ToolCall("", "pay", unparsed="[1]"), "not a complete JSON object"),
        (call("steal"), "no tool named 'steal'"),
    ],
)
async def test_a_bad_call_is_explained_to_the_model_and_not_run(bad, problem):
    ran = []

    def pay(ctx: ToolContext, amount: Annotated[int, Field(gt=0)], note: str = Field("", max_length=3)):
        ran.append((amount, note))

    refused, _ = await results([pay], bad, call("pay", amount=2))
    assert refused.is_error and problem in refused.content
    assert ran == [(2, "")]


async def test_a_mutable_default_is_not_shared_between_calls():
    def collect(items: list[int] = [], more: list[int] = Field(default_factory=list)):  # noqa: B006, B008
        items.append(1)
        more.append(1)
        return items + more

    assert [await said(collect) for _ in range(2)] == ["[1,1]"] * 2


async def test_sync_tools_run_together_off_the_loop_and_see_context_variables():
    everyone, tenant = threading.Barrier(50), contextvars.ContextVar("tenant")

    def meet() -> str:
        everyone.wait(60)
        return tenant.get()

    tenant.set("acme")
    assert [result.content for result in await results([meet], *[call("meet")] * 50)] == ["acme"] * 50


async def test_async_tools_run_together_and_their_results_keep_the_order_of_the_calls():
    second_ran = asyncio.Event()

    async def step(n: int) -> int:
        await second_ran.wait() if n == 1 else second_ran.set()
        return n

    assert [each.content for each in await results([step], call("step", n=1), call("step", n=2))] == ["1", "2"]


@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_a_tool_that_times_out_has_an_unknown_outcome(kind):
    release = threading.Event()

    async def waits():
        await asyncio.Event().wait()

    slow = tool(waits if kind == "async" else lambda: release.wait(60), name="slow", timeout=0.01)
    [result] = await results([slow], call("slow"))
    release.set()
    assert result.is_error and "timed out: outcome unknown" in result.content


async def test_cancelling_a_run_cancels_all_its_tools():
    running = set()

    async def hang(n: int):
        running.add(n)
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01 * n)
            running.remove(n)

    task = asyncio.create_task(results([hang], call("hang", n=1), call("hang", n=2)))
    await until(lambda: len(running) == 2)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not running


async def test_a_tool_whose_own_task_was_cancelled_does_not_end_the_run():
    async def fetch():
        inner = asyncio.create_task(asyncio.Event().wait())
        inner.cancel()
        await inner

    [[result]] = await asyncio.gather(results([fetch], call("fetch")))
    assert result.is_error


async def test_the_model_reads_a_tool_error_and_no_other_exception(caplog):
    def fail(openly: bool):
        raise ToolError("No such order") if openly else KeyError("password=hunter2")

    told, hidden = await results([fail], call("fail", openly=True), call("fail", openly=False))
    assert (told.content, told.is_error, hidden.is_error) == ("Error: No such order", True, True)
    assert "hunter2" not in hidden.content and "hunter2" in caplog.text


async def test_a_sync_tool_that_raises_stop_iteration_fails_at_once():
    def find():
        return next(order for order in [] if order)

    [result] = await results([tool(find, timeout=5)], call("find"))
    assert result.content == "Error: the tool failed unexpectedly."


@pytest.mark.parametrize(
    ("value", "content"),
    [
        ("plain é", "plain é"),
        (None, "null"),
        ({"on": datetime.date(2030, 1, 2), "to": Address(city="Oslo")}, '{"on":"2030-01-02","to":{"city":"Oslo"}}'),
        ([Tenant("acme")], '[{"name":"acme"}]'),
        (object(), "The tool ran, but its result could not be read."),
    ],
)
async def test_a_result_becomes_text(value, content):
    def give():
        return value

    assert await said(give) == content


async def test_media_in_a_result_is_attached():
    image = Media("image", "image/png", "AAAA")
    [result] = await results([tool(lambda: [Text("A chart"), image], name="chart")], call("chart"))
    assert (result.content, result.media) == ("A chart", (image,))


def with_default(name):
    def look(shop: str = name):
        return shop

    return look


def with_keyword_default(name):
    def look(*, shop: str = Field(name)):
        return shop

    return look


def with_literal(name):
    def look(shop: Literal[name]):
        return shop

    return look


def with_description(name):
    def look(shop: Annotated[str, Field(description=name)]):
        return shop

    return look


def with_docstring(name):
    def look(shop: str):
        return shop

    look.__doc__ = f"Looks in {name}."
    return look


def with_own_type(name):
    kind = enum.Enum("Shop", {name: name})

    def look(shop: kind):
        return shop.value

    return look


@pytest.mark.parametrize(
    "make", [with_default, with_keyword_default, with_literal, with_description, with_docstring, with_own_type]
)
async def test_each_tenants_closure_is_described_as_its_own(make):
    for name, other in [("acme", "globex"), ("acme", "globex"), ("globex", "acme"), ("acme", "globex")]:
        described = repr(tool(make(name)).spec)
        assert name in described and other not in described
        assert await said(make(name), **({} if "default" in make.__name__ else {"shop": name})) == name


@pytest.mark.parametrize("form", ["closure", "method", "partial"])
async def test_a_tool_shares_its_schema_and_keeps_nothing_that_it_captured(form):
    def shared(tenant, order: int):
        return tenant.name

    def make(tenant):
        def look(order: int):
            return tenant.name

        return {"closure": look, "method": shared.__get__(tenant), "partial": functools.partial(shared, tenant)}[form]

    tenants = [Tenant("acme"), Tenant("globex")]
    assert [await said(make(tenant), order=1) for tenant in tenants] == ["acme", "globex"]
    assert tool(make(tenants[0])).spec.schema is tool(make(tenants[1])).spec.schema
    references = [weakref.ref(tenant) for tenant in tenants]
    del tenants
    await until(lambda: gc.collect() is not None and not any(reference() for reference in references), 3)


def test_a_captured_default_is_not_kept_either():
    def make(tenant):
        def look(shop: Tenant = tenant):
            return shop.name

        return tool(look)

    reference = weakref.ref(tenant := Tenant("acme"))
    make(tenant)
    del tenant
    gc.collect()
    assert reference() is None


async def test_the_model_cannot_replace_what_a_partial_has_bound():
    async def look(order: int, tenant: str):
        return f"{tenant}/{order}"

    bound = functools.partial(look, tenant="acme")
    assert list(tool(bound).spec.schema["properties"]) == ["order"]
    assert await said(bound, order=1) == "acme/1"
    assert "Invalid arguments" in await said(bound, order=1, tenant="globex")


async def test_methods_and_callable_objects_are_tools():
    class Shop(Tenant):
        @tool(name="renamed")
        def decorated(self, n: int):
            return f"{self.name} {n}"

        @classmethod
        def kind(cls):
            return cls.__name__

        async def __call__(self, n: int):
            return n + 1

    shop = Shop("acme")
    calls = call("renamed", n=1), call("kind"), call("Shop", n=1)
    assert [each.content for each in await results([shop.decorated, Shop.kind, shop], *calls)] == [
        "acme 1",
        "Shop",
        "2",
    ]
    assert Shop("globex").decorated(2) == "globex 2"


async def test_a_decorators_wrapper_is_what_runs():
    @functools.wraps(with_default("acme"))
    def loud(**arguments):
        return loud.__wrapped__(**arguments).upper()

    assert await said(loud) == "ACME"


POSTPONED = """
from __future__ import annotations

def make():
    def ship(to: Address, ctx: ToolContext | None = None):
        return f"{to.city} {ctx.call.name}"

    def unknown(to: Nowhere): ...

    return ship, unknown
"""


async def test_postponed_annotations_are_resolved_in_the_functions_module():
    exec(POSTPONED, module := {"Address": Address, "ToolContext": ToolContext})
    ship, unknown = module["make"]()
    assert await said(ship, to={"city": "Oslo"}) == "Oslo ship"
    with pytest.raises(UsageError, match=r"unknown.*Nowhere.*top level"):
        tool(unknown)


def variadic(*names: str): ...
def opaque(lock: threading.Thread): ...
def generator():
    yield


@pytest.mark.parametrize(
    ("function", "problem"),
    [(variadic, "named parameters"), (opaque, "cannot be described"), (generator, "generator"), (lambda: 1, "name=")],
)
def test_a_function_that_cannot_be_a_tool_is_refused_when_the_agent_is_built(function, problem):
    with pytest.raises(UsageError, match=problem):
        as_agent(ScriptedClient(), tools=[function])


async def test_a_sync_tool_reports_progress_and_each_call_has_its_own_key():
    def work(ctx: ToolContext) -> str:
        ctx.progress("Halfway", percent=50)
        return ctx.idempotency_key

    async with as_agent(ScriptedClient([call("work")] * 2, "Done"), tools=[work]).stream("Go") as updates:
        assert [update.data async for update in updates if hasattr(update, "data")] == [{"percent": 50}] * 2
        reply = await updates.response()
    assert len({result.content for message in reply.messages for result in message.tool_results}) == 2


async def test_an_object_bound_as_a_bare_default_is_hidden_from_the_model():
    acme = Tenant("acme")

    def rename(name, tenant=acme, suffix="!"):
        tenant.name = name + suffix

    assert list(tool(rename).spec.schema["properties"]) == ["name", "suffix"]
    assert "Invalid arguments" in await said(rename, name="new", tenant={"name": "globex"})
    await said(rename, name="new")
    assert acme.name == "new!"


def test_a_bare_default_beside_annotated_parameters_is_hidden_even_if_it_is_text():
    def look(order: int, tenant="acme"): ...

    assert list(tool(look).spec.schema["properties"]) == ["order"]


async def test_a_runs_tool_is_not_dropped_for_one_of_the_agents():
    def refund(amount: int):
        return "Refunded"

    agent = as_agent(ScriptedClient(call("refund", amount=1), "Done"), tools=[refund])
    for other in (tool(refund, approval=True), tool(lambda amount: "Other", name="refund")):
        with pytest.raises(UsageError, match="Two different tools are named 'refund'"):
            await agent.run("Go", options=ChatOptions(tools=[other]))
    reply = await agent.run("Go", options=ChatOptions(tools=[refund]))
    assert reply.messages[1].tool_results[0].content == "Refunded"
