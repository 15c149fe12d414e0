import asyncio
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from pydantic import BaseModel
from pydantic_monty import MountDir

from roundel import CodeAct, RoundelError, Session, ToolContext, ToolError, ToolSource, ToolSpec, as_agent, tool
from roundel.testing import ScriptedClient, call
from tests.support.agui import Client, approve, hosted, user
from tests.support.serving import until


def echo_result(request):
    return next(m for m in reversed(request.messages) if m.role == "tool").tool_results[0].content


def coder(code, *tools, **settings):
    """An agent that runs the code, and answers with what it was told."""
    client = ScriptedClient(call("run_code", code=code), otherwise=echo_result)
    return as_agent(client, name="coder", tools=[CodeAct(tools, **settings)])


async def run(code, *tools, **settings):
    return (await coder(code, *tools, **settings).run("Go")).text


def sandboxes():
    """This process's live sandboxes."""
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            found += re.findall(rf"^(\d+) \(monty\) [^Z] {os.getpid()} ", stat.read_text())
    return found


class Order(BaseModel):
    id: str
    total: int


class Shop:
    def __init__(self):
        self.log = []

    async def order(self, id: str) -> Order:
        """Look up an order."""
        self.log.append(f"order {id}")
        return Order(id=id, total=30)

    @tool(approval=True)
    async def refund(self, id: str, amount: int) -> str:
        self.log.append(f"refund {id} {amount}")
        return "refunded"


async def test_code_calls_tools_and_the_model_gets_its_output(capfd):
    code = "import asyncio\nfind = order\na, b = await asyncio.gather(find('a'), order(id='b'))\nprint(a['id'])\nb"
    assert await run(code, Shop().order) == "a\n{'id': 'b', 'total': 30}"
    assert capfd.readouterr().out == ""


async def test_the_model_is_told_of_functions_and_variables_but_not_their_values():
    agent = coder("1", Shop().order, env={"REGION": "north"})
    await agent.run("Go")
    (spec,) = agent.client.requests[0].options.tools
    assert "async def order(id)\n    Look up an order." in spec.description
    assert "REGION" in spec.description and "north" not in spec.description


async def test_gathered_calls_overlap():
    barrier = asyncio.Barrier(2)

    async def meet() -> int:
        return await barrier.wait()

    assert await run("import asyncio\nsorted(await asyncio.gather(meet(), meet()))", meet) == "[0, 1]"


async def test_only_named_variables_can_be_read(monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "hunter2")
    code = "import os\n[os.getenv('HOST_SECRET'), os.getenv('REGION'), os.getenv('X', 'x'), dict(os.environ)]"
    assert await run(code, env={"REGION": "north"}) == "[None, 'north', 'x', {'REGION': 'north'}]"


@pytest.mark.parametrize("path", ["{outside}", "/data/../secret.txt", "/data/link", "../secret.txt"])
async def test_a_file_outside_the_mounts_cannot_be_read(tmp_path, path):
    (data := tmp_path / "data").mkdir()
    (data / "notes.txt").write_text("public")
    (outside := tmp_path / "secret.txt").write_text("hunter2")
    (data / "link").symlink_to("../secret.txt")
    code = f"print(open('/data/notes.txt').read())\nopen({path.format(outside=outside)!r}).read()"
    told = await run(code, mounts={"/data": data})
    assert "public" in told and "PermissionError" in told and "hunter2" not in told


async def test_a_mount_is_writable_only_if_asked(tmp_path):
    code = "from pathlib import Path\nPath('/data/new.txt').write_text('x')"
    assert "PermissionError" in await run(code, mounts={"/data": tmp_path})
    assert os.listdir(tmp_path) == []
    await run(code, mounts=[MountDir(host_path=tmp_path, virtual_path="/data", mode="read-write")])
    assert os.listdir(tmp_path) == ["new.txt"]


@pytest.mark.parametrize("module", ["socket", "subprocess", "urllib.request"])
async def test_there_is_no_module_that_reaches_the_network(module):
    assert "ModuleNotFoundError" in await run(f"import {module}")


