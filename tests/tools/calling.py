"""Has a scripted model call tools."""

from roundel import as_agent, tool
from roundel.testing import ScriptedClient, call


async def results(tools, *calls):
    """What the model is told about these calls, made in one message."""
    model = ScriptedClient(calls, "Done")
    await as_agent(model, tools=tools).run("Go")
    return [result for message in model.requests[1].messages for result in message.tool_results]


async def said(function, /, **arguments):
    [result] = await results([function], call(tool(function).name, **arguments))
    return result.content
