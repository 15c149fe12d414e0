"""Patterns that pause in their last member. Run as a script, it prints each one's paused session."""

import json

from roundel import Message, Response, Session, as_agent, tool
from roundel.testing import ScriptedClient, call
from roundel.workflows import concurrent, group_chat, handoff, sequential, workflow


@tool(approval=True)
async def refund() -> str:
    return "Sent 7 euros"


def patterns(*, is_resumed):
    """Once resumed, only the paused member has anything to say."""

    def member(name, *replies):
        return as_agent(ScriptedClient(*() if is_resumed else replies), name=name)

    def billing():
        return as_agent(ScriptedClient("Refunded" if is_resumed else call("refund")), name="billing", tools=[refund])

    @workflow
    async def silent(flow):
        return None

    cut_off = Response([Message("assistant", "Half", cut_short="length")], "length")
    return {
        "sequential": sequential([silent, member("clerk", cut_off), billing()]),
        "concurrent": concurrent([silent, member("clerk", "Checked")], billing()),
        "handoff": handoff([member("clerk", ["One moment.", call("transfer_to_billing", note="7")]), billing()]),
        "group_chat": group_chat([member("clerk", "Checked"), billing()], max_rounds=2),
    }


if __name__ == "__main__":
    saved = {}
    for name, pattern in patterns(is_resumed=False).items():
        session = Session(["Hello", Message("assistant", "Welcome", author="clerk")])
        assert pattern.run_sync("Refund me", session=session).approvals
        saved[name] = session.to_json()
    print(json.dumps(saved))
