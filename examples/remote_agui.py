"""Calls an AG-UI endpoint as an agent: a local tool, a remote approval, and a stream. Needs no key.

Run it with `python examples/remote_agui.py`.
"""

import asyncio

from _serving import serving

from roundel import Session, as_agent, tool
from roundel.hosting import ApiKeys, Caller, Host
from roundel.remote import AGUIAgent
from roundel.testing import ScriptedClient, call


@tool(approval=True)
def send_taxi(address: str) -> str:
    """Send a taxi. This runs on the server."""
    return f"A taxi is on its way to {address}."


def locate() -> str:
    """Where the user is. This runs in the client."""
    print("[locate ran here]")
    return "12 Harbour Road"


model = ScriptedClient(call("locate"), call("send_taxi", address="12 Harbour Road"), "Your taxi is on its way.")
host = Host(auth=ApiKeys({"demo": Caller(user="ada")}), store="sqlite:///:memory:")
host.map_agui("/taxi", as_agent(model, tools=[send_taxi]))


async def main() -> None:
    async with serving(host) as url:
        taxi = AGUIAgent(f"{url}/taxi", headers={"Authorization": "Bearer demo"}, tools=[locate])
        session = Session()
        [approval] = (await taxi.run("Get me a taxi.", session=session)).approvals
        print(f"Approving {approval.call.name} {approval.call.arguments}")
        async with taxi.stream(session=session, resume=[approval.approve()]) as updates:
            async for update in updates:
                print(update.text, end="")
        print()


if __name__ == "__main__":
    asyncio.run(main())
