import pytest

from roundel import Session
from roundel.remote import A2AAgent, AGUIAgent
from roundel.workflows import Flow, workflow
from tests.remote.support import ADA, hosted


@pytest.mark.parametrize(("protocol", "kind"), [("a2a", A2AAgent), ("agui", AGUIAgent)])
async def test_a_remote_workflows_questions_are_answered_in_turn(protocol, kind):
    @workflow
    async def order(flow: Flow) -> str:
        count = await flow.ask("How many?", int)
        return f"{count} {flow.text}: {await flow.confirm('Sure?')}"

    async with hosted(order, protocol) as url:
        agent, session = kind(url, headers=ADA), Session()
        [how_many] = (await agent.run("pears", session=session)).approvals
        [sure] = (await agent.run(session=session, resume=[how_many.answer(3)])).approvals
        reply = await agent.run(session=session, resume=[sure.refuse()])
    assert (how_many.schema["type"], sure.message, sure.schema) == ("integer", "Sure?", None)
    assert reply.text == "3 pears: False"
