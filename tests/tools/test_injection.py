"""A host's services and the caller as tools' parameters, and how calls take turns with them."""

import asyncio
import functools
import random
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated

import pytest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from roundel import (
    Agent,
    ChatOptions,
    CodeAct,
    Injected,
    Message,
    Session,
    ToolContext,
    ToolResult,
    ToolSpec,
    as_agent,
    as_chat_client,
    tool,
)
from roundel.errors import UsageError
from roundel.hosting import Caller, Limits
from roundel.testing import ScriptedClient, call
from roundel.workflows import Flow, workflow
from tests.support.agui import Client, approve, connect, new_host, user
from tests.support.serving import until


class Database:
    """Fails if two use it at once."""

    def __init__(self):
        self.busy = False

    async def write(self, seconds=0.005):
        if self.busy:
            raise RuntimeError("Another operation is in progress.")
        self.busy = True
        try:
            await asyncio.sleep(seconds)
        finally:
            self.busy = False
        return "saved"


class Mailer(Database): ...


@dataclass
class Orders:
    db: Database

    async def add(self):
        return await self.db.write()


async def save(db: Injected[Database]):
    return await db.write()


async def mail(mailer: Injected[Mailer]):
    return await mailer.write()


async def order(orders: Injected[Orders]):
    return await orders.add()


def shop():
    host = new_host(limits=Limits(model_calls=500))
    host.service(Database, lifetime="scoped")
    host.service(Mailer, lifetime="scoped")
    host.service(Orders, lifetime="transient")
    return host


def calling(tools, *calls, **settings):
    """An agent that makes these calls in one reply, and answers with their results."""

    def answer(request):
        results = [result.content for message in request.messages for result in message.tool_results]
        return " ".join(results) if results else list(calls)

    return as_agent(ScriptedClient(otherwise=answer), tools=tools, **settings)


async def told(host, agent):
    host.map_agui("/agui", agent)
    async with connect(host) as client:
        return (await client.run(user("1"))).text


async def test_each_caller_gets_their_own_service_and_the_model_cannot_name_another():
    host = new_host()

    @host.service(lifetime="scoped")
    def tenant(caller: Caller) -> Annotated[str, "tenant"]:
        return caller.tenant

    def whose(caller: Caller, tenant: Injected[Annotated[str, "tenant"]], order: int = 1):
        return f"{caller.user}@{tenant}"

    assert list(tool(whose).spec.schema["properties"]) == ["order"]
    host.map_agui("/agui", calling([whose], call("whose"), call("whose", caller={"user": "eve"})))
    async with connect(host) as ada:
        assert (await ada.run(user("1"))).text.startswith("ada@acme Error: Invalid arguments: caller")
        assert (await Client(ada.http, ada.url, "bob").run(user("1"))).text.startswith("bob@globex Error")


async def test_a_callers_subclass_is_hidden_too():
    class Staff(Caller): ...

    def whose(caller: Staff | None): ...

    assert tool(whose).spec.schema["properties"] == {}


async def test_outside_a_host_a_tool_that_needs_one_is_refused_unless_it_can_do_without():
    def optional(caller: Caller | None, db: Injected[Database | None], mailer: Injected[Mailer] = "none"):
        return f"{caller} {db} {mailer}"

    assert (await calling([optional], call("optional")).run("Go")).text == "None None none"
    assert (await calling([functools.partial(save, db=Database())], call("save")).run("Go")).text == "saved"
    for tools in ([save], [CodeAct([save])]):
        with pytest.raises(UsageError, match=r"'save' needs a host's Database.*functools.partial"):
            await calling(tools).run("Go")


AROUND = {
    "alone": lambda agent: agent,
    "middleware": lambda agent: agent.use(lambda request, emit, next: next(request, emit)),
    "subagent": lambda agent: calling([agent.as_tool("helper")]),
    "model": lambda agent: as_agent(as_chat_client(agent)),
    "code": lambda agent: calling([CodeAct([save])]),
}


@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
@pytest.mark.parametrize("registered", [True, False])
async def test_start_up_fails_on_a_tool_whose_service_is_missing(around, registered):
    host, agent = new_host(), around(calling([save]))
    host.map_agui("/agui", host.agent("shop")(lambda: agent) if registered else agent)
    with pytest.raises(UsageError, match=r"'save' needs Database.*@host.service"):
        async with host.lifespan():
            pass


