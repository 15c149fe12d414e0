import asyncio

import pytest
from typer.testing import CliRunner

from roundel.cli.app import app
from roundel.errors import RoundelError
from roundel.hosting import Caller
from roundel.middleware import Redact
from roundel.runtime import inbox
from roundel.workflows import Flow, workflow
from tests.runtime.test_supervisors import REFUND, SCOPE, SUE, listed, supervised
from tests.runtime.test_threads import ADA, BOB, running
from tests.support.serving import until


@pytest.fixture(autouse=True)
def quick_inbox(monkeypatch):
    monkeypatch.setattr(inbox, "POLL_SECONDS", 0.02)


@pytest.fixture
def store(tmp_path):
    return f"sqlite:///{tmp_path}/roundel.db"


@pytest.fixture
def approvals(store):
    async def run(*arguments):
        command = ["approvals", *arguments, "--store", store]
        return (await asyncio.to_thread(CliRunner().invoke, app, command, catch_exceptions=False)).stdout

    return run


async def asked(host, owner=ADA):
    await host.thread("desk", "t", owner=owner).run("Refund it")
    [approval] = await listed(host, Caller("sue", owner.tenant, {SCOPE}))
    return approval.id


async def test_a_running_worker_carries_the_decision_out_once(store, approvals):
    desk = supervised(REFUND, "Asked.", REFUND, "Asked.")
    async with running(desk.agent, store=store) as host:
        id, other = await asked(host), await asked(host, BOB)
        [_, line] = (await approvals("list", "--tenant", "acme")).splitlines()
        assert line.split()[:6] == [id, "acme", "ada", "desk", "t", SCOPE]
        assert line.endswith('refund({"amount":500})')
        assert id not in await approvals("list", "--user", "bob")

        for _ in range(2):
            assert (await approvals("approve", id, "--by", "sue")).startswith("Approved: refund(")
        await until(lambda: len(desk.model.requests) == 5)
        with pytest.raises(RoundelError, match="sue has already decided"):
            await approvals("refuse", id, "--by", "sam")
        assert [line.split()[0] for line in (await approvals("list")).splitlines()] == ["ID", other]
        assert [(each.action, each.by) async for each in host.audit.list()] == [("approve", Caller("sue", "acme"))]
    assert desk.paid == [500]


async def test_a_refusal_waits_for_the_next_worker(store, approvals):
    desk = supervised(REFUND, "Asked.")
    async with running(desk.agent, store=store) as host:
        id = await asked(host)
    await approvals("refuse", id, "--by", "sue", "--reason", "Too much")
    async with running(desk.agent, store=store):
        await until(lambda: "Too much" in desk.prompt[-1])
    assert desk.paid == []


async def test_what_may_not_be_decided_stays_open(store, approvals):
    desk = supervised(REFUND, "Asked.")
    async with running(desk.agent.use(Redact("card")), store=store) as host:
        id = await asked(host)
        for arguments, words in [
            (["approve", id, "--by", "ada"], "cannot be the approval's owner"),
            (["approve", id, "--by", "sue", "--tenant", "globex"], "no such approval"),
            (["approve", id, "--by", "sue", "--user", "bob"], "no such approval"),
            (["approve", id, "--by", "sue", "--value", "false"], "taken for nothing else"),
            (["refuse", id, "--by", "sue", "--reason", "4111 1111 1111 1111"], "has guards"),
        ]:
            with pytest.raises(RoundelError, match=words):
                await approvals(*arguments)
        assert len(await listed(host, SUE)) == 1


async def test_an_expired_approval_cannot_be_approved(store, approvals):
    desk = supervised(REFUND, "Asked.", expires_in=0.01)
    async with running(desk.agent, store=store) as host:
        await host.thread("desk", "t", owner=ADA).run("Refund it")
        await until(lambda: len(desk.model.requests) == 3)
        [approval] = [each async for each in host.approvals.list(by=SUE, status="decided")]
        with pytest.raises(RoundelError, match="expired"):
            await approvals("approve", approval.id, "--by", "sue")
    assert desk.paid == []


async def test_a_question_takes_a_value(store, approvals):
    amounts = []

    @workflow(name="desk")
    async def steps(flow: Flow):
        amounts.append(await flow.ask("How much?", int, approver=SCOPE))
        return "Done."

    async with running(steps, store=store) as host:
        id = await asked(host)
        with pytest.raises(RoundelError, match="--value is needed"):
            await approvals("approve", id, "--by", "sue")
        await approvals("approve", id, "--by", "sue", "--value", "40")
        await until(lambda: amounts)
    assert amounts == [40]
