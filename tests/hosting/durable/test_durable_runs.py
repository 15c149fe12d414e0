"""The rules of conversations, for runs that go through the queue."""

import asyncio
import traceback
from contextlib import asynccontextmanager

import asyncpg
import pytest
from starlette.requests import Request

from roundel import Agent, SessionStore, as_agent, current_run, tool
from roundel.errors import StoreError, UsageError
from roundel.hosting import ApiKeys, Caller, Durable, Limits
from roundel.runtime.durable import database, worker
from roundel.runtime.durable.jobs import Jobs
from roundel.stores import MemoryStore
from roundel.testing import ScriptedClient, call
from roundel.workflows import workflow
from tests.support.agui import Client, Run, approve, connect, events_of, new_host, user
from tests.support.postgres import running_postgres
from tests.support.serving import until

pytestmark = pytest.mark.xdist_group("postgres")


@pytest.fixture(scope="module")
def url(postgres):
    return postgres.new_database()


def durable_host(url, factory, *, host=(), **settings):
    made = new_host(durable=Durable(url, agents=["job"], **settings), **dict(host))
    made.agent("job", lifetime="scoped")(factory)
    made.map_agui("/agui", "job")
    return made


class Job:
    """A workflow that waits in its second step if its message begins with "wait"."""

    def __init__(self):
        self.ran, self.go = [], asyncio.Event()

    async def work(self, what: str) -> str:
        self.ran.append(what)
        if what.startswith("wait") and what.endswith("2"):
            await self.go.wait()
        return what

    def build(self) -> Agent:
        @workflow
        async def job(flow):
            return [await flow.step(self.work, f"{flow.text} {n}") for n in (1, 2, 3)][-1]

        return job


@asynccontextmanager
async def started(client, *messages, **fields):
    """Yields a function that reads a run to its end."""
    async with client.open(*messages, **fields) as events:
        first = await anext(events)

        async def rest():
            return Run([first, *[event async for event in events]])

        yield rest


async def test_turns_repeats_and_edits_behave_as_in_any_run(url):
    job = Job()
    async with connect(durable_host(f"{url}?pool_size=5&timeout=9", job.build)) as client:  # the store's own options
        assert [(await client.run(user("1", "a"), runId="r")).text for _ in range(2)] == ["a 3", "a 3"]
        assert (await client.run(user("2", "b"))).text == "b 3"
        assert (await client.run(user("2", "c"))).text == "c 3"
        assert [m["content"] for m in (await client.thread())["messages"]] == ["a", "a 3", "c", "c 3"]
        assert len(job.ran) == 9
        assert await asyncio.to_thread(int) == 0
    assert await asyncio.to_thread(int) == 0  # DBOS has not taken the loop's executor with it


async def test_a_run_waits_for_a_free_worker_and_can_be_cancelled_in_the_queue_or_at_work(url):
    job = Job()
    host = durable_host(url, job.build, concurrency=1, host={"limits": Limits(runs_per_caller=2)})
    async with connect(host) as client, started(client, user("1", "wait"), runId="r") as working:
        await until(lambda: "wait 2" in job.ran)
        async with started(client, user("1", "queued"), thread="q", runId="r") as queued:
            thread = await client.thread("q")
            assert (thread["activeRunId"], thread["messages"][0]["content"]) == ("r", "queued")
            assert (await client.post(user("2"), thread="q")).status_code == 409
            assert (await client.post(user("1"), thread="third")).status_code == 429
            await client.request("POST", "/threads/q/runs/r/cancel")
            ends = [await queued()]
        await client.request("POST", "/threads/t/runs/r/cancel")
        ends.append(await working())
        assert [end.outcome["type"] for end in ends] == ["cancelled", "cancelled"]
        job.go.set()
        while (response := await client.post(user("2", "next"))).status_code == 429:
            await asyncio.sleep(0.1)
        assert Run([event async for event in events_of(response)]).text == "next 3"
    assert job.ran == ["wait 1", "wait 2", "next 1", "next 2", "next 3"]


async def test_deletion_is_final_in_the_queue_and_at_work(url):
    job = Job()
    async with (
        connect(durable_host(url, job.build, concurrency=1)) as client,
        started(client, user("1", "wait")) as working,
    ):
        await until(lambda: "wait 2" in job.ran)
        async with started(client, user("1", "queued"), thread="q") as queued:
            for thread in "qt":
                await client.request("DELETE", f"/threads/{thread}")
            assert [(await each()).last["code"] for each in (queued, working)] == ["thread_deleted"] * 2
        job.go.set()
        assert (await client.run(user("1", "last"), thread="z")).text == "last 3"
        assert [(await client.post(user("2"), thread=thread)).status_code for thread in "qt"] == [410, 410]
    assert job.ran == ["wait 1", "wait 2", "last 1", "last 2", "last 3"]


