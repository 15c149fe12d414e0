"""Real server processes, ended by signals."""

import sys
from contextlib import asynccontextmanager

import httpx
import pytest

from tests.hosting.endpoints.agui.desk import contents, finish, idle, read_until, rejoined, results
from tests.support.agui import Client, approve, user
from tests.support.programs import free_port, listening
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