async def test_a_scoped_agents_missing_service_fails_its_run_before_the_model_is_asked(caplog):
    host, model = new_host(), ScriptedClient()
    host.map_agui("/agui", host.agent("shop", lifetime="scoped")(lambda: as_agent(model, tools=[save])))
    async with connect(host) as client:
        assert (await client.run(user("1"))).last["type"] == "RUN_ERROR"
    assert not model.requests
    assert "'save' needs Database" in caplog.text


async def test_an_approved_call_whose_service_cannot_be_built_is_known_not_to_have_run():
    host = new_host()

    @host.service(lifetime="scoped")
    def database() -> Database:
        raise OSError("password=hunter2")

    host.map_agui("/agui", calling([tool(save, approval=True)], call("save")))
    async with connect(host) as client:
        [question] = (await client.run(user("1"))).interrupts
        run = await client.run(resume=[approve(question)])
    assert run.text == "Error: The call was not run: a service that it needs is not available."


async def test_parallel_calls_all_save_through_one_sqlalchemy_session(tmp_path):
    host, engine = new_host(), create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/notes.db")
    async with engine.begin() as connection:
        await connection.execute(text("create table notes (n)"))

    @host.service(lifetime="scoped")
    async def session() -> AsyncIterator[AsyncSession]:
        async with AsyncSession(engine) as opened:
            yield opened

    async def note(n: int, db: Injected[AsyncSession]):
        await db.execute(text("insert into notes values (:n)"), {"n": n})
        await db.commit()
        return "saved"

    answer = await told(host, calling([note], *[call("note", n=n) for n in range(3)]))
    async with engine.connect() as connection:
        saved = (await connection.scalars(text("select n from notes"))).all()
    await engine.dispose()
    assert answer == "saved saved saved"
    assert saved == [0, 1, 2]


async def test_services_that_share_a_scoped_dependency_take_turns():
    assert await told(shop(), calling([save, order], call("order"), call("save"), call("order"))) == "saved saved saved"


async def test_a_service_that_a_tool_holds_or_looks_up_is_taken_in_turns_too():
    host = shop()

    @host.agent("shop", lifetime="scoped")
    def agent(db: Database, orders: Orders) -> Agent:
        async def closure():
            return await db.write()

        async def look_up(ctx: ToolContext):
            return await (await ctx.run.services.get(Database)).write()

        tools = [closure, orders.add, functools.partial(save, db=db), look_up]
        return calling(tools, *[call(name) for name in ("closure", "add", "save", "look_up")] * 2)

    assert await told(host, agent) == " ".join(["saved"] * 8)


@pytest.mark.parametrize("settings", [{"lifetime": "scoped", "concurrent": True}, {}, {"lifetime": "transient"}])
async def test_calls_run_together_unless_they_share_a_service_that_is_not_safe(settings):
    host, everyone = new_host(), asyncio.Barrier(3)
    host.service(Database, **settings)
    host.service(Mailer, lifetime="scoped")

    async def meet(db: Injected[Database]):
        await everyone.wait()
        return "met"

    async def join(db: Injected[Database], mailer: Injected[Mailer]):
        return await meet(db)

    assert await told(host, calling([meet, join], call("meet"), call("meet"), call("join"))) == "met met met"


async def test_a_service_that_is_safe_to_share_is_built_in_a_turn_of_its_own():
    host, both = shop(), asyncio.Barrier(2)

    @host.service(lifetime="scoped", concurrent=True)
    async def plan(db: Database) -> str:
        return await db.write()

    async def read(plan: Injected[str]):
        await both.wait()
        return plan

    assert await told(host, calling([save, read], call("save"), call("read"), call("read"))) == "saved saved saved"


async def test_subagents_and_code_take_turns_with_their_siblings():
    helper = calling([save], call("save"), call("save")).as_tool("helper")
    code = call("run_code", code="import asyncio\n' '.join(await asyncio.gather(save(), save()))")
    agent = calling([save, helper, CodeAct([save])], call("helper", task="Go"), code, call("save"))
    assert await told(shop(), agent) == " ".join(["saved"] * 5)


async def test_a_workflows_tool_steps_take_turns():
    @workflow
    async def twice(flow: Flow) -> str:
        return " ".join(await asyncio.gather(flow.step(tool(save)), flow.step(tool(order))))

    assert await told(shop(), twice) == "saved saved"


async def test_a_tool_lends_its_turn_to_the_agents_that_it_runs():
    async def delegate(db: Injected[Database]):
        replies = await asyncio.gather(*(calling([save], call("save")).run("Go") for _ in range(2)))
        return " ".join([*(reply.text for reply in replies), await db.write()])

    agent = calling([delegate, save], call("delegate"), call("save"), call("delegate"))
    assert await told(shop(), agent) == " ".join(["saved"] * 7)


