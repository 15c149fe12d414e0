"""Calls whose result comes later."""

import asyncio

import pytest

from roundel import CodeAct, Event, Later, Session, ToolContext, as_agent, tool
from roundel.errors import RunError, UsageError
from roundel.middleware import Redact
from roundel.testing import ScriptedClient, call
from roundel.workflows import Flow, workflow
from tests.hosting.endpoints.agui.desk import Desk, check_paired, idle, notices, results
from tests.runtime.test_supervisors import SCOPE, decided, quick_inbox, refused_with, stores  # noqa: F401
from tests.runtime.test_threads import ADA, host_of, running
from tests.support.agui import approve, connect, user
from tests.support.serving import until

EXPORT = call("export")


class Exports:
    """A desk whose `export` defers. `meanwhile` is awaited before that tool returns."""

    def __init__(self, *replies, meanwhile=None, expires_in=60, **settings):
        self.jobs = []

        @tool(**settings)
        async def export(ctx: ToolContext) -> Later:
            later = ctx.defer("The export has started.", expires_in=expires_in)
            self.jobs.append(later.id)
            if meanwhile:
                await meanwhile(later.id)
            return later

        self.tool = export
        self.desk = Desk(*replies, tools=[export])
        self.agent = self.desk.agent

    @property
    def outcome(self):
        return Event.of(self.desk.model.requests[-1].messages[-1]).data


async def completed(host, *args, **kwargs):
    return (await (await host.runs.complete(*args, **kwargs)).response()).text


async def test_a_result_starts_one_turn_however_often_it_comes(stores):  # noqa: F811
    exports = Exports(EXPORT, "It has begun.", "Hello.", "It is ready.")
    host = host_of(exports.agent, store=stores())
    async with connect(host) as client:
        asked = await client.run(user("u1"))
        assert "The export has started." in results(asked)[0]
        assert (notices(asked), asked.interrupts) == (["waiting"], [])
        [job] = exports.jobs
        assert job not in str([asked.events, await client.thread()])
        assert (await client.run(user("u2"), resume=[approve({"id": job})])).text == "Hello."

        texts = await asyncio.gather(completed(host, job, {"rows": 3}), completed(host, job, {"rows": 3}))
        assert [*texts, await completed(host, job, "Another")] == ["It is ready."] * 3
        assert exports.outcome["result"] == '{"rows":3}'
    assert len(exports.desk.model.requests) == 4
    check_paired(exports.desk.model.requests[-1].messages)


async def test_a_result_may_come_before_its_tool_has_returned():
    runs = []

    async def at_once(id):
        runs.append(await host.runs.complete(id, "Quick"))

    exports = Exports(EXPORT, "It has begun.", "It is ready.", meanwhile=at_once)
    async with running(exports.agent) as host:
        assert (await host.thread("desk", "t", owner=ADA).run("Export")).text == "It has begun."
        assert (await runs[0].response()).text == "It is ready."
    assert exports.outcome["result"] == "Quick"


async def test_a_result_still_arrives_after_its_run_was_stopped():
    exports = Exports(EXPORT, "It is ready.", meanwhile=lambda _: asyncio.Event().wait())
    async with running(exports.agent) as host:
        run = await host.thread("desk", "t", owner=ADA).start("Export")
        await until(lambda: exports.jobs)
        await run.cancel()
        with pytest.raises(RunError):
            await run.response()
        assert await completed(host, exports.jobs[0], "Three rows") == "It is ready."
    assert exports.desk.prompt[-1] == "Three rows"


async def test_a_result_reaches_the_branch_that_the_thread_has_moved_to():
    exports = Exports(EXPORT, "It has begun.", "Something else.", "It is ready.")
    host = host_of(exports.agent)
    async with connect(host) as client:
        await client.run(user("u1"))
        await client.run(user("u1"))
        assert await completed(host, exports.jobs[0], "Three rows") == "It is ready."
    assert exports.outcome["tool"] == "export"


async def test_a_result_that_came_after_a_later_message_outlasts_its_regeneration():
    exports = Exports(EXPORT, "It has begun.", "Hello.", "It is ready.")
    async with connect(host := host_of(exports.agent)) as client:
        await client.run(user("u1"))
        await client.run(user("u2"))
        await completed(host, exports.jobs[0], "Three rows")
        for _ in range(2):
            await client.run(user("u2"))
            assert sum("Three rows" in message.text for message in exports.desk.model.requests[-1].messages) == 1
        await client.run(user("u1"))
        assert not any("Three rows" in message.text for message in exports.desk.model.requests[-1].messages)