async def test_a_shutdown_leaves_the_run_to_the_next_worker_and_a_cancellation_in_between_holds(url):
    job, store = Job(), MemoryStore()

    def host(**settings):
        return durable_host(url, job.build, host={"store": store, "drain_seconds": 0}, **settings)

    async with connect(host()) as client:
        for thread in "ab":
            async with started(client, user("1", f"wait {thread}"), thread=thread, runId="r"):
                await until(lambda thread=thread: f"wait {thread} 2" in job.ran)
    job.go.set()
    async with connect(host(concurrency=0)) as client:
        await client.request("POST", "/threads/b/runs/r/cancel")
    async with connect(host()) as client:
        responses = [await client.request("GET", f"/threads/{thread}/runs/r/events") for thread in "ab"]
        a, b = [Run([event async for event in events_of(response)]) for response in responses]
    assert (a.text, b.outcome["type"]) == ("wait a 3", "cancelled")
    assert job.ran[4:] == ["wait a 2", "wait a 3"]


async def test_a_run_that_stalls_past_its_lease_while_it_is_accepted_never_holds_its_thread(url, monkeypatch):
    job, store, add = Job(), MemoryStore(), Jobs.add

    def expire():
        yield "UPDATE roundel_threads SET expires = 1 WHERE name = 't'", ()

    async def renew_nothing(leases, ttl):
        return ["held"] * len(leases)

    async def add_and_stall(jobs, queued, most):
        monkeypatch.setattr(Jobs, "add", add)
        await store.transact(expire, "write")
        await add(jobs, queued, most)
        while await jobs._has_at_least(1, queued):
            await asyncio.sleep(0.05)
        return True

    monkeypatch.setattr(Jobs, "add", add_and_stall)
    monkeypatch.setattr(store, "renew", renew_nothing)
    async with connect(durable_host(url, job.build, host={"store": store})) as client, asyncio.timeout(60):
        assert (await client.post(user("1", "stalled"))).is_error
        assert (await client.run(user("2", "next"))).text == "next 3"


async def test_a_run_whose_job_was_left_in_another_database_is_queued_again_by_the_next_request(url, tmp_path):
    job, host = Job(), {"store": MemoryStore()}
    old = durable_host(f"sqlite:///{tmp_path}/queue.db", job.build, host=host, concurrency=0)
    async with connect(old) as client, started(client, user("1", "moved")):
        pass
    async with connect(durable_host(url, job.build, host=host)) as client:
        assert (await client.post(user("2"))).status_code == 409
        await until(lambda: "moved 3" in job.ran, 60)


async def test_a_chat_agents_approval_runs_once_and_it_gets_the_requests_tools_and_context(url):
    paid, seen = [], []

    @tool(approval=True)
    def pay() -> str:
        paid.append((current_run().props, dict(current_run().headers)))
        return "paid"

    def answer(request):
        seen.append(request)
        return "Done." if paid else call("pay")

    agent = as_agent(ScriptedClient(otherwise=answer), tools=[pay])
    given = {
        "tools": [{"name": "confetti", "description": "", "parameters": {"type": "object"}}],
        "context": [{"description": "page", "value": "checkout"}],
        "forwardedProps": {"locale": "fr", "auth": "secret"},
    }
    async with connect(durable_host(url, lambda: agent, props=["locale"])) as client:
        resume = [approve(*(await client.run(user("1"), **given)).interrupts)]
        assert [(await client.run(resume=resume, **given)).text for _ in range(2)] == ["Done.", "Done."]
    assert paid == [({"locale": "fr"}, {})] and len(seen) == 2
    assert [each.name for each in seen[0].options.tools] == ["pay", "confetti"]
    assert "checkout" in str(seen[0].messages)


async def test_a_claim_that_is_not_stored_fails_the_run_and_is_never_read_as_absent(url, caplog):
    def build(caller: Caller) -> Agent:
        return as_agent(ScriptedClient(caller.claims.get("org", "everyone")))

    auth = {"auth": ApiKeys({"ada": Caller("ada", claims={"org": "acme"})})}
    async with connect(durable_host(url, build, host=auth)) as client:
        assert (await client.run(user("1"))).last["code"] == "internal_error"
    assert "to Durable(claims=)" in caplog.text

    host = durable_host(url, Job().build, host=auth)

    @host.session_store("job", lifetime="scoped")
    def store(caller: Caller) -> SessionStore:
        return stores[caller.claims["org"]]

    stores = {"acme": MemoryStore()}
    async with connect(host) as client:
        assert (await client.post(user("1"))).status_code == 500
        assert (await client.request("GET", "/threads/t")).status_code == 404


