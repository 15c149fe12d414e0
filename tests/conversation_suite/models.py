"""The suite's models and tools, and the log in which they write what they were sent, what they did and what they used.

A user's message holds an order such as `refund:7`, so one script serves every conversation.
"""

import asyncio
import json
import re
from collections import defaultdict
from dataclasses import dataclass, field

from roundel import (
    ChatClient,
    ChatOptions,
    ClientInfo,
    Event,
    ReplyBuilder,
    Text,
    ToolContext,
    Usage,
    current_run,
    tool,
)
from roundel.errors import ProviderError

REMOTE_TENANT = "remote"
SUPERVISOR = "debts:approve"
UPSTREAM_ERROR = "upstream-says-no"
_ORDER = re.compile(r"\b(say|look_up|refund|hang|fail|refund_and_fail|confide|blurt|write_off|export):([\w-]+)")
_PREFIXES = {"confide": "PRIVATE-", "blurt": "UNSPEAKABLE-"}


@dataclass
class ModelCall:
    """`usage` stays None if the call broke off."""

    model: str
    is_remote: bool
    messages: list
    options: ChatOptions
    usage: Usage | None = None


@dataclass
class Log:
    """What happened behind one conversation."""

    calls: list[ModelCall] = field(default_factory=list)
    ran: list[str] = field(default_factory=list)
    later_ids: list[str] = field(default_factory=list)
    is_hanging: asyncio.Event = field(default_factory=asyncio.Event)
    was_hung_up_on: asyncio.Event = field(default_factory=asyncio.Event)


LOGS = defaultdict(Log)
"""By user and agent."""


def current_log():
    run = current_run()
    if run.caller.tenant == REMOTE_TENANT:
        user, agent = run.caller.user.split("/")
        return LOGS[user, agent]
    return LOGS[run.caller.user, run.key.agent]


def last_order(messages):
    """The verb and the word of the user's latest order."""
    parts = [part for message in messages if message.role == "user" for part in message.parts]
    said = " ".join(part.text for part in parts if isinstance(part, Text))
    return _ORDER.findall(said)[-1]


async def look_up(word: str) -> str:
    """Find an order."""
    current_log().ran.append(f"look_up {word}")
    return f"found {word}"


async def refund(word: str) -> str:
    """Refund an order."""
    current_log().ran.append(f"refund {word}")
    return f"refunded {word}"


async def write_off(word: str) -> str:
    """Write a debt off."""
    current_log().ran.append(f"write_off {word}")
    return f"wrote off {word}"


async def export(word: str, ctx: ToolContext):
    """Start an export."""
    later = ctx.defer("The export has started.")
    current_log().ran.append(f"export {word}")
    current_log().later_ids.append(later.id)
    return later


LOOK_UP = tool(look_up)
REFUND = tool(refund, approval=True)
TOOLS = {each.name: each for each in (LOOK_UP, REFUND, tool(write_off, approver=SUPERVISOR), tool(export))}
TOOL_FOR = {name: name for name in TOOLS} | {"fail": "look_up", "refund_and_fail": "refund"}


class Model(ChatClient):
    """Subclasses write `act`."""

    @property
    def info(self):
        return ClientInfo("suite", type(self).__name__)

    async def respond(self, request, emit):
        is_remote = current_run().caller.tenant == REMOTE_TENANT
        call = ModelCall(self.info.model, is_remote, list(request.messages), request.options)
        log = current_log()
        log.calls.append(call)
        reply = ReplyBuilder(request, emit, "suite")
        await self.act(request, reply)
        number = len(log.calls)
        provider = "remote" if is_remote else "suite"
        call.usage = Usage(100 + number, 10 + number, reasoning_tokens=number, provider=provider, model=call.model)
        return reply.finish(usage=call.usage)


def _call(reply, name, **arguments):
    reply.arguments(reply.call(name, ""), json.dumps(arguments))


def _result(request):
    """What a tool has returned since the latest order, or what an agent that runs tools itself says that it did."""
    for message in reversed(request.messages):
        if message.role == "tool":
            return message.tool_results[0].content
        if message.event == "call_finished":
            return Event.of(message).data.get("result", "no result")
        if message.text.startswith("Result: "):
            return message.text.removeprefix("Result: ")
        if message.role == "user" and _ORDER.search(message.text):
            break
    return ""


class Clerk(Model):
    """Carries out the order, with whichever tools it is offered."""

    async def act(self, request, reply):
        verb, word = last_order(request.messages)
        result = _result(request)
        offered = [each.name for each in request.options.tools or ()]
        if verb in TOOL_FOR and not result:
            if "run_code" in offered:
                _call(reply, "run_code", code=f"await {TOOL_FOR[verb]}({word!r})")
            else:
                _call(reply, TOOL_FOR[verb], word=word)
            return
        reply.text("Well, ")
        await asyncio.sleep(0)
        if verb in ("fail", "refund_and_fail"):
            raise ProviderError(UPSTREAM_ERROR)
        if verb == "hang":
            await self._hang()
        reply.text(result or _PREFIXES.get(verb, "") + word)

    async def _hang(self):
        log = current_log()
        log.is_hanging.set()
        try:
            await asyncio.Event().wait()
        finally:
            log.was_hung_up_on.set()


class Boss(Model):
    """Gives the user's message to the agent that is its tool, and repeats the answer."""

    async def act(self, request, reply):
        if result := _result(request):
            reply.text(f"I was told: {result}")
        else:
            _call(reply, "desk", task=request.messages[-1].text)


class Greeter(Model):
    """Hands the conversation over if it can."""

    async def act(self, request, reply):
        if request.options.tools:
            _call(reply, request.options.tools[0].name)
        else:
            reply.text("Welcome.")
