"""Real server processes, ended by signals."""

import json
import subprocess
import sys
from collections import Counter
from contextlib import asynccontextmanager

import httpx
import pytest

from benchmarks.faults import FAULTS, Customer, audit
from tests.hosting.endpoints.agui.desk import contents, finish, idle, read_until, rejoined, results
from tests.support.agui import Client, approve, user
from tests.support.programs import ROOT, free_port, listening
from tests.support.serving import until


@asynccontextmanager
async def worker(folder):
    """Yields a process and its client. Leaving the block is a kill -9."""
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "uvicorn",
        "--factory",
        "tests.hosting.endpoints.agui.served:build",
        "--port",
        port,
    ]
    with listening(command, port, env={"FOLDER": str(folder)}) as process:
        async with httpx.AsyncClient(timeout=60) as http:
            yield process, Client(http, f"http://127.0.0.1:{port}/agui")


async def test_conversations_continue_after_kill_9_and_a_restart(tmp_path):
    async with worker(tmp_path) as (process, client):
        await client.run(user("u1", "One"), thread="finished")
        resume = [approve((await client.run(user("u1", "refund"))).interrupts[0])]
        async with client.open(resume=resume, runId="r") as events:
            await until((tmp_path / "refunds").exists)
            process.kill()
            with pytest.raises(httpx.TransportError):
                await finish(events)

    async with worker(tmp_path) as (_, client):
        assert (await client.run(user("u2", "Two"), thread="finished")).text == "One | One | Two"
        async with rejoined(client, "r") as events:
            assert (await finish(events)).last["code"] == "run_interrupted"
        retried = await client.run(resume=resume)
    assert "outcome unknown" in results(retried)[0] and "outcome unknown" in retried.text
    assert (tmp_path / "refunds").read_text() == "paid\n"


async def test_sigterm_ends_an_open_stream_cleanly_once_the_drain_time_is_over(tmp_path):
    async with worker(tmp_path) as (process, client), client.open(user("u1", "hang")) as events:
        read = await read_until(events, "TEXT_MESSAGE_CONTENT")
        process.terminate()
        assert (await finish(events, read)).outcome == {"type": "cancelled"}
        await until(lambda: process.poll() is not None)
    async with worker(tmp_path) as (_, client):
        assert contents(await idle(client)) == ["hang", "Half "]


def faults(*options):
    done = subprocess.run([sys.executable, "benchmarks/faults.py", *options], cwd=ROOT, stdout=subprocess.PIPE)
    return done.returncode, json.loads(done.stdout)


def test_fault_script_finds_nothing_in_a_short_run():
    status, counts = faults("--kills", "12")
    assert (status, [fault for fault in FAULTS if counts[fault]]) == (0, [])
    assert counts["refunds"] > 0 and counts["runs_cut_off"] > 0
    assert counts["deliveries"] > counts["finished_from_code"] > 0


def test_fault_script_reports_a_store_that_forgets():
    status, counts = faults("--kills", "2", "--store", "sqlite:///:memory:")
    assert (status, counts["lost_turns"] > 0) == (1, True)


@pytest.mark.parametrize(
    ("texts", "payments", "interrupts", "fault"),
    [
        (["Paid acme-t"], 2, [], "double_refunds"),
        ([], 1, [], "lost_turns"),
        (["Paid acme-t"], 0, [], "lost_turns"),
        (["Paid acme-t"], 1, [{"id": "open"}], "stuck_threads"),
        (["Paid acme-t", "Done, for globex."], 1, [], "cross_tenant_reads"),
    ],
)
def test_audit_names_each_kind_of_fault(texts, payments, interrupts, fault):
    thread = {"messages": [{"id": text, "content": text} for text in texts], "interrupts": interrupts}
    counts = audit(Customer(None, "acme", "t"), thread, Counter({"acme-t": payments}))
    assert [name for name in FAULTS if counts[name]] == [fault]


@pytest.mark.parametrize(
    ("stored", "notices", "faults"),
    [(1, 1, []), (2, 1, ["repeated_runs"]), (1, 2, ["repeated_runs"]), (0, 1, ["lost_turns"]), (1, 0, ["lost_turns"])],
)
def test_audit_wants_a_finished_event_stored_once_and_acted_on_once(stored, notices, faults):
    customer = Customer(None, "acme", "t")
    customer.events["r"] = True
    events = [{"id": str(number), "content": {"data": {"run_id": "r"}}} for number in range(stored)]
    thread = {"messages": [{"id": "paid", "content": "Paid acme-t"}, *events]}
    counts = audit(customer, thread, Counter({"acme-t": 1, "r": notices}))
    assert [name for name in FAULTS if counts[name]] == faults
