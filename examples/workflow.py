"""A refund as a workflow: parallel steps, an agent, and a pause that outlives the session object. Needs no key."""

import asyncio
from dataclasses import dataclass

from roundel import Session, as_agent, tool
from roundel.testing import ScriptedClient
from roundel.workflows import Flow, workflow

# Stands in for a model, such as client_for("openai:gpt-6-luna").
writer = as_agent(ScriptedClient("Sorry about the lamp. Your money is on its way."), name="writer")


@dataclass
class Order:
    id: str
    total: int


async def find_order(id: str) -> Order:
    print(f"looking up {id}")
    return Order(id, 30)


@tool(approval=True)
async def refund(order_id: str, amount: int) -> str:
    """Refund an order."""
    print(f"refunding {amount}")
    return f"R-{order_id}"


@workflow
async def complaint(flow: Flow) -> str:
    """Refunds an order, and apologises."""
    order, apology = await asyncio.gather(flow.step(find_order, "A7"), flow.step(writer, flow.messages))
    receipt = await flow.step(refund, order.id, order.total)
    return f"{apology} Receipt: {receipt}"


async def main() -> None:
    session = Session()
    paused = await complaint.run("The lamp in order A7 arrived broken.", session=session)
    (approval,) = paused.approvals
    print(f"approving {approval.call.name} {approval.call.arguments}")

    session = Session.from_json(session.to_json())  # as another process would, a day later
    print((await complaint.run(session=session, resume=[approval.approve()])).text)


if __name__ == "__main__":
    asyncio.run(main())
