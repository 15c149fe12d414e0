"""Every kind of agent, every position that one can have, and the middleware that goes around them."""

import re
from typing import NamedTuple

from msgspec import json

from roundel import Agent, Approval, CodeAct, Message, Response, as_agent, as_chat_client, current_run
from roundel.remote import A2AAgent, AGUIAgent
from roundel.workflows import StepRefusedError, handoff, sequential, workflow
from tests.conversation_suite.models import (
    REMOTE_TENANT,
    SUPERVISOR,
    TOOL_FOR,
    TOOLS,
    Boss,
    Clerk,
    Greeter,
    last_order,
    look_up,
    refund,
    write_off,
)


def chat_agent(name="desk"):
    return as_agent(Clerk(), name=name, tools=list(TOOLS.values()))


class CustomAgent(Agent):
    """Has no tool loop: it runs the functions, asks for approval and calls the model itself."""

    async def respond(self, request, emit):
        messages = [*request.session.messages, *request.messages]
        verb, word = last_order(messages)
        gated = {"refund": refund, "write_off": write_off}.get(TOOL_FOR.get(verb))
        if gated and not request.resume:
            approver = SUPERVISOR if gated is write_off else None
            return Response((), "approval", approvals=[Approval(message=f"Refund {word}?", approver=approver)])
        if gated:
            result = await gated(word) if request.resume[0].approved else "refused"
            messages.append(Message("user", f"Result: {result}"))
        elif verb in TOOL_FOR:
            messages.append(Message("user", f"Result: {await look_up(word)}"))
        async with Clerk().stream(messages, options=request.options) as stream:
            async for update in stream:
                emit(update)
            return await stream.response()


def workflow_agent():
    writer = as_agent(Clerk(), name="writer")

    @workflow
    async def desk(flow):
        verb, word = last_order(flow.messages)
        if verb not in TOOL_FOR:
            return await flow.step(writer, flow.messages)
        try:
            result = await flow.step(TOOLS[TOOL_FOR[verb]], word)
        except StepRefusedError:
            result = "refused"
        return await flow.step(writer, [*flow.messages, f"Result: {result}"])

    return desk


def in_sequence(agent, name="outer"):
    return sequential([as_agent(Greeter(), name="greeter"), agent], name=name)


def in_handoff(agent, name="outer"):
    return handoff([as_agent(Greeter(), name="greeter"), agent], routes={"greeter": [agent.name]}, name=name)


def in_workflow(agent):
    @workflow
    async def outer(flow):
        return await flow.step(agent, flow.messages)

    return outer


def _remote_headers():
    run = current_run()
    return {"authorization": f"Bearer {REMOTE_TENANT}:{run.caller.user}/{run.key.agent}"}


# Each is given the URL of a host that serves `chat_agent`.
KINDS = {
    "chat": lambda url: chat_agent(),
    "custom": lambda url: CustomAgent("desk"),
    "workflow": lambda url: workflow_agent(),
    "sequential": lambda url: in_sequence(chat_agent("clerk"), "desk"),
    "handoff": lambda url: in_handoff(chat_agent("clerk"), "desk"),
    "remote_agui": lambda url: AGUIAgent(f"{url}/agui", headers=_remote_headers, name="desk"),
    "remote_a2a": lambda url: A2AAgent(f"{url}/a2a", headers=_remote_headers, name="desk"),
    "codeact": lambda url: as_agent(Clerk(), name="desk", tools=[CodeAct(list(TOOLS.values()))]),
}
POSITIONS = {
    "alone": lambda agent: agent,
    "in_sequence": in_sequence,
    "in_handoff": in_handoff,
    "as_tool": lambda agent: as_agent(Boss(), tools=[agent.as_tool()]),
    "as_client": lambda agent: as_agent(as_chat_client(agent, allow_non_chat_agents=True)),
    "in_workflow": in_workflow,
}


def _redacted(messages):
    text = re.sub(r"PRIVATE-[\w-]+", "[redacted]", json.encode(messages).decode())
    return json.decode(text, type=list[Message])


async def guard(request, emit, call_next):
    """Redacts both ways, though it lets the stream pass. It stops some messages both ways, and answers some itself."""
    latest = request.messages[-1].text if request.messages else ""
    if "forbidden" in latest:
        raise PermissionError("Not here.")
    if "off-topic" in latest:
        return Response.of("I only know about orders.")
    response = await call_next(request.replace(messages=_redacted(request.messages)), emit)
    if "UNSPEAKABLE" in response.text:
        raise PermissionError("That must not be said.")
    return response.replace(messages=_redacted(response.messages))


class Setup(NamedTuple):
    """One hosted agent. `guarded` is where `guard` is: around the "whole", around the "part" in it, or "nowhere"."""

    kind: str
    position: str
    guarded: str

    @property
    def name(self):
        return "-".join(self)

    def build(self, remote_url):
        part = KINDS[self.kind](remote_url)
        if self.guarded == "part":
            part = part.use(guard)
        whole = POSITIONS[self.position](part)
        if self.guarded == "whole":
            whole = whole.use(guard)
        whole.name = self.name
        return whole


def setups(guarded):
    return [Setup(kind, position, guarded) for kind in KINDS for position in POSITIONS]
