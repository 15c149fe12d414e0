"""Serves one agent over A2A, and gives it to another as a tool. Needs the `a2a` extra, and no key.

Run it with `python examples/remote_a2a.py`.
"""

import asyncio

from _serving import serving

from roundel import Session, as_agent, tool
from roundel.hosting import ApiKeys, Caller, Host
from roundel.remote import A2AAgent
from roundel.testing import ScriptedClient, call


@tool(approval=True)
def refund(order_id: str) -> str:
    """Refund an order."""
    return f"Refunded {order_id}."


billing_model = ScriptedClient(call("refund", order_id="A-17"), "Order A-17 was refunded.")
host = Host(auth=ApiKeys({"demo": Caller(user="desk")}), store="sqlite:///:memory:")
host.map_a2a("/billing", as_agent(billing_model, name="billing", description="Handles refunds.", tools=[refund]))


async def main() -> None:
    async with serving(host) as url:
        billing = A2AAgent(f"{url}/billing", headers={"Authorization": "Bearer demo"})
        card = await billing.card()
        print(f"Found {card.name}: {card.description}")

        desk_model = ScriptedClient(
            call("billing", task="Refund A-17."), lambda r: r.messages[-1].tool_results[0].content
        )
        desk, session = as_agent(desk_model, tools=[billing.as_tool(card.name, card.description)]), Session()
        [approval] = (await desk.run("I want my money back for A-17.", session=session)).approvals
        print(f"Approving {approval.call.name} {approval.call.arguments}")
        print((await desk.run(session=session, resume=[approval.approve()])).text)


if __name__ == "__main__":
    asyncio.run(main())
