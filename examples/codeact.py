"""A model's code calls tools from a sandbox, and waits for approval halfway. Needs the codeact extra, and no key."""

import asyncio

from roundel import CodeAct, Session, as_agent, tool
from roundel.testing import ScriptedClient, call

CODE = """
late = [order for order in await list_orders() if order["days_late"] > 3]
for order in late:
    await refund(order["id"], order["total"] // 10)
print(f"Refunded {len(late)} late order.")
"""

# Stands in for a model, such as client_for("openai:gpt-6-luna"): it writes the code, then repeats what that printed.
model = ScriptedClient(call("run_code", code=CODE), lambda request: request.messages[-1].tool_results[0].content)


async def list_orders() -> list[dict]:
    """This week's orders, each with an id, a total and days_late."""
    print("listing orders")
    return [{"id": "A7", "total": 300, "days_late": 5}, {"id": "B2", "total": 80, "days_late": 0}]


@tool(approval=True)
async def refund(order_id: str, amount: int) -> None:
    """Refund part of an order."""
    print(f"refunding {amount}")


async def main() -> None:
    agent = as_agent(model, name="desk", tools=[CodeAct([list_orders, refund])])
    session = Session()
    reply = await agent.run("Refund a tenth of each order that is over three days late.", session=session)
    while reply.approvals:
        for approval in reply.approvals:
            print(f"approving {approval.call.name} {approval.call.arguments}")
        reply = await agent.run(session=session, resume=[approval.approve() for approval in reply.approvals])
    print(reply.text)


if __name__ == "__main__":
    asyncio.run(main())