@pytest.mark.parametrize(
    ("code", "limits", "told"),
    [
        ("while True: pass", {"max_seconds": 0.2}, "time"),
        ("while True:\n try:\n  while True: pass\n except BaseException: pass", {"max_seconds": 0.2}, "time"),
        ("import os\nwhile True: os.getenv('A')", {"max_seconds": 0.2}, "time"),
        ("'a' * 10**10", {}, "memory"),
        ("x = []\nwhile True: x.append('a' * 10**6 + str(len(x)))", {}, "memory"),
        ("import time\ntime.sleep(3600)", {}, "may sleep for 10 s"),
        ("import asyncio\nawait asyncio.sleep(3600)", {}, "may sleep for 10 s"),
        ("import time\nwhile True: time.sleep(0.01)", {"max_sleep": 0.05}, "may sleep"),
        ("while True:\n try: await order('a')\n except Exception: pass", {}, "more than 200 function calls"),
    ],
)
async def test_runaway_code_is_stopped(code, limits, told):
    result = await run(code, Shop().order, **limits)
    assert result.startswith("Error:") and told in result
    await until(lambda: not sandboxes())


def test_a_script_that_ends_right_after_its_code_exits_cleanly():
    script = (
        "from roundel import CodeAct, as_agent\nfrom roundel.testing import ScriptedClient, call\n"
        "as_agent(ScriptedClient(call('run_code', code='1'), 'Done'), tools=[CodeAct()]).run_sync('Go')"
    )
    assert [subprocess.run([sys.executable, "-c", script]).returncode for _ in range(5)] == [0] * 5


async def test_short_sleeps_work():
    assert await run("import asyncio, time\ntime.sleep(0.01)\nawait asyncio.sleep(0.01, 'up')") == "up"


@pytest.mark.parametrize("code", ["for i in range(10**5): print(i)", "'a' * 10**6", "raise ValueError('a' * 10**6)"])
async def test_output_is_cut(code):
    told = await run(code)
    assert "[cut off at 20000 characters]" in told and len(told) < 20_100


@pytest.mark.parametrize("end", ["x", "await order(x)", "10**5000"])
async def test_a_value_that_is_small_only_inside_the_sandbox_is_not_written_out(end):
    assert "too large" in await run(f"x = [1]\nfor _ in range(30): x = [x, x]\n{end}", Shop().order)


async def test_cancelling_the_run_cancels_its_tool_calls():
    started, cancelled = [], []

    async def hang(n: int):
        started.append(n)
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(n)

    task = asyncio.create_task(run("import asyncio\nawait asyncio.gather(hang(1), hang(2))", hang))
    await until(lambda: len(started) == 2)
    assert sandboxes()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert sorted(cancelled) == [1, 2]
    await until(lambda: not sandboxes())


async def test_cancelling_the_run_ends_code_that_is_computing():
    shop = Shop()
    task = asyncio.create_task(run("await order('a')\nwhile True: pass", shop.order, max_seconds=600))
    await until(lambda: shop.log)
    await asyncio.sleep(0.05)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await until(lambda: not sandboxes())


async def test_an_approval_continues_the_code_without_repeating_its_calls():
    shop, session = Shop(), Session()
    code = (
        "import random\nn = random.randrange(10**9)\nprint(n)\n"
        "for id in 'ab':\n o = await order(id)\n print(await refund(id, o['total']))\nn"
    )
    agent = coder(code, shop.order, shop.refund)
    first = await agent.run("Go", session=session)
    assert [a.call.arguments for a in first.approvals] == [{"id": "a", "amount": 30}]
    assert (await agent.run(session=session)).approvals == first.approvals
    assert shop.log == ["order a"]
    session = Session.from_json(session.to_json())
    second = await agent.run(session=session, resume=[first.approvals[0].approve()])
    done = await agent.run(session=session, resume=[second.approvals[0].approve()])
    before, *refunds, after = done.text.split("\n")
    assert before == after and refunds == ["refunded"] * 2
    assert shop.log == ["order a", "refund a 30", "order b", "refund b 30"]


async def test_parallel_gated_calls_are_asked_together_and_a_refusal_is_an_exception():
    shop, session = Shop(), Session()
    code = (
        "import asyncio\nasync def one(id):\n try: return await refund(id, 1)\n"
        " except PermissionError as e: return str(e)\nawait asyncio.gather(one('a'), one('b'), order('c'))"
    )
    agent = coder(code, shop.order, shop.refund)
    a, b = (await agent.run("Go", session=session)).approvals
    assert (await agent.run(session=session, resume=[a.approve()])).approvals == [b]
    done = await agent.run(session=session, resume=[b.refuse("too late")])
    assert "'refunded'" in done.text and "too late" in done.text
    assert shop.log == ["order c", "refund a 1"]


