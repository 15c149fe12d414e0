"""An agent as another's tool."""

import hashlib
import re
from typing import Unpack

from roundel.agents.children import run_child
from roundel.agents.turn import TurnTaker
from roundel.chat.exchange import Request
from roundel.chat.options import ToolSpec
from roundel.chat.outcome import outcome_of
from roundel.content.messages import Message
from roundel.errors import ToolError, UsageError
from roundel.tools.context import ToolContext
from roundel.tools.passed_on import cite_passed_on
from roundel.tools.tool import Arguments, Tool, ToolSettings

_TASK = {
    "type": "object",
    "properties": {"task": {"type": "string", "description": "The whole task. The agent sees nothing else."}},
    "required": ["task"],
    "additionalProperties": False,
}


class AgentTool(Tool):
    """What `Agent.as_tool` returns. It has no time-out of its own: the agent's model and tools have theirs."""

    resumable = True

    def __init__(
        self, agent: TurnTaker, name: str | None, description: str | None, **settings: Unpack[ToolSettings]
    ) -> None:
        description = description or agent.description
        if not name and agent.name:
            name = tool_name(agent.name)
            if not agent.name.isascii():  # instructions may call the agent by a name that its tool cannot show
                description = f"Ask {agent.name}. {description or ''}".strip()
        if not name:
            raise UsageError("An agent needs a name to be a tool. Name the agent, or pass as_tool(name=...).")
        settings.setdefault("timeout", None)
        super().__init__(ToolSpec(name, description or f"Ask {name}.", _TASK), **settings)
        self.agent = agent
        self.around_model = cite_passed_on

    def validate(self, arguments: Arguments) -> Arguments:
        if not isinstance(arguments.get("task"), str):
            raise ToolError("Invalid arguments: task must be a string.")
        return {"task": arguments["task"]}

    async def invoke(self, arguments: Arguments, ctx: ToolContext) -> str:
        session = ctx.workspace()
        task = [] if session.history.branch else [Message("user", arguments["task"])]
        request = Request(task, session=session, resume=ctx.resume, hooks=ctx.hooks)
        id = f"sub-{ctx.result_id}"
        response = await run_child(self.agent, request, ctx.emit, ctx.usages, id=id, call_id=ctx.call.id)
        outcome = outcome_of(response)
        if outcome.reason == "length" and outcome.text:
            return f"{outcome.text}\n[cut off at the token limit]"
        if outcome.shortfall:
            said = outcome.text if outcome.reason == "refusal" else ""
            raise ToolError(f"{self.name} {outcome.shortfall}. {said}".strip())
        return outcome.text


def tool_name(name: str, *, marked: bool = False) -> str:
    """A name in the 64 ASCII characters that providers allow a tool.

    If that loses letters, or `marked` is set, it ends in a digest of the whole name, which keeps it distinct.
    """
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if name.isascii() and len(name) <= 64 and not marked:
        return plain
    digest = hashlib.blake2s(name.encode(), digest_size=4).hexdigest()
    return f"{plain[:55].strip('_') or 'agent'}_{digest}"
