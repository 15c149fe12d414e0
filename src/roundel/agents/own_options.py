"""For agents that have no model of their own to give a run's options to: workflows and remote agents."""

from roundel.chat.ambient import current_run
from roundel.chat.exchange import Request
from roundel.chat.options import ChatOptions, ToolSpec
from roundel.chat.updates import Emit, Notice
from roundel.errors import UsageError
from roundel.tools.tool import as_tool


def without_declared_tools(request: Request, emit: Emit, agent: str) -> ChatOptions:
    """The run's options, for an `agent` that cannot hand a call back to its caller.

    A host's client offers its tools to any agent, and a pattern to any member. They are told, and the run goes on.
    """
    options = request.options
    if not options.tools:
        return options
    tools = [as_tool(each) for each in options.tools]
    names = ", ".join(each.name for each in tools if isinstance(each, ToolSpec))
    if not names:
        return options
    is_child = request.session is not None and request.session.parent is not None
    if not is_child and current_run() is None:
        raise UsageError(f"{agent} cannot call tools that are only declared: {names}. Leave them out.")
    emit(Notice("tools_not_offered", f"This agent cannot use these tools: {names}."))
    return options.replace(tools=[each for each in tools if not isinstance(each, ToolSpec)])


def refuse_options(options: ChatOptions, agent: str, advice: str) -> None:
    """Raise if there is any option but `response_format`."""
    lost = [name for name in options.given() if name != "response_format"]
    if lost:
        raise UsageError(f"{agent} would ignore these options of the run: {', '.join(lost)}. {advice}")