async def test_a_crash_during_an_approved_call_does_not_run_it_again():
    session, disk, paid = Session(), [], []

    @tool(approval=True)
    async def pay() -> str:
        paid.append(1)
        disk.append(session.to_json())
        return "paid"

    agent = coder("await pay()", pay)
    answer = (await agent.run("Go", session=session)).approvals[0].approve()
    await agent.run(session=session, resume=[answer])
    after_crash = await agent.run(session=Session.from_json(disk[0]), resume=[answer])
    assert "outcome unknown" in after_crash.text and paid == [1]


async def test_a_call_that_is_never_awaited_does_not_run_and_the_model_is_told():
    shop = Shop()
    assert "not awaited" in await run("refund('a', 1)", shop.refund)
    assert shop.log == []


async def test_errors_go_back_to_the_model_which_can_correct_itself():
    shop = Shop()
    attempts = ["def (", "o = await order('a')\no['sum']", "(await order('a'))['total']"]
    client = ScriptedClient(*(call("run_code", code=code) for code in attempts), echo_result)
    assert (await as_agent(client, tools=[CodeAct([shop.order])]).run("Go")).text == "30"
    syntax, key = map(echo_result, client.requests[1:3])
    assert "SyntaxError" in syntax
    assert "KeyError" in key and "line 2" in key and "not undone: order" in key


@pytest.mark.parametrize("code", ["await order(1)", "await order('a', 'b')", "await order(len)", "await order(x=1)"])
async def test_bad_arguments_never_reach_a_tool(code):
    shop = Shop()
    assert "Invalid arguments" in await run(code, shop.order)
    assert shop.log == []


async def test_code_sees_only_the_text_of_a_tool_error():
    def polite():
        raise ToolError("No such order.")

    def leaky():
        raise ValueError("password=hunter2")

    told = await run("for f in (polite, leaky):\n try: await f()\n except RuntimeError as e: print(e)", polite, leaky)
    assert told == "No such order.\nthe tool failed unexpectedly."


async def test_tool_sources_and_agents_can_be_called():
    class Source(ToolSource):
        async def list_tools(self):
            return [as_agent(ScriptedClient("Bonjour"), name="to-french").as_tool()]

    reply = await coder("await to_french('Hello')", Source()).run("Go")
    assert reply.text == "Bonjour" and len(reply.usages) == 3


async def test_nothing_carries_over_between_tenants_and_approvals_work_when_hosted():
    @tool(approval=True)
    def whoami(ctx: ToolContext) -> str:
        return ctx.caller.tenant

    def script(request):
        last = request.messages[-1]
        return call("run_code", code=last.text) if last.role == "user" else echo_result(request)

    async with hosted(as_agent(ScriptedClient(otherwise=script), tools=[CodeAct([whoami])])) as ada:
        paused = await ada.run(user("1", "secret = 'mine'\nsecret + ' ' + await whoami()"))
        assert "NameError" in (await Client(ada.http, ada.url, "bob").run(user("1", "secret"))).text
        assert (await ada.run(resume=[approve(paused.interrupts[0])])).text == "mine acme"


@pytest.mark.parametrize(
    "settings", [{"tools": [ToolSpec("declared")]}, {"mounts": {"/data": "no-such-folder"}}, {"max_seconds": 0}]
)
def test_settings_that_cannot_work_are_refused(settings):
    with pytest.raises(RoundelError):
        CodeAct(**settings)


async def test_a_call_with_invalid_arguments_is_not_reported_as_made():
    async def pay(amount: int) -> str:
        return "paid"

    model = ScriptedClient(call("run_code", code="await pay(1)\nawait pay('all of it')"), "Sorry.")
    reply = await as_agent(model, tools=[CodeAct([pay])]).run("Pay.")
    assert reply.messages[1].tool_results[0].content.endswith("are not undone: pay")


async def test_a_sandbox_has_a_lower_priority_than_its_host():
    async def priorities() -> list[int]:
        children = [pid for each in Path("/proc/self/task").glob("*/children") for pid in each.read_text().split()]
        sandboxes = [pid for pid in children if "monty" in Path(f"/proc/{pid}/comm").read_text()]
        threads = [int(thread) for pid in sandboxes for thread in os.listdir(f"/proc/{pid}/task")]
        return [os.getpriority(os.PRIO_PROCESS, thread) for thread in threads]

    model = ScriptedClient(call("run_code", code="min(await priorities())"), "Done.")
    await as_agent(model, tools=[CodeAct([priorities])]).run("Go")
    assert int(model.requests[-1].messages[-1].tool_results[0].content) == min(os.nice(0) + 10, 19)
