import asyncio
import functools
import random
from dataclasses import dataclass
from datetime import date

import pytest
from pydantic import BaseModel, Field, SecretStr

from roundel import ChatOptions, Message, RoundelError, Session, ToolContext, as_agent, as_chat_client, tool
from roundel.chat.updates import StepFinished, StepStarted, SubagentUpdate
from roundel.errors import LimitError, OutputError, ProviderError
from roundel.testing import ScriptedClient, call
from roundel.workflows import CheckpointError, StepError, StepRefusedError, replay, workflow
from tests.support.serving import until


class Log(list):
    """What really ran."""

    async def note(self, what):
        self.append(what)
        return what

    @tool(approval=True)
    async def pay(self, amount: int) -> str:
        self.append(f"pay {amount}")
        return "paid"


@pytest.fixture
def log():
    return Log()


def yes(reply):
    return [approval.approve() for approval in reply.approvals]


async def approved_throughout(agent, text="Go"):
    """Runs to the end, saying yes to everything, with the session written and read again at each pause."""
    session = Session()
    reply = await agent.run(text, session=session)
    while reply.approvals:
        session = Session.from_json(session.to_json())
        reply = await agent.run(session=session, resume=yes(reply))
    return reply


class Verdict(BaseModel):
    score: int = Field(alias="Score")


@dataclass
class Parcel:
    sent: date
    label: bytes
    weight: float


async def test_steps_are_agents_tools_and_functions():
    writer = as_agent(ScriptedClient("A draft"), name="writer")
    judge = as_agent(ScriptedClient("not JSON", "not JSON", '{"Score": 4}'), name="judge")

    @tool
    def double(n: int) -> int:
        return 2 * n

    @workflow
    async def review(flow):
        """Writes and scores."""
        draft = await flow.step(writer, flow.text)
        verdict = await flow.step(judge, draft, output=Verdict)
        return f"{await flow.step(str.upper, draft)}: {await flow.step(double, verdict.score)}"

    async with review.stream("Write") as stream:
        updates = [update async for update in stream]
    assert (review.name, review.description) == ("review", "Writes and scores.")
    assert "".join(update.text for update in updates) == "A DRAFT: 8"
    assert "".join(u.update.text for u in updates if type(u) is SubagentUpdate).startswith("A draft")
    for kind in (StepStarted, StepFinished):
        assert [u.name for u in updates if type(u) is kind] == ["writer", "judge", "upper", "double"]


async def test_each_model_call_is_counted_in_the_run_that_made_it():
    agent = as_agent(ScriptedClient(otherwise="Hi"))

    @workflow
    async def twice(flow):
        await flow.step(agent, "one")
        await flow.step(agent, "two")
        await flow.confirm("More?")
        return await flow.step(agent, "three")

    first = await twice.run("Go", session=(session := Session()))
    second = await twice.run(session=session, resume=yes(first))
    assert (len(first.usages), len(second.usages), len(agent.client.requests)) == (2, 1, 3)


async def test_a_result_has_its_annotated_type_the_first_time_and_after_a_pause():
    parcel, got = Parcel(date(2030, 1, 2), b"\xff", float("inf")), []

    async def pack() -> "list[Parcel]":
        return [parcel]

    async def say() -> Message:
        return Message("user", "Hi", "id")

    @tool
    def judge() -> Verdict:
        return Verdict(Score=1)

    @workflow
    async def typed(flow):
        got.append([await flow.step(each) for each in (pack, say, judge, lambda: (1, 2))])
        await flow.confirm("Go on?")

    await approved_throughout(typed)
    assert got == [[[parcel], Message("user", "Hi", "id"), Verdict(Score=1), [1, 2]]] * 2


async def test_a_loop_repeats_no_step_even_with_equal_arguments(log):
    @workflow
    async def loop(flow):
        for _ in range(3):
            await flow.step(log.note, "same")
            await flow.step(log.pay, 5)
        return "done"

    assert (await approved_throughout(loop)).text == "done"
    assert log == ["same", "pay 5"] * 3


@pytest.mark.parametrize("seed", range(50))
async def test_racing_branches_get_the_same_results_again(seed):
    rng, tickets, outcomes = random.Random(seed), [], []

    async def ticket() -> int:
        tickets.append(mine := len(tickets))
        for _ in range(rng.randrange(8)):
            await asyncio.sleep(0)
        return mine

    @workflow
    async def race(flow):
        jobs, finished = list(range(9)), []

        async def worker(name):
            while jobs:
                job = jobs.pop()
                pair = await asyncio.gather(flow.step(ticket), flow.step(ticket)) if job % 2 else None
                finished.append((name, job, pair, await flow.step(ticket)))

        await asyncio.gather(*map(worker, "abc"))
        outcomes.append(finished)
        await flow.confirm("Go on?")

    await approved_throughout(race)
    assert outcomes[0] == outcomes[1] and len(tickets) == 17