async def test_calls_that_each_come_to_need_the_others_service_both_finish():
    both = asyncio.Barrier(2)

    async def first(db: Injected[Database]):
        await both.wait()
        return (await calling([mail], call("mail")).run("Go")).text

    async def second(mailer: Injected[Mailer]):
        await both.wait()
        return (await calling([save], call("save")).run("Go")).text

    assert await told(shop(), calling([first, second], call("first"), call("second"))) == "saved saved"


@pytest.mark.parametrize("seed", range(5))
async def test_any_nesting_of_calls_finishes_with_no_service_used_twice_at_once(seed):
    chance, failures = random.Random(seed), []

    def some_calls(depth):
        return calling([work], *[call("work", depth=depth) for _ in range(chance.randint(2, 3))])

    async def work(depth: int, ctx: ToolContext):
        for kind in chance.choices([Database, Mailer], k=2):
            service = await ctx.run.services.get(kind)
            try:
                await service.write(chance.random() / 1000)
            except RuntimeError as error:
                failures.append(error)
            if depth and chance.random() < 0.6:
                await some_calls(depth - 1).run("Go")
        return "done"

    assert set((await told(shop(), some_calls(2))).split()) == {"done"}
    assert failures == []


async def test_waiting_for_a_turn_is_not_part_of_the_time_out():
    async def slow(db: Injected[Database]):
        return await db.write(0.2)

    async def quick(db: Injected[Database]):
        return "done"

    async def stuck(db: Injected[Database]):
        await asyncio.Event().wait()

    tools = [slow, tool(quick, timeout=0.1), tool(stuck, timeout=0.1)]
    answer = await told(shop(), calling(tools, call("slow"), call("quick"), call("stuck")))
    assert answer.startswith("saved done The call timed out")


async def test_a_thread_that_outlasts_its_time_out_keeps_the_service():
    release, began = threading.Event(), threading.Event()

    @tool(timeout=0.2)
    def stuck(db: Injected[Database]):
        began.set()
        release.wait(60)

    answer = await told(shop(), calling([stuck, save], call("stuck"), call("save")))
    release.set()
    assert began.is_set()
    assert answer.endswith("The call was not run: an earlier call that timed out is still using what it needs.")


@pytest.mark.parametrize("parallel", [True, False])
async def test_a_call_whose_turn_never_came_is_not_an_unknown_outcome(parallel):
    host, began, session, options = shop(), [], Session(), ChatOptions(parallel_tool_calls=parallel)

    async def hang(db: Injected[Database]):
        began.append(True)
        await asyncio.Event().wait()

    async def start_and_stop():
        task = asyncio.create_task(
            calling([hang], call("hang"), call("hang"), options=options).run("Go", session=session)
        )
        await until(lambda: began)
        task.cancel()
        await asyncio.wait([task])

    await told(host, calling([start_and_stop], call("start_and_stop")))
    results = sorted(result.content for message in session.messages for result in message.tool_results)
    assert "outcome unknown" in results[0]
    assert results[1] == "The call was not run: the run stopped before its turn came."


IN_ORDER = ChatOptions(parallel_tool_calls=False)


async def test_without_parallel_tool_calls_each_call_ends_before_the_next_begins():
    events = []

    async def step(n: int):
        events.append(n)
        await asyncio.sleep(0.01 / n)
        events.append(-n)

    await calling([step], call("step", n=1), call("step", n=2), options=IN_ORDER).run("Go")
    assert events == [1, -1, 2, -2]


async def test_calls_in_order_wait_behind_an_approval_and_behind_the_callers_own_tool():
    ran, session = [], Session()

    @tool(approval=lambda n: n == 2)
    def step(n: int):
        ran.append(n)

    calls = call("step", n=1), call("step", n=2), call("step", n=3), call("pick"), call("step", n=4)
    agent = calling([step, ToolSpec("pick")], *calls, options=IN_ORDER)
    [approval] = (await agent.run("Go", session=session)).approvals
    assert ran == [1]
    session = Session.from_json(session.to_json())
    [pick] = (await agent.run(session=session, resume=[approval.approve()])).tool_calls
    assert ran == [1, 2, 3]
    await agent.run(Message("tool", [ToolResult(pick.id, "red")]), session=session)
    assert ran == [1, 2, 3, 4]
