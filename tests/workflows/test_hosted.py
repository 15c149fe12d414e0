import asyncio
import random
import sys
from contextlib import contextmanager

import httpx
import pytest

from roundel import as_agent
from roundel.errors import LimitError, ProviderError
from roundel.testing import ScriptedClient
from roundel.workflows import sequential, workflow
from tests.support.agui import Client, Run, approve, events_of, hosted, user
from tests.support.programs import free_port, listening
from tests.support.serving import until


async def test_members_appear_as_steps_and_those_who_do_not_answer_as_subagents():
    members = [as_agent(ScriptedClient(f"From {name}"), name=name) for name in ("writer", "editor")]
    async with hosted(sequential(members)) as client:
        run = await client.run(user("1"))
        assert [event["stepName"] for event in run.of("STEP_STARTED")] == ["writer", "editor"]
        assert [event["name"] for event in run.of("SUBAGENT_STARTED")] == ["writer"]
        assert run.text == "From editor" and run.last["usage"][0]["outputTokens"] == 4
        assert [m["content"] for m in (await client.thread())["messages"]] == ["Hello", "From editor"]


async def test_a_question_is_an_interrupt_and_a_finished_turn_can_be_regenerated():
    @workflow
    async def form(flow):
        return 2 * await flow.ask("How many?", int)

    async with hosted(form) as client:
        (asked,) = (await client.run(user("1"))).interrupts
        assert (asked["reason"], asked["responseSchema"]) == ("input_required", {"type": "integer"})
        assert (await client.run(user("1"))).interrupts == [asked]
        answer = {"interruptId": asked["id"], "status": "resolved", "payload": 4}
        assert [(await client.run(resume=[answer])).text for _ in range(2)] == ["8", "8"]
        (again,) = (await client.run(user("1"))).interrupts
        assert again["id"] != asked["id"]


async def test_an_edit_starts_afresh_and_a_failure_shows_only_its_code():
    agent = as_agent(ScriptedClient(ProviderError("key=hunter2")))

    @workflow
    async def picky(flow):
        return await flow.step(agent, "Hi") if flow.text == "model" else await flow.step(int, flow.text)

    async with hosted(picky) as client:
        failures = [(await client.run(user("1", text))).last for text in ("hunter2", "model")]
        assert [each["code"] for each in failures] == ["step_failed", "provider_error"]
        assert "hunter2" not in str(failures)
        assert (await client.run(user("1", "7"))).text == "7"


async def test_killed_at_every_point_it_finishes_with_no_finished_step_run_again(tmp_path):
    """Three threads go through the same kills, each continuing in its own way."""
    (log := tmp_path / "log").touch()
    threads, last_answers = ["resend", "empty", "repeat"], {}

    @contextmanager
    def server(hang):
        port = free_port()
        command = [sys.executable, "-m", "uvicorn", "tests.workflows.killable:host", "--port", port, "--no-access-log"]
        env = {"HANG": hang, "LOG": str(log), "STORE": f"sqlite:///{tmp_path}/threads.db"}
        with listening(command, port, env=env):  # leaving it sends SIGKILL
            yield Client(http, f"http://127.0.0.1:{port}/agui")

    async def send(client, thread, answer=None):
        if answer:
            last_answers[thread] = [answer]
        resume = last_answers.get(thread, []) if answer or thread == "repeat" else []
        messages = [user("1")] if thread == "resend" or not ran(thread) else []
        while (response := await client.post(*messages, thread=thread, resume=resume)).status_code == 409:
            await asyncio.sleep(0.2)
        return Run([event async for event in events_of(response)])

    async def kill_at(point, answers=None):
        with server(point) as client:
            runs = [asyncio.create_task(send(client, each, answers and answers[each])) for each in threads]
            await until(lambda: log.read_text().count(f"@{point}\n") == len(threads), 90)
        assert all(isinstance(end, httpx.HTTPError) for end in await asyncio.gather(*runs, return_exceptions=True))

    async def kill_when_idle():
        with server("") as client:
            return {thread: await send(client, thread) for thread in threads}

    def ran(thread):
        lines = [line.split() for line in log.read_text().splitlines()]
        return sorted(what for where, what in lines if where == thread and not what.startswith("@"))

    async with httpx.AsyncClient(timeout=90) as http:
        for point in ("look", "write", "both"):
            await kill_at(point)
        for point in ("pay", "in-tip"):
            waiting = await kill_when_idle()
            await kill_at(point, {thread: approve(*run.interrupts) for thread, run in waiting.items()})
        await kill_at("ship")
        ends = await kill_when_idle()
    for thread in threads:
        assert ends[thread].text == "look write left right pay unknown ship"
        assert ran(thread) == sorted(["look", "write", "left", "right", "pay", "tip", "ship"])


@pytest.mark.parametrize("seed", range(12))
async def test_racing_branches_that_are_stopped_at_random_points_keep_every_result(seed):
    rng, made, seen = random.Random(seed), [], {}

    async def ticket() -> int:
        await asyncio.sleep(rng.choice([0, 0, 0.001]))
        made.append(mine := len(made))
        if rng.random() < 0.15:
            raise LimitError("This ends the run, whatever the other branches are doing.")
        return mine

    @workflow
    async def race(flow):
        jobs = list(range(8))

        async def worker(name):
            while jobs:
                job = jobs.pop()
                got = await asyncio.gather(*(flow.step(ticket) for _ in range(job % 3))), await flow.step(ticket)
                seen.setdefault(job, []).append((name, got))

        await asyncio.gather(*map(worker, "abc"))
        return "done"

    async with hosted(race) as client:
        while (run := await client.run(user("1"))).last["type"] == "RUN_ERROR":
            assert run.last["code"] == "run_limit"
    assert run.text == "done" and len(seen) == 8
    assert all(each == times[0] for times in seen.values() for each in times)
