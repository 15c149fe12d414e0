"""The support desk that the fault scripts break."""

import asyncio
import os
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse
from starlette.routing import Route

from roundel import Agent, Answer, Emit, Event, Message, Request, Response, SessionStore, ToolContext, as_agent, tool
from roundel.errors import RequestError, RoundelError, RunError
from roundel.hosting import ApiKeys, Caller, Host
from roundel.providers import OpenAIChat
from roundel.runtime import decisions, inbox, turns

TENANTS = ("acme", "globex")
RETRY_SECONDS = turns.RETRY_SECONDS
HUNG_UP = "hung-up"


class Setup(NamedTuple):
    """What lies outside the store. Each refund or notice adds a line to the file `bank`."""

    bank: Path
    services_url: str
    retry_seconds: float

    def note(self, line: str) -> None:
        with self.bank.open("a") as file:
            file.write(f"{line}\n")


class WitnessedModel(OpenAIChat):
    """Its key is its process id. It notes each call that its run hangs up on, which the server may never have got."""

    def __init__(self, setup: Setup) -> None:
        super().__init__("desk", base_url=f"{setup.services_url}/v1", api_key=str(os.getpid()))
        self._note = setup.note

    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        try:
            return await super().respond(request, emit)
        except asyncio.CancelledError:
            self._note(HUNG_UP)
            raise


def build_host(store: SessionStore | str, setup: Setup, **options: Any) -> Host:
    """The API keys are "acme" for that tenant's customer, "acme-supervisor" for its supervisor, and so on."""
    for module in (decisions, inbox, turns):  # Roundel has no option for this, and a short run cannot wait so long
        module.RETRY_SECONDS = setup.retry_seconds
    customers = {name: Caller("ada", name) for name in TENANTS}
    supervisors = {f"{name}-supervisor": Caller("sue", name, scopes=["refunds:approve"]) for name in TENANTS}
    host = Host(auth=ApiKeys(customers | supervisors), store=store, **options)
    model = WitnessedModel(setup)
    note = setup.note

    @tool(approval=True)
    async def refund(order: str) -> str:
        """Refund an order."""
        await asyncio.sleep(0.03)
        note(order)
        await asyncio.sleep(0.03)
        return f"Paid {order}"

    @tool(approver="refunds:approve")
    async def compensate(order: str) -> str:
        """Pay more than a customer may approve."""
        await asyncio.sleep(0.03)
        note(f"compensation-{order}")
        await asyncio.sleep(0.03)
        return f"Compensated {order}"

    async def export(order: str, ctx: ToolContext) -> Any:
        """Start a job, whose result may come before this returns."""
        later = ctx.defer("The export has started.")
        async with aiohttp.ClientSession(raise_for_status=True) as http:
            await http.post(f"{setup.services_url}/jobs", json={"order": order, "id": later.id})
        await asyncio.sleep(0.06)
        return later

    async def look_up(order: str) -> str:
        """Find an order."""
        await asyncio.sleep(0.03)
        return f"Shipped {order}"

    async def notify(run_id: str) -> str:
        """Tell the customer of a shipment."""
        note(run_id)
        await asyncio.sleep(0.03)
        return "Sent"

    @host.agent("desk", lifetime="scoped")
    def desk(caller: Caller) -> Agent:
        tools = [refund, compensate, export, look_up, notify]
        return as_agent(model, name="desk", instructions=f"You work for {caller.tenant}.", tools=tools)

    host.map_agui("/desk", "desk")
    host.map_admin("/admin")
    handlers = {"/hook": _hook, "/result": _result, "/export": _export, "/usage": _usage}
    host.add_routes([Route(path, partial(handler, host), methods=["POST"]) for path, handler in handlers.items()])
    return host


async def _hook(host: Host, request: HttpRequest) -> JSONResponse:
    """Takes a turn from code. "failed" is the run's own outcome, and any other error is worth another delivery."""
    job = await request.json()
    thread = host.thread("desk", job["thread"], owner=Caller(user="ada", tenant=job["tenant"]))
    given: Event | Message | None = None
    if "event" in job:
        given = Event(job["event"], {"run_id": job["run_id"]})
    elif "message" in job:
        given = Message("user", job["message"]["content"], id=job["message"]["id"])
    resume = [Answer(job["approve"], True)] if "approve" in job else []
    try:
        if job["way"] == "run":
            reply = await thread.run(given, run_id=job["run_id"], resume=resume)
        else:
            started = await thread.start(given, run_id=job["run_id"], resume=resume)
            reply = await started.response()
    except RunError:
        return JSONResponse({"status": "failed"})
    except RoundelError as error:
        return JSONResponse({"error": str(error)}, 503)
    texts = {message.id: message.text for message in reply.messages if message.text and not message.event}
    texts |= {message.id: result.content for message in reply.messages for result in message.tool_results}
    return JSONResponse({"status": "finished", "texts": texts, "approvals": [each.id for each in reply.approvals]})


async def _result(host: Host, request: HttpRequest) -> JSONResponse:
    job = await request.json()
    try:
        await host.runs.complete(job["id"], job["result"])
    except RequestError as error:
        return JSONResponse({"error": error.code}, error.status)
    except RoundelError as error:
        return JSONResponse({"error": str(error)}, 503)
    return JSONResponse({})


async def _export(host: Host, request: HttpRequest) -> JSONResponse:
    job = await request.json()
    try:
        exported = await host.thread("desk", job["thread"], owner=Caller("ada", job["tenant"])).export()
    except RoundelError as error:
        return JSONResponse({"error": str(error)}, 503)
    return JSONResponse({"branches": exported["branches"] if exported else []})


async def _usage(host: Host, request: HttpRequest) -> JSONResponse:
    fields = ("tenant", "model", "calls", "estimated_calls", "input_tokens", "output_tokens")
    rows = await host.usage.report(by=["tenant", "model"])
    return JSONResponse([{field: getattr(row, field) for field in fields} for row in rows])