async def test_a_failing_store_is_tried_again_but_not_for_ever(url, monkeypatch):
    monkeypatch.setattr(worker, "RETRY_SECONDS", 0.01)
    monkeypatch.setattr("roundel.runtime.run.ATTEMPTS", 2)
    tries = []

    @workflow
    async def job(flow):
        tries.append(await flow.step(len, tries[:0]))
        raise StoreError("It is down.")

    async with connect(durable_host(url, lambda: job)) as client:
        assert (await client.run(user("1"))).last["code"] == "run_interrupted"
    assert len(tries) == 2


async def test_while_the_queues_database_is_down_a_run_is_refused_and_afterwards_runs_work():
    job = Job()
    with running_postgres(fsync="off") as server:
        async with connect(durable_host(server.new_database(), job.build)) as client:
            server.stop()
            assert (await client.post(user("1", "lost"))).status_code == 503
            assert (await client.request("GET", "/threads/t")).status_code == 404
            server.start()
            assert (await client.run(user("1", "back"))).text == "back 3"


@pytest.mark.parametrize("mode", ["ACCESS EXCLUSIVE", "EXCLUSIVE"])  # the second lets reads through
async def test_a_hung_database_gives_503_and_is_noticed_and_so_is_its_return(url, monkeypatch, mode):
    durable = Durable(url, agents=["job"])
    host = new_host(durable=durable)
    host.agent("job")(Job().build)
    host.map_agui("/agui", "job")
    host.map_agui("/plain", as_agent(ScriptedClient("Hello.")))
    monkeypatch.setattr(database, "PATIENCE", 0.5)
    async with connect(host) as client:
        other = await asyncpg.connect(url)
        async with other.transaction():
            await other.execute(f"LOCK TABLE roundel_dbos.workflow_status IN {mode} MODE")
            await until(lambda: not durable.is_available)
            refused = await asyncio.gather(*(client.post(user("1"), thread=f"t{n}") for n in range(20)))
            plain = await Client(client.http, client.url.replace("agui", "plain")).run(user("1", "x" * 2**20))
            monkeypatch.undo()
        await other.close()
        await until(lambda: durable.is_available)
        assert (await client.run(user("1", "back"))).text == "back 3"
    assert {each.status_code for each in refused} == {503}
    assert plain.text == "Hello."


@pytest.mark.parametrize("tenants", [("acme", "globex"), (None, None)])
async def test_a_backlog_fills_a_worker_and_keeps_no_other_tenant_waiting(url, tenants):
    job = Job()
    host = durable_host(url, job.build, concurrency=4)
    ada, bob = Caller("ada", tenants[0]), Caller("bob", tenants[1])
    async with host.lifespan():
        backlog = [await host.thread("job", f"t{n}", owner=ada).start("wait") for n in range(7)]
        await until(lambda: job.ran.count("wait 2") == 4)
        assert (await host.thread("job", "t", owner=bob).run("quick")).text == "quick 3"
        assert job.ran.count("wait 2") == 4
        job.go.set()
        assert [(await run.response()).text for run in backlog] == ["wait 3"] * 7


async def test_within_a_tenant_a_backlog_waits_behind_other_users(url, monkeypatch):
    monkeypatch.setattr("roundel.runtime.durable.jobs._BACKLOG", 1)
    job = Job()
    host = durable_host(url, job.build, concurrency=1)
    async with host.lifespan():
        asked = [("ada", "wait"), ("ada", "more"), ("sue", "sue")]
        runs = [await host.thread("job", text, owner=Caller(name, "acme")).start(text) for name, text in asked]
        job.go.set()
        await asyncio.gather(*(run.response() for run in runs))
    assert job.ran.index("sue 1") < job.ran.index("more 1")


async def test_mistakes_are_named_at_start_up(url):
    def needs_request(request: Request) -> Agent: ...

    with pytest.raises(UsageError, match=r"job -> Request.*Depend on Caller"):
        durable_host(url, needs_request).check()
    with pytest.raises(UsageError, match="'other' is not registered"):
        new_host(durable=Durable(url, agents="other")).check()
    with pytest.raises(UsageError, match="postgresql://"):
        Durable("redis://localhost", agents=["job"])
    async with durable_host(url, Job().build).lifespan():
        with pytest.raises(UsageError, match="already in use"):
            async with durable_host(url, Job().build).lifespan():
                pass


@pytest.mark.parametrize("rest", ["x@hunter2@127.0.0.1/desk", "hunter2/desk", "x@127.0.0.1:hunter2/desk"])
def test_a_url_that_does_not_parse_is_refused_without_its_password(rest):
    with pytest.raises(UsageError, match="percent-encode") as caught:
        Durable(f"postgresql://desk:{rest}", agents=["job"])
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
