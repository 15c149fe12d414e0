from dataclasses import dataclass
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from roundel import Response, Session, as_agent
from roundel.chat.output import output_format
from roundel.errors import OutputError, UsageError
from roundel.testing import ScriptedClient, call


class Verdict(BaseModel):
    score: int = Field(ge=0, le=10)


@dataclass
class Point:
    x: int


class Tree(BaseModel):
    children: list["Tree"]


@pytest.mark.parametrize(
    ("kind", "answer", "value"),
    [
        (Verdict, '{"score": 7}', Verdict(score=7)),
        (Verdict, '```json\n{"score": 7}\n```', Verdict(score=7)),
        (Point, '{"x": 1}', Point(1)),
        (Tree, '{"children": [{"children": []}]}', Tree(children=[Tree(children=[])])),
        (list[Point], '{"value": [{"x": 1}]}', [Point(1)]),
        (Literal["yes", "no"], '{"value": "no"}', "no"),
        (Point | None, '{"value": null}', None),
        (dict[str, int], '{"a": 1}', {"a": 1}),
    ],
)
async def test_the_model_is_asked_for_an_object_and_its_answer_is_parsed(kind, answer, value):
    model = ScriptedClient(answer)
    assert (await model.complete("Go", output=kind)).value == value
    assert output_format(model.requests[0].options.response_format).schema["type"] == "object"


@pytest.mark.parametrize("caller", ["client", "agent", "agent with a session"])
async def test_an_invalid_answer_goes_back_once_with_the_reason(caller):
    model = ScriptedClient('{"score": 11}', '{"score": 10}')
    ask = model.complete if caller == "client" else as_agent(model).run
    reply = await ask("Rate", output=Verdict, **({"session": Session()} if "session" in caller else {}))
    question, answer, feedback = [message.text for message in model.requests[1].messages]
    assert (question, answer) == ("Rate", '{"score": 11}')
    assert "score: Input should be less than or equal to 10" in feedback
    assert (reply.value.score, len(reply.usages)) == (10, 2)


@pytest.mark.parametrize(("options", "calls"), [({}, 3), ({"output_retries": 0}, 1)])
async def test_retries_are_bounded(options, calls):
    model = ScriptedClient(otherwise="No JSON here")
    with pytest.raises(OutputError, match="not a valid Verdict"):
        await as_agent(model).run("Rate", output=Verdict, **options)
    assert len(model.requests) == calls


async def test_a_retry_does_not_run_the_tools_again():
    ran = []

    def measure() -> int:
        ran.append(1)
        return 7

    model = ScriptedClient(call("measure"), "Seven", '{"score": 7}')
    async with as_agent(model, tools=[measure]).stream("Rate", output=Verdict) as updates:
        reply = await updates.response()
    assert (reply.value.score, ran) == (7, [1])
    assert [m.role for m in model.requests[2].messages] == ["user", "assistant", "tool", "assistant", "user"]


@pytest.mark.parametrize("reason", ["length", "refusal"])
async def test_an_unfinished_answer_is_neither_accepted_nor_retried(reason):
    with pytest.raises(OutputError, match=reason):
        await ScriptedClient(Response.of('{"score": 1}').replace(finish_reason=reason)).complete("Go", output=Verdict)


@pytest.mark.parametrize("kind", [ScriptedClient, {"type": "object"}, Verdict(score=1)])
async def test_what_cannot_be_an_output_type_is_refused_before_the_model_is_called(kind):
    with pytest.raises(UsageError, match="cannot be an output type"):
        await ScriptedClient().complete("Go", output=kind)
