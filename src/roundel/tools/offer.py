"""What a model is told of a run's tools, and how that follows a source whose tools change during the run."""

import logging
from collections.abc import Iterable

from roundel.chat.options import ChatOptions, ToolSpec
from roundel.errors import RoundelError
from roundel.tools.tool import Tool, ToolLike, resolve_tools

log = logging.getLogger("roundel.tools")


def offering(options: ChatOptions, tools: Iterable[Tool | ToolSpec]) -> ChatOptions:
    """The options with these tools declared, and with their instructions after the agent's own."""
    specs = []
    instructions = [options.instructions]
    for each in tools:
        if isinstance(each, ToolSpec):
            specs.append(each)
        else:
            specs.append(each.spec)
            instructions.append(each.instructions)
    return options.replace(tools=specs, instructions=joined_instructions(instructions))


def joined_instructions(instructions: Iterable[str | None]) -> str | None:
    """Each once, since all the tools of one server carry the same."""
    return "\n\n".join(dict.fromkeys(filter(None, instructions))) or None


async def refresh(tools: dict[str, Tool | ToolSpec], given: Iterable[ToolLike]) -> bool:
    """Look `tools` up again, in place, if a call may have changed them. Returns whether it did."""
    if not any(isinstance(each, Tool) and each.is_stale for each in tools.values()):
        return False
    try:
        current = await resolve_tools(given)
    except RoundelError as error:  # the calls have run, and the model can still answer with their results
        log.warning("The run goes on with the tools that it had. %s", error)
        return False
    tools.clear()
    tools.update(current)
    return True
