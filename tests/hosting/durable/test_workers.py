"""Durable runs across real processes, on PostgreSQL."""

import asyncio
import json
import signal
import sys
from contextlib import ExitStack

import httpx
import pytest

from tests.support.agui import Client, Run, approve, events_of, user
from tests.support.programs import free_port, listening
from tests.support.serving import until

pytestmark = pytest.mark.xdist_group("workers")  # worth a server of their own, to run beside the other tests
STEPS = ["look", "write", "pay", "ship"]


class Shop:
    def __init__(self, folder, url, http, stack):
        self.folder, self.url, self._http, self._stack = folder, url, http, stack
        (folder / "log").touch()

    def start(self, concurrency=8, **env):
        port = free_port()
        command = [
            sys.executable,
            "-m",
            "uvicorn",
            "tests.hosting.durable.shop:host",
            "--port",
            port,
            "--no-access-log",
        ]
        env |= {"FOLDER": str(self.folder), "DATABASE": self.url, "CONCURRENCY": str(concurrency)}
        process = self._stack.enter_context(listening(command, port, env=env))
        process.ada, process.bob = (
            Client(self._http, f"http://127.0.0.1:{port}/agui", f"key-of-{name}") for name in ("ada", "bob")
        )
        return process

    async def start_front_and_worker(self, **env):
        return await asyncio.gather(*(asyncio.to_thread(self.start, concurrency, **env) for concurrency in (0, 8)))

    @property
    def log(self):
        return [line.split() for line in (self.folder / "log").read_text().splitlines()]

    def ran(self, tenant):
        return [what for whose, what, _ in self.log if whose == tenant and not what.startswith("@")]

    async def reached(self, point, process, tenants=("acme",)):
        await until(lambda: all([each, f"@{point}", str(process.pid)] in self.log for each in tenants), 90)

    def open(self, point):
        (self.folder / point).touch()


@pytest.fixture
async def shop(tmp_path, postgres, postgres_url):
    for tenant in ("acme", "globex"):
        postgres.sql(f"CREATE DATABASE {postgres_url.rpartition('/')[2]}_{tenant}")
    async with httpx.AsyncClient(timeout=90, trust_env=False) as http:
        with ExitStack() as stack:
            yield Shop(tmp_path, postgres_url, http, stack)


async def send_and_leave(client, *messages, **fields):
    async with client.open(*messages, **fields) as events:
        await anext(events)


async def rejoin(client, run):
    return Run([event async for event in events_of(await client.request("GET", f"/threads/t/runs/{run}/events"))])


def dump(postgres, url, schema):
    """Every row of every table in a schema."""
    tables = postgres.sql(f"SELECT tablename FROM pg_tables WHERE schemaname = '{schema}'", url).split()
    query = " UNION ALL ".join(f"SELECT to_jsonb(t) FROM {schema}.{table} t" for table in tables)
    return [json.loads(line) for line in postgres.sql(query, url).splitlines()]


async def test_a_killed_workers_runs_finish_by_themselves_with_no_finished_step_repeated(shop, postgres):
    (front, first), both = await shop.start_front_and_worker(), ("acme", "globex")
    clients = (front.ada, front.bob)
    for client in clients:
        await send_and_leave(client, user("1", "private words"), runId="one", forwardedProps={"auth": "props-secret"})
    await shop.reached("written", first, both)
    first.kill()

    rows = dump(postgres, shop.url, "roundel_dbos")
    assert {row["serialization"] for row in rows if row.get("serialization")} == {"portable_json"}
    jobs = [json.loads(row["inputs"])["positionalArgs"][1] for row in rows if row.get("inputs")]
    assert {(job["tenant"], job["claims"]["plan"]) for job in jobs} == {("acme", "gold"), ("globex", "gold")}
    assert "private words" not in str(rows)
    for tenant, other in (both, both[::-1]):
        bodies = " UNION ALL ".join(f"SELECT body FROM roundel_{table}" for table in ("messages", "values", "runs"))
        thread = postgres.sql(
            f"SELECT convert_from(body, 'UTF8') FROM ({bodies}) AS b",
            f"{shop.url}_{tenant}",
        )
        assert "private words" in thread and other not in thread
        assert not any(word in thread + str(rows) for word in ("secret", "key-of"))

    assert (await front.ada.thread())["activeRunId"] == "one"
    assert (await front.ada.post(user("2"))).status_code == 409
    second = shop.start()
    await shop.reached("written", second, both)
    shop.open("written")
    for client in clients:
        await send_and_leave(client, runId="two", resume=[approve(*(await rejoin(client, "one")).interrupts)])
    await shop.reached("paid", second, both)
    third = shop.start()
    second.kill()
    front.kill()
    shop.open("paid")
    await until(lambda: all("ship" in shop.ran(each) for each in both), 90)  # with no client anywhere

    for client, tenant in zip((third.ada, third.bob), both, strict=True):
        assert (await rejoin(client, "two")).text == f"look write pay ship for {tenant}/gold"
        assert len((await client.thread())["messages"]) == 2
        assert shop.ran(tenant) == STEPS
    await until(lambda: "acme" not in str(dump(postgres, shop.url, "roundel_dbos")), 60)


async def test_one_stream_lasts_through_a_stopped_and_a_frozen_worker(shop, redis):
    front, first = await shop.start_front_and_worker(REDIS=redis.url)
    async with front.ada.open(user("1")) as events:
        seen = [await anext(events)]
        while seen[-1].get("stepName") != "point":  # live, from the worker
            seen.append(await anext(events))
        first.terminate()
        second = shop.start(REDIS=redis.url)
        await until(lambda: first.poll() is not None, 60)
        await shop.reached("written", second)
        shop.open("written")
        paused = Run(seen + [event async for event in events])

    async with front.ada.open(resume=[approve(*paused.interrupts)]) as events:
        await shop.reached("paid", second)
        second.send_signal(signal.SIGSTOP)
        third = shop.start(REDIS=redis.url)
        await shop.reached("paid", third)
        second.send_signal(signal.SIGCONT)
        await asyncio.sleep(1)  # its chance to do harm
        shop.open("paid")
        ended = Run([event async for event in events])
    assert ended.last["type"] == "RUN_FINISHED" and "for acme/gold" in str(ended.events)
    assert [m["content"] for m in (await front.ada.thread())["messages"]][1:] == ["look write pay ship for acme/gold"]
    assert shop.ran("acme") == STEPS
