import asyncio
import shlex
import subprocess

import pytest

from roundel import Session
from roundel.cli.demo.desk import CALLERS, SUPERVISORS, create_desk
from roundel.cli.demo.supervisor import print_how_to_decide
from roundel.remote import AGUIAgent
from roundel.testing import ScriptedClient, call
from tests.support.programs import program
from tests.support.serving import serve, until


def obey(request):
    """Calls the tool that the user names, and repeats its result."""
    last = request.messages[-1]
    if last.tool_results:
        return last.tool_results[0].content
    name, number = last.text.split()
    return call(name, number=int(number))


@pytest.fixture
async def tenants():
    async with serve(create_desk(ScriptedClient(otherwise=obey))) as url:
        agents = [AGUIAgent(f"{url}/support", headers={"x-api-key": key}) for key in ("acme-key", "globex-key")]
        yield agents
        for agent in agents:
            await agent.aclose()


async def test_each_tenant_sees_only_its_own_orders(tenants):
    acme, globex = tenants
    assert "rocket skates" in (await acme.run("look_up_order 1001")).text
    assert "laser pointer" in (await globex.run("look_up_order 1001")).text
    assert "no order 2002" in (await acme.run("look_up_order 2002")).text


async def test_a_refund_waits_for_approval_happens_once_and_stays_with_its_tenant(tenants):
    acme, globex = tenants

    async def refund(approved):
        session = Session()
        [asked] = (await acme.run("refund_order 1001", session=session)).approvals
        return (await acme.run(session=session, resume=[asked.approve() if approved else asked.refuse()])).text

    assert "refused" in await refund(False)
    assert "Refunded $95" in await refund(True)
    assert "already refunded" in await refund(True)
    assert "is refunded" in (await acme.run("look_up_order 1001")).text
    assert "Oslo" in (await globex.run("look_up_order 1001")).text


async def test_a_large_refund_waits_for_the_line_that_its_shops_supervisor_is_given(capsys):
    model = ScriptedClient(call("refund_order", number=1003), "I have asked.", "It is refunded.")
    host = create_desk(model)
    async with serve(host) as url:
        globex = host.thread("support", "t", owner=CALLERS["globex-key"])
        assert not (await globex.run("Refund order 1003")).approvals
        assert [each async for each in host.approvals.list(by=SUPERVISORS["acme-supervisor-key"])] == []
        print_how_to_decide(url, await anext(host.approvals.list(by=SUPERVISORS["globex-supervisor-key"])))
        line = capsys.readouterr().out.splitlines()[-1]
        await asyncio.to_thread(subprocess.run, [program("curl"), *shlex.split(line)[1:]], capture_output=True)
        await until(lambda: len(model.requests) == 3)
    assert "Refunded $300" in model.requests[-1].messages[-1].text


@pytest.mark.xdist_group("llama")
@pytest.mark.timeout(600)  # the first run downloads the model
def test_the_default_model_chats_looks_up_the_tenants_order_and_asks_before_a_refund(cli):
    said = ["Hi", "Where is order 1001?", "What is your return policy?", "Refund order 1001", "y", ""]
    done = cli.run("demo", "--chat", "--tenant", "globex", input="\n".join(said))
    greeting, found, policy, refunded = done.stdout.splitlines()
    assert "14 days" in policy and "[source: Return policy]" in done.stderr
    assert "1001" not in greeting and "Oslo" in found and "$45" in refunded
    assert done.stderr.count("[look_up_order(") == 1
    assert "Allow refund_order(number=1001)? [y/N] y" in done.stderr


@pytest.mark.xdist_group("llama")
def test_the_printed_curl_line_works_on_another_model(cli, llama_url):
    cli.env |= {"OPENAI_BASE_URL": llama_url, "OPENAI_API_KEY": "unused"}
    with cli.serving("demo", "--model", "openai:smollm2") as (process, _):
        line = next(line for line in process.stdout if line.startswith("curl "))
        events = subprocess.run([program("curl"), *shlex.split(line)[1:]], capture_output=True, text=True).stdout
    assert '"RUN_FINISHED"' in events
