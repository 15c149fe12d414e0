import asyncio
import json

import pytest
from pydantic import BaseModel

from roundel import RoundelError, Session, as_agent, tool
from roundel.errors import LimitError
from roundel.testing import ScriptedClient, call
from roundel.workflows import concurrent, group_chat, handoff, sequential


class Score(BaseModel):
    score: int


def member(name, *replies, tools=()):
    return as_agent(ScriptedClient(*replies[:-1], otherwise=replies[-1]), name=name, tools=tools)


def heard(agent):
    return "\n".join(message.text for message in agent.client.requests[-1].messages)


async def test_sequential_members_hear_those_before_and_only_the_last_gets_the_format():
    writer, judge = member("writer", "A draft"), member("judge", '{"score": 3}')
    assert (await sequential([writer, judge]).run("Write", output=Score)).value == Score(score=3)
    assert "Write" in heard(judge) and "A draft" in heard(judge)
    assert [each.client.requests[0].options.response_format for each in (writer, judge)] == [None, Score]


async def test_concurrent_members_overlap_and_are_aggregated():
    barrier = asyncio.Barrier(2)

    def after_both(text):
        async def reply(request):
            await barrier.wait()
            return text

        return reply

    members, chair = [member("pro", after_both("Yes")), member("con", after_both("No"))], member("chair", "Maybe")
    assert (await concurrent(members).run("Well?")).text == "pro:\nYes\n\ncon:\nNo"
    assert (await concurrent(members, lambda texts: "/".join(texts.values())).run("Well?")).text == "Yes/No"
    assert (await concurrent(members, chair).run("Well?")).text == "Maybe"
    assert '"Yes"' in heard(chair) and '"No"' in heard(chair)


async def test_a_handoff_survives_an_approval_and_lasts_into_the_next_turn():
    refunds = []
    refund = tool(lambda: refunds.append(1), name="refund", approval=True)
    triage = member("triage", call("transfer_to_billing", note="Order 7"))
    billing = member("billing", call("refund"), "Refunded", "Welcome", tools=[refund])
    desk, session = handoff([triage, billing]), Session()
    (approval,) = (await desk.run("Refund me", session=session)).approvals
    assert (await desk.run(session=session, resume=[approval.approve()])).text == "Refunded"
    assert "Order 7" in heard(billing)
    assert (await desk.run("Thanks", session=Session.from_json(session.to_json()))).text == "Welcome"
    assert len(triage.client.requests) == 1 and refunds == [1]


async def test_a_handoff_follows_only_its_routes():
    first = member("a", call("transfer_to_c"), call("transfer_to_b"))
    second = member("b", "From b")
    assert (await handoff([first, second, member("c", "From c")], routes={"a": ["b"]}).run("Go")).text == "From b"
    assert list(second.client.requests[0].options.tools) == []


async def test_endless_handoffs_are_stopped():
    a, b = member("a", call("transfer_to_b")), member("b", call("transfer_to_a"))
    with pytest.raises(LimitError, match="max_handoffs"):
        await handoff([a, b], max_handoffs=3).run("Go")
    assert len(a.client.requests) + len(b.client.requests) == 4


async def test_a_group_chat_takes_turns_until_its_bound_or_its_condition():
    writer, critic = member("writer", "Draft 1", "Draft 2"), member("critic", "Shorter", "Fine")
    assert (await group_chat([writer, critic], max_rounds=3).run("Write")).text == "Draft 2"
    assert [m.role for m in writer.client.requests[1].messages] == ["user", "assistant", "user"]
    chat = group_chat([writer, critic], max_rounds=50, until=lambda replies: replies[-1].text == "Fine")
    assert (await chat.run("Write")).text == "Fine" and len(critic.client.requests) == 2


async def test_a_manager_picks_the_speakers_and_ends_the_chat():
    choices = [("nobody", False), ("b", False), ("b", False), ("a", True)]
    manager = member("manager", *(json.dumps({"speaker": name, "finished": done}) for name, done in choices))
    a, b = member("a", "From a"), member("b", "One", "Two")
    assert (await group_chat([a, b], manager=manager, max_rounds=9).run("Go")).text == "Two"
    assert a.client.requests == [] and b.client.requests[1].messages[-1].role == "user"


@pytest.mark.parametrize(
    "build",
    [
        lambda: sequential([]),
        lambda: concurrent([member("a", ""), member("a", "")]),
        lambda: handoff([member("a", "")], routes={"a": ["b"]}),
        lambda: group_chat([member("a", "")], max_rounds=0),
    ],
)
def test_a_pattern_that_cannot_work_is_refused(build):
    with pytest.raises(RoundelError):
        build()


@pytest.mark.parametrize("names", [("営業", "修理"), ("a b", "a.b"), ("x" * 70 + "1", "x" * 70 + "2")])
async def test_members_with_any_distinct_names_can_be_handed_to(names):
    def to_the_second(request):
        return call(next(each.name for each in request.options.tools if names[1] in each.description))

    desk = handoff([member("triage", to_the_second), member(names[0], "First"), member(names[1], "Second")])
    assert (await desk.run("Go")).text == "Second"