async def test_a_job_of_a_turn_that_was_cut_short_and_sent_again_still_reports():
    jobs = []

    async def export(ctx: ToolContext):
        jobs.append(ctx.defer("Started.").id)
        await asyncio.Event().wait()

    model = ScriptedClient(call("export"), "Something else.", "It is ready.")
    async with connect(host := host_of(as_agent(model, name="desk", tools=[export]))) as client:
        async with client.open(user("u1")):
            await until(lambda: jobs)
        await idle(client)
        await client.run(user("u1"))
        assert await completed(host, jobs[0], "Three rows") == "It is ready."
    assert Event.of(model.requests[-1].messages[-1]).data["result"] == "Three rows"


async def test_an_error_is_told_as_one_and_a_result_is_redacted_before_it_is_stored(tmp_path):
    exports = Exports(EXPORT, "Begun.", "Sorry.", EXPORT)
    async with running(exports.agent.use(Redact("email")), store=f"sqlite:///{tmp_path}/store.db") as host:
        thread = host.thread("desk", "t", owner=ADA)
        await thread.run("Export")
        await completed(host, exports.jobs[0], error="The disk is full.")
        assert exports.outcome["error"] == "Error: The disk is full."
        await thread.run("Again")
        await completed(host, exports.jobs[1], "Sent to ada@acme.example")
        assert exports.outcome["result"].startswith("Sent to")
        assert not any(b"ada@acme" in file.read_bytes() for file in tmp_path.iterdir())


async def test_the_deadline_passes_with_nobody_there():
    exports = Exports(EXPORT, "It has begun.", expires_in=0.2)
    async with running(exports.agent) as host:
        await host.thread("desk", "t", owner=ADA).run("Export")
        await until(lambda: len(exports.desk.model.requests) == 3)
        assert "outcome unknown" in exports.outcome["error"]
        assert await refused_with(host.runs.complete(exports.jobs[0], "Late")) == 410


async def test_an_unknown_id_is_an_error(monkeypatch):
    monkeypatch.setattr("roundel.runtime.decisions._SAVED_WITHIN", 0)
    exports = Exports(EXPORT)
    async with running(exports.agent) as host:
        thread = host.thread("desk", "t", owner=ADA)
        await thread.run("Export")
        assert await refused_with(host.runs.complete("nonsense\0", "x")) == 404
        assert await refused_with(host.runs.complete(exports.jobs[0], "x", tenant="globex")) == 404
        with pytest.raises(UsageError, match="plain data"):
            await host.runs.complete(exports.jobs[0], object())
        await thread.delete()
        assert await refused_with(host.runs.complete(exports.jobs[0], "x")) == 404


async def test_a_tool_that_fails_after_deferring_waits_for_nothing():
    async def fail(_):
        raise OSError("The queue is down.")

    exports = Exports(EXPORT, meanwhile=fail)
    async with running(exports.agent) as host:
        thread = host.thread("desk", "t", owner=ADA)
        await thread.run("Export")
        assert (await thread.read()).waiting == []
        assert await refused_with(host.runs.complete(exports.jobs[0], "x")) == 410


async def test_an_approved_call_may_defer():
    exports = Exports(EXPORT, "Asked.", "It is ready.", approver=SCOPE)
    async with running(exports.agent) as host:
        await host.thread("desk", "t", owner=ADA).run("Export")
        await decided(host)
        [job] = exports.jobs
        assert await completed(host, job, "Three rows") == "It is ready."
    assert exports.outcome["result"] == "Three rows"


async def test_a_sync_tool_defers_from_its_thread():
    jobs = []

    def export(ctx: ToolContext):
        jobs.append(ctx.defer("Started."))
        return jobs[0]

    async with running(Desk(EXPORT, "Begun.", "Ready.", tools=[export]).agent) as host:
        await host.thread("desk", "t", owner=ADA).run("Export")
        assert await completed(host, jobs[0].id, "x") == "Ready."


async def test_a_workflow_stays_paused_and_its_step_gives_the_value():
    exports = Exports()

    @workflow(name="desk")
    async def report(flow: Flow):
        return f"{(await flow.step(exports.tool))['rows']} rows"

    async with running(report) as host:
        thread = host.thread("desk", "t", owner=ADA)
        await thread.run("Export")
        assert (await thread.run("Hello?")).text == ""
        [job] = exports.jobs
        assert await completed(host, job, {"rows": 3}) == "3 rows"


async def test_code_goes_on_with_the_result():
    exports = Exports()
    model = ScriptedClient(call("run_code", code="(await export())['rows'] * 2"), otherwise="Done.")
    async with running(as_agent(model, tools=[CodeAct([exports.tool])])) as host:
        await host.thread("desk", "t", owner=ADA).run("Export")
        await completed(host, exports.jobs[0], {"rows": 3})
    assert Event.of(model.requests[-1].messages[-1]).data["result"] == "6"


async def test_outside_a_host_the_result_is_an_answer():
    exports, session = Exports(EXPORT, "It is ready."), Session()
    [approval] = (await exports.agent.run("Export", session=session)).approvals
    assert (await exports.agent.run(session=session, resume=[approval.answer("Three rows")])).text == "It is ready."
    assert exports.desk.prompt[-1] == "Three rows"
