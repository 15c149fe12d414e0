"""A run that did not end in an answer is never taken for one."""

import pytest
from pydantic import BaseModel

from roundel import Message, Response, ToolSpec, as_agent
from roundel.errors import OutputError
from roundel.testing import ScriptedClient, call
from roundel.workflows import Workflow, concurrent, group_chat, handoff, sequential

BESIDE_A_CALL = ['{"score": 0}', call("look")]


class Verdict(BaseModel):
    score: int


def look() -> str:
    return "Seen"


def cut_short(text, reason):
    return Response([Message("assistant", text, cut_short=reason)] if text else [], reason)


def agent(*replies, name="inner"):
    return as_agent(ScriptedClient(*replies), name=name, tools=[look, ToolSpec("declared")])


async def told(inner):
    """The result that an outer agent's model gets from `inner`."""
    inner_tool = inner.as_tool()
    outer = ScriptedClient(call(inner_tool.name, task="Go"), "Done")
    await as_agent(outer, tools=[inner_tool]).run("Go")
    return outer.requests[1].messages[-1].tool_results[0]


def stepping(inner, **arguments):
    async def body(flow):
        return await flow.step(inner, "Go", **arguments)

    return Workflow(body)


@pytest.mark.parametrize("nothing", [[], Response(), " ", "<think>Hm.</think>"])
async def test_words_beside_a_call_are_not_the_typed_answer(nothing):
    assert (await agent(BESIDE_A_CALL, nothing, '{"score": 7}').run("Go", output=Verdict)).value.score == 7
    with pytest.raises(OutputError):
        await agent(BESIDE_A_CALL, nothing).run("Go", output=Verdict, output_retries=0)


@pytest.mark.parametrize("nothing", [[], cut_short("", "length"), cut_short("", "refusal")])
async def test_words_beside_a_call_are_not_the_text_of_a_run_whose_last_reply_had_none(nothing):
    assert (await agent(BESIDE_A_CALL, nothing).run("Go")).text == ""


@pytest.mark.parametrize(
    "answer",
    [
        '<think>Is it {"score": 0}?</think>\n{"score": 7}',
        '\n<think>\n\n</think>\n```json\n{"score": 7}\n```',
        'The template began this block.</think>{"score": 7}',
        '{"score": 7, "note": "<think>a</think>"}',
    ],
)
async def test_thinking_is_not_part_of_a_typed_answer(answer):
    assert (await ScriptedClient(answer).complete("Go", output=Verdict, output_retries=0)).value.score == 7


async def test_thinking_is_not_part_of_what_a_tool_or_a_step_gives():
    assert (await told(agent("<think>Hm.</think>\nYes"))).content == "Yes"
    assert (await stepping(agent("<think>Hm.</think>\nYes")).run("Go")).text == "Yes"


@pytest.mark.parametrize(
    ("replies", "words"),
    [
        ([BESIDE_A_CALL, Response()], "gave no answer"),
        (["<think>Hm"], "gave no answer"),
        ([BESIDE_A_CALL, cut_short("", "length")], "was cut off"),
        ([cut_short("I will not.", "refusal")], "declined to answer. I will not."),
        ([["Let me see.", call("declared")]], "only declared"),
    ],
)
async def test_an_outer_agent_is_told_that_there_was_no_answer(replies, words):
    result = await told(agent(*replies))
    assert result.is_error
    assert words in result.content


async def test_an_outer_agent_is_told_that_an_answer_was_cut_off():
    assert (await told(agent(cut_short("Half", "length")))).content == "Half\n[cut off at the token limit]"


UNFINISHED = [cut_short("Half", "length"), cut_short("I will not.", "refusal"), ["Let me see.", call("declared")]]


@pytest.mark.parametrize("output", [None, Verdict | None])
@pytest.mark.parametrize("reply", UNFINISHED)
async def test_a_step_fails_without_a_whole_answer(reply, output):
    with pytest.raises(OutputError):
        await stepping(agent(reply), output=output).run("Go")


async def test_a_workflow_that_returns_nothing_can_be_a_step():
    async def quiet(flow):
        return None

    assert (await stepping(Workflow(quiet)).run("Go")).text == ""


@pytest.mark.parametrize("reply", UNFINISHED)
async def test_a_pattern_marks_or_refuses_a_members_unfinished_reply(reply):
    last = agent("Done", name="last")
    await sequential([agent(reply), last]).run("Go")
    assert "[The agent " in last.client.requests[0].messages[-1].text
    assert "[The agent " in (await concurrent([agent(reply)]).run("Go")).text
    with pytest.raises(OutputError):
        await concurrent([agent(reply)], lambda texts: texts["inner"]).run("Go")


@pytest.mark.parametrize(
    "pattern",
    [
        sequential,
        handoff,
        lambda agents: group_chat(agents, max_rounds=1),
        lambda agents: concurrent([agent("Yes", name="first")], agents[0]),
    ],
)
async def test_a_pattern_does_not_pass_off_its_last_reply_as_an_answer(pattern):
    assert (await pattern([agent(cut_short("Half", "length"))]).run("Go")).finish_reason == "length"
    with pytest.raises(OutputError, match="only declared"):
        await pattern([agent(["Let me see.", call("declared")])]).run("Go")
