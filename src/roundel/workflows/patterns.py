"""Four ways for agents to work together. Each is a workflow, and short enough to copy and change."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

from pydantic import create_model

from roundel.agents.agent import Agent
from roundel.agents.chat_agent import ChatAgent
from roundel.agents.subagent import tool_name
from roundel.chat.exchange import Response
from roundel.chat.options import ChatOptions, ToolSpec
from roundel.chat.outcome import outcome_of
from roundel.content.messages import Message, labelled_data
from roundel.errors import LimitError, OutputError, UsageError
from roundel.workflows.conversation import is_by
from roundel.workflows.flow import Flow
from roundel.workflows.workflow import Pattern, Workflow

_CHOOSE = "Name the member who should speak next. Set finished once the user is answered."


def sequential(agents: Iterable[Agent], *, name: str = "sequential", description: str | None = None) -> Workflow:
    """Each agent sees the conversation and what those before it said. The last one's reply is the answer."""
    *earlier, last = _members(agents).values()

    async def run(flow: Flow) -> Message:
        messages = list(flow.messages)
        for agent in earlier:
            messages += _as_reported(await flow.reply(agent, messages, options=_options_for_contributor(flow)))
        return _final(await flow.speak(last, messages, options=flow.options))

    return Pattern(run, [*earlier, last], name=name, description=description)


def concurrent(
    agents: Iterable[Agent],
    aggregator: Agent | Callable[[dict[str, str]], Any] | None = None,
    *,
    name: str = "concurrent",
    description: str | None = None,
) -> Workflow:
    """All agents answer at once, and the aggregator makes one answer of theirs.

    It is an agent, or a function of their texts by name. Without one, each text is put under its agent's name.
    """
    members = _members(agents)

    async def run(flow: Flow) -> Any:
        options = _options_for_contributor(flow)
        replies = await asyncio.gather(
            *(flow.reply(agent, flow.messages, options=options) for agent in members.values())
        )
        if isinstance(aggregator, Agent):
            messages = [*flow.messages, *_as_reported(*replies)]
            return _final(await flow.speak(aggregator, messages, options=flow.options))
        if aggregator:
            return await flow.step(aggregator, dict(zip(members, map(_whole_text, replies), strict=True)))
        return "\n\n".join(f"{reply.author}:\n{_marked_text(reply)}" for reply in replies)

    aggregators = [aggregator] if isinstance(aggregator, Agent) else []
    return Pattern(run, [*members.values(), *aggregators], name=name, description=description)


def handoff(
    agents: Iterable[Agent],
    *,
    routes: Mapping[str, Iterable[str]] | None = None,
    max_handoffs: int = 8,
    name: str = "handoff",
    description: str | None = None,
) -> Workflow:
    """One agent answers, or passes the conversation to another by calling its `transfer_to_...` tool.

    The first agent begins, and whoever answered a turn gets the next. `routes` says, by name, to whom each may pass;
    by default to any other. A turn with more than `max_handoffs` raises `LimitError`.
    """
    members = _members(agents)
    targets = _targets(members, routes)
    names = _transfer_names(members)
    tools = {member: _transfer_tool(names[member], agent) for member, agent in members.items()}

    async def run(flow: Flow) -> Message:
        messages = list(flow.messages)
        active = _last_to_speak(messages, members) or next(iter(members))
        for _ in range(max_handoffs + 1):
            offered = {tools[target].name: target for target in targets[active]}
            options = ChatOptions(tools=[tools[target] for target in targets[active]]).merge(flow.options)
            reply = await flow.speak(members[active], messages, options=options)
            call = next((call for call in reply.tool_calls if call.name in offered), None)
            if call is None:
                return _final(reply)
            note = {"from": active, "to": offered[call.name], "said": reply.text, "note": call.arguments.get("note")}
            messages.append(labelled_data("The conversation was handed over", note))
            active = offered[call.name]
        problem = f"The agents handed the turn on more than {max_handoffs} times. Raise max_handoffs."
        raise LimitError(problem, limit="max_handoffs")

    return Pattern(run, members.values(), name=name, description=description)