async def test_a_branch_may_sleep_between_steps(log):
    @workflow
    async def slow(flow):
        async def sleeper():
            await asyncio.sleep(1.3)
            await flow.step(log.note, "late")

        async with asyncio.TaskGroup() as group:
            group.create_task(sleeper())
            await flow.step(until_late)
        await flow.confirm("Go on?")
        return "done"

    async def until_late():
        await until(lambda: log)

    assert (await approved_throughout(slow)).text == "done" and log == ["late"]


async def test_a_pause_waits_for_running_siblings_and_gathers_all_questions(log):
    release = asyncio.Event()

    async def slow():
        log.append("slow")
        await release.wait()

    @workflow
    async def parallel(flow):
        async def sibling():
            await flow.step(slow)
            await asyncio.gather(flow.step(log.note, "after"))
            return await flow.confirm("Sibling?")

        return await asyncio.gather(flow.step(log.pay, 1), sibling())

    task = asyncio.create_task(parallel.run("Go", session=(session := Session())))
    await until(lambda: log)
    await asyncio.sleep(0.02)
    release.set()
    pay, question = (await task).approvals
    assert log == ["slow", "after"]
    assert (await parallel.run(session=session, resume=[question.refuse()])).approvals == [pay]
    assert (await parallel.run(session=session, resume=[pay.approve()])).text == '["paid",false]'
    assert log == ["slow", "after", "pay 1"]


async def test_except_and_finally_cannot_swallow_or_outrun_a_pause(log):
    @workflow
    async def careful(flow):
        try:
            return await flow.step(log.pay, 1)
        except Exception:
            return await flow.step(log.note, "fallback")
        finally:
            await flow.step(log.note, "clean up")

    assert (await approved_throughout(careful)).text == "paid"
    assert log == ["pay 1", "clean up"]


async def test_except_cannot_swallow_a_limit():
    agent = as_agent(ScriptedClient(otherwise=call("nothing")), max_model_calls=2)

    @workflow
    async def stubborn(flow):
        while True:
            try:
                return await flow.step(agent, "Go")
            except Exception:
                continue

    with pytest.raises(LimitError):
        await stubborn.run("Go")


async def test_a_failure_that_was_handled_is_not_tried_again(log):
    async def broken():
        log.append("broken")
        raise KeyError("gone")

    @workflow
    async def handled(flow):
        try:
            await flow.step(broken)
        except StepError as error:
            await flow.step(log.note, error.kind)
        await flow.confirm("Go on?")

    await approved_throughout(handled)
    assert log == ["broken", "KeyError"]


async def test_a_step_that_the_function_gave_up_on_does_not_spoil_the_checkpoint(log):
    @workflow
    async def impatient(flow):
        try:
            await asyncio.wait_for(flow.step(asyncio.sleep, 3600), 0.01)
        except TimeoutError:
            await flow.step(log.note, "fallback")
        await flow.step(log.pay, 1)

    await approved_throughout(impatient)
    assert log == ["fallback", "pay 1"]


@pytest.mark.parametrize("again", [None, "Go"])
async def test_after_a_failure_only_the_failed_step_runs_again(log, again):
    agent = as_agent(ScriptedClient(ProviderError("down"), "Up"))

    @workflow
    async def flaky(flow):
        await flow.step(log.note, flow.text)
        return await flow.step(agent, "Hi")

    with pytest.raises(ProviderError):
        await flaky.run("Go", session=(session := Session()))
    assert (await flaky.run(again, session=session)).text == "Up"
    assert (await flaky.run(session=session)).messages == []
    assert log == ["Go"] and [m.text for m in agent.client.requests[1].messages] == ["Hi"]


async def test_a_tool_that_is_tried_again_keeps_its_idempotency_key():
    keys = []

    @tool
    def send(ctx: ToolContext) -> str:
        keys.append(ctx.idempotency_key)
        return str(1 / (len(keys) - 1))

    @workflow
    async def sender(flow):
        return await flow.step(send)

    with pytest.raises(StepError):
        await sender.run("Go", session=(session := Session()))
    await sender.run(session=session)
    await sender.run("Go", session=session)
    assert keys[0] == keys[1] != keys[2]


async def test_a_different_message_after_a_failure_starts_afresh():
    @workflow
    async def number(flow):
        return await flow.step(int, flow.text)

    with pytest.raises(StepError, match="Step 'int' raised ValueError"):
        await number.run("x", session=(session := Session()))
    assert (await number.run("7", session=session)).text == "7"


