"""An app for `uvicorn`, whose model and refund hang where a test wants to end the process."""

import asyncio
import os
from pathlib import Path

from roundel import as_agent, tool
from roundel.testing import ScriptedClient, call
from tests.hosting.endpoints.agui.desk import check_paired, line
from tests.support.agui import new_host


@tool(approval=True)
async def refund() -> None:
    with Path(os.environ["FOLDER"], "refunds").open("a") as file:
        file.write("paid\n")
    await asyncio.Event().wait()


def model(request):
    check_paired(request.messages)
    script = {"refund": call("refund"), "hang": ["Half ", asyncio.Event()]}
    return script.get(request.messages[-1].text) or " | ".join(map(line, request.messages))


def build():
    host = new_host(store=f"sqlite:///{os.environ['FOLDER']}/desk.db", drain_seconds=0.1)
    host.map_agui("/agui", as_agent(ScriptedClient(otherwise=model), name="desk", tools=[refund]))
    return host