def group_chat(
    agents: Iterable[Agent],
    *,
    max_rounds: int,
    manager: Agent | None = None,
    until: Callable[[Sequence[Message]], bool] | None = None,
    name: str = "group_chat",
    description: str | None = None,
) -> Workflow:
    """Agents speak one at a time, each hearing the others, and the last reply is the answer. A round is one reply.

    Every reply is part of the conversation, under its author's name.
    They take turns, unless a `manager` picks each speaker and says when to stop. The chat also ends after
    `max_rounds`, or once `until` is true of the replies so far.
    """
    members = _members(agents)
    if max_rounds < 1:
        raise UsageError("max_rounds must be at least 1.")
    roles = {member: agent.description for member, agent in members.items()}
    request = labelled_data("The members of this discussion", roles)
    choose = None
    if manager and manager.get_service(ChatAgent):  # any other kind of manager finds this in the schema
        choose = ChatOptions(instructions=_CHOOSE)
    one_of_them: Any = Literal[tuple(members)]
    choice: Any = create_model("Choice", __doc__=_CHOOSE, speaker=(one_of_them, ...), finished=(bool, ...))

    async def run(flow: Flow) -> Message:
        replies: list[Message] = []
        while len(replies) < max_rounds:
            if until and replies and until(replies):
                break
            speaker = list(members)[len(replies) % len(members)]
            if manager:
                messages = [*flow.messages, *_as_reported(*replies), request]
                chosen = await flow.step(manager, messages, output=choice, options=choose)
                if chosen.finished and replies:
                    break
                speaker = chosen.speaker
            messages = list(flow.messages)
            for reply in replies:
                if reply.author == speaker:
                    messages.append(reply)
                else:
                    messages += _as_reported(reply)
            if replies and replies[-1].author == speaker:
                messages.append(Message("user", "Go on."))
            # Any reply may turn out to be the last, so each must have the form that the caller asked for.
            replies.append(await flow.speak(members[speaker], messages, options=flow.options))
        return _final(replies[-1])

    return Pattern(run, members.values(), name=name, description=description)


def _members(agents: Iterable[Agent]) -> dict[str, Agent]:
    members: dict[str, Agent] = {}
    for agent in agents:
        if not isinstance(agent, Agent) or not agent.name or agent.name in members:
            raise UsageError(f"Each member must be an agent with a name of its own, and {agent!r} is not.")
        members[agent.name] = agent
    if not members:
        raise UsageError("Give at least one agent.")
    return members


def _targets(members: Collection[str], routes: Mapping[str, Iterable[str]] | None) -> dict[str, list[str]]:
    """To whom each member may pass the conversation."""
    if routes is None:
        return {member: [other for other in members if other != member] for member in members}
    targets = {member: list(routes.get(member, ())) for member in members}
    unknown = set(routes).union(*targets.values()).difference(members)
    if unknown:
        raise UsageError(f"routes names {sorted(unknown)}, but the agents are {list(members)}.")
    return targets


def _last_to_speak(messages: Sequence[Message], members: Collection[str]) -> str | None:
    for message in reversed(messages):
        if message.author in members:
            return message.author
        for member in members:
            if is_by(member, message):
                return member
    return None


def _as_reported(*replies: Message) -> list[Message]:
    """Other members' replies. As assistant messages, a model would take them for its own, and have nothing to add."""
    messages = []
    for reply in replies:
        messages.append(labelled_data(f"What the agent '{reply.author}' said", reply.text))
        shortfall = _shortfall(reply)
        if shortfall:
            messages.append(Message("user", f"[The agent '{reply.author}' {shortfall}.]", audience="model"))
    return messages


def _shortfall(reply: Message) -> str | None:
    """Why a reply is not a whole answer, if it is not. A workflow that returned None gives one with no words."""
    return outcome_of(Response([reply])).shortfall


def _marked_text(reply: Message) -> str:
    shortfall = _shortfall(reply)
    if shortfall:
        return f"{reply.text}\n[The agent {shortfall}.]".lstrip()
    return reply.text


def _whole_text(reply: Message) -> str:
    shortfall = _shortfall(reply)
    if shortfall:
        raise OutputError(f"Agent '{reply.author}' {shortfall}: {reply.text[:200]}")
    return reply.text


def _final(reply: Message) -> Message:
    """The reply as the pattern's answer. Raises if it has tool calls, which the pattern's caller could not answer."""
    if reply.tool_calls:
        raise OutputError(f"Agent '{reply.author}' {_shortfall(reply)}: {reply.tool_calls[0].name}.")
    return reply


def _options_for_contributor(flow: Flow) -> ChatOptions:
    """The options of a member whose reply is not the answer."""
    return flow.options.replace(response_format=None)


def _transfer_names(members: Iterable[str]) -> dict[str, str]:
    names = {member: f"transfer_to_{re.sub(r'[^A-Za-z0-9_-]', '_', member)}"[:64] for member in members}
    uses = Counter(names.values())
    for member, name in names.items():
        if uses[name] > 1:
            names[member] = tool_name(f"transfer_to_{member}", marked=True)
    return names


def _transfer_tool(name: str, agent: Agent) -> ToolSpec:
    note = {"type": "string", "description": "What they need to know. They do not see your tools' results."}
    return ToolSpec(
        name,
        f"Pass the conversation to {agent.name}. {agent.description or ''}".strip(),
        {"type": "object", "properties": {"note": note}},
    )