async def test_cancelling_stops_every_step_and_keeps_those_that_finished(log):
    release = asyncio.Event()

    async def hang():
        log.append("hang")
        try:
            await release.wait()
        finally:
            log.append("left")

    @workflow
    async def stuck(flow):
        await flow.step(log.note, "first")
        await asyncio.wait([asyncio.create_task(flow.step(hang))])
        return "done"

    task = asyncio.create_task(stuck.run("Go", session=(session := Session())))
    await until(lambda: "hang" in log)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert log == ["first", "hang", "left"]
    release.set()
    assert (await stuck.run(session=session)).text == "done" and log.count("first") == 1


async def test_a_refused_step_does_not_run(log):
    @workflow
    async def payer(flow):
        try:
            return await flow.step(log.pay, amount=1)
        except StepRefusedError as error:
            return error.message

    (approval,) = (await payer.run("Go", session=(session := Session()))).approvals
    assert (approval.call.name, approval.call.arguments) == ("pay", {"amount": 1})
    assert "too much" in (await payer.run(session=session, resume=[approval.refuse("too much")])).text
    assert log == []


async def test_a_member_can_pause_for_its_own_tool(log):
    agent = as_agent(ScriptedClient(call("pay", amount=2), '{"Score": 2}'), tools=[log.pay])

    @workflow
    async def outer(flow):
        return (await flow.step(agent, [Message("user", "Pay")], output=Verdict)).score

    assert (await approved_throughout(outer)).text == "2"
    assert log == ["pay 2"] and len(agent.client.requests) == 2


async def test_a_person_is_asked_until_the_answer_is_valid():
    @workflow
    async def form(flow):
        return (await flow.ask("When?", date)).year

    (first,) = (await form.run("Go", session=(session := Session()))).approvals
    assert (first.message, first.schema) == ("When?", {"type": "string", "format": "date"})
    (second,) = (await form.run(session=session, resume=[first.answer("soon")])).approvals
    assert "not valid" in second.message
    assert (await form.run(session=session, resume=[second.answer(date(2030, 1, 1))])).text == "2030"


async def test_a_late_yes_is_a_no_and_a_declined_question_raises():
    @workflow
    async def form(flow):
        await flow.ask(f"Sure: {await flow.confirm('Sure?', expires_in=0)}")

    first = await form.run("Go", session=(session := Session()))
    (question,) = (await form.run(session=session, resume=yes(first))).approvals
    assert question.message == "Sure: False"
    with pytest.raises(StepRefusedError):
        await form.run(session=session, resume=[question.refuse()])


async def test_input_that_comes_during_a_pause_is_kept_and_starts_nothing(log):
    @workflow
    async def desk(flow):
        if await flow.step(log.note, flow.text) == "refund":
            await flow.confirm("Sure?")
        return f"did {flow.text}"

    first = await desk.run("refund", session=(session := Session()))
    for text in ("status", "refund"):
        assert (await desk.run(text, session=session)).approvals == first.approvals
    assert log == ["refund"]
    for _ in range(2):
        done = await desk.run(session=session, resume=yes(first))
        assert [m.text for m in done.messages] == ["did refund"]
    assert log == ["refund"]
    assert [m.text for m in session.messages] == ["refund", "status", "refund", "did refund"]


async def test_each_turn_runs_afresh_and_sees_the_conversation(log):
    @workflow
    async def chat(flow):
        await flow.step(log.note, "step")
        return "+".join(m.text for m in flow.messages)

    await chat.run("a", session=(session := Session()))
    assert (await chat.run("a", session=session)).text == "a+a+a"
    assert log == ["step"] * 2 and "work/flow/" not in session.to_json()


@pytest.mark.parametrize(
    ("steps", "problem"),
    [([(str, "a"), (str, "c")], "other arguments"), ([(repr, "a")], "'repr' where the step 'str'"), ([], "ended")],
)
async def test_a_changed_function_fails_clearly_before_any_new_step(log, steps, problem):
    def version(steps):
        async def run(flow):
            for function, argument in steps:
                await flow.step(function, argument)
            return await flow.step(log.pay, 1) if steps else "nothing"

        return workflow(run)

    old = version([(str, "a"), (str, "b")])
    paused = await old.run("Go", session=(session := Session()))
    with pytest.raises(CheckpointError, match=problem):
        await version(steps).run(session=session, resume=yes(paused))
    assert log == []
    assert (await version([]).run("Other", session=Session.from_json(session.to_json()))).text == "nothing"
    assert (await old.run(session=session)).approvals == paused.approvals
    assert (await old.run(session=session, resume=yes(paused))).text == "paid"


async def test_a_changed_result_type_fails_clearly():
    def version(kind):
        async def get() -> kind:
            return "text"

        async def run(flow):
            await flow.step(get)
            await flow.confirm("Go on?")

        return workflow(run)

    paused = await version(str).run("Go", session=(session := Session()))
    with pytest.raises(CheckpointError, match="'get' is not of the type"):
        await version(int).run(session=session, resume=yes(paused))


@pytest.mark.parametrize(
    ("misuse", "problem"),
    [
        (lambda flow: flow.step(print, object()), "arguments of step 'print' must be plain data"),
        (lambda flow: flow.step(lambda: object()), "result must be plain data"),
        (lambda flow: flow.step(lambda: {"key": SecretStr("abc")}), "holds a secret"),
        (lambda flow: flow.step(lambda: flow.step(int)), "inside another step"),
        (lambda flow: flow.step("text"), r"Write step\(f, x\)"),
    ],
)
async def test_misuse_is_named(misuse, problem):
    async def run(flow):
        await misuse(flow)

    with pytest.raises(RoundelError, match=problem):
        await workflow(run).run("Go")


async def test_what_is_bound_to_a_step_need_not_be_data():
    @workflow
    async def bound(flow):
        return await flow.step(functools.partial(lambda client, n: n, object()), 3)

    assert (await bound.run("Go")).text == "3"


@pytest.mark.parametrize(("value", "kind"), [(Verdict(Score=3), Verdict), ([1, 2], list[int]), ("text", str)])
async def test_a_result_is_the_typed_output(value, kind):
    async def run(flow):
        return value

    assert (await workflow(run).run("Go", output=kind)).value == value


async def test_a_result_of_the_wrong_type_does_not_run_the_steps_again(log):
    @workflow
    async def wrong(flow):
        return await flow.step(log.note, "text")

    with pytest.raises(OutputError):
        await wrong.run("Go", output=Verdict)
    assert log == ["text"]


async def test_as_a_chat_client_it_needs_consent_and_gets_only_the_response_format():
    seen = []

    @workflow
    async def spy(flow):
        seen.append(flow.options.given())
        return Verdict(Score=1)

    with pytest.raises(RoundelError, match="allow_non_chat_agents"):
        as_chat_client(spy)
    options = ChatOptions(response_format=Verdict, instructions="Be brief.", temperature=0, tools=[Log().note])
    await as_chat_client(spy, allow_non_chat_agents=True).complete("Go", options=options)
    assert seen == [{"response_format": Verdict}]


@pytest.mark.parametrize("how", ["tool", "model", "step", "middleware"])
async def test_it_pauses_and_resumes_inside_another_agent(log, how):
    @workflow
    async def inner(flow):
        await flow.step(log.note, len(flow.messages))
        await flow.step(log.pay, 1)
        return await flow.step(log.pay, 2)

    async def as_step(flow):
        return await flow.step(inner, flow.text)

    client = ScriptedClient(call("inner", task="Go"), lambda request: request.messages[-1].tool_results[0].content)
    outer = {
        "tool": as_agent(client, tools=[inner.as_tool()]),
        "model": as_agent(as_chat_client(inner, allow_non_chat_agents=True)),
        "step": workflow(as_step),
        "middleware": inner.use(lambda request, emit, call_next: call_next(request, emit)),
    }[how]
    assert (await approved_throughout(outer)).text == "paid"
    assert log == [1, "pay 1", "pay 2"]


async def test_as_another_agents_model_it_answers_each_turn():
    @workflow
    async def echo(flow):
        return flow.text

    outer, session = as_agent(as_chat_client(echo, allow_non_chat_agents=True)), Session()
    assert [(await outer.run(text, session=session)).text for text in "aab"] == ["a", "a", "b"]


async def test_a_changed_function_without_branches_fails_without_waiting(monkeypatch):
    monkeypatch.setattr(replay, "_PATIENCE", 1e6)

    def version(*words):
        async def run(flow):
            return [await flow.step(str, word) for word in words], await flow.confirm("Go on?")

        return workflow(run)

    paused = await version("a", "b").run("Go", session=(session := Session()))
    for changed in (version("a", "c"), version("b", "a"), version("a")):
        with pytest.raises(CheckpointError):
            await changed.run(session=session, resume=yes(paused))


def two_branches(log, wait, word):
    async def slow(flow):
        await asyncio.sleep(wait)
        return await flow.step(log.note, word)

    async def run(flow):
        return await asyncio.gather(slow(flow), flow.confirm("Go on?"))

    return workflow(run)


async def test_a_branch_that_is_much_slower_in_a_replay_is_not_taken_for_a_change(log):
    paused = await two_branches(log, 0, "a").run("Go", session=(session := Session()))
    assert (await two_branches(log, 1.5, "a").run(session=session, resume=yes(paused))).text == '["a",true]'
    assert log == ["a"]


async def test_a_changed_branch_fails_before_any_new_step(log, monkeypatch):
    monkeypatch.setattr(replay, "_PATIENCE", 0.05)
    paused = await two_branches(log, 0, "a").run("Go", session=(session := Session()))
    with pytest.raises(CheckpointError, match="other arguments"):
        await two_branches(log, 0, "b").run(session=session, resume=yes(paused))
    assert log == ["a"]
