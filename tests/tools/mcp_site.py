"""Serves MCP servers on loopback, and calls their tools."""

from contextlib import asynccontextmanager

from starlette.responses import Response

from roundel import as_agent
from roundel.testing import ScriptedClient, call
from tests.support.serving import serve


class Site:
    """Serves an MCP app, and notes its requests. While it has a `refuse`, that may answer in the app's place."""

    def __init__(self, server, events=None):
        self.app, self.events, self.methods, self.refuse = server.streamable_http_app(), events, [], None

    async def __call__(self, scope, receive, send):
        status = None
        if scope["type"] == "http":
            headers = {name.decode(): value.decode() for name, value in scope["headers"]}
            self.methods.append(headers.get("mcp-method"))
            status = self.refuse and self.refuse(headers)
        await (Response("secret", status) if status else self.app)(scope, receive, send)

    @property
    def connections(self):
        return self.methods.count("server/discover")

    @asynccontextmanager
    async def running(self):
        async with serve(self) as url:
            self.url = f"{url}/mcp"
            yield self


def legacy(headers):
    """Makes the server look like one from before `server/discover`, which keeps sessions."""
    return 400 if headers.get("mcp-method") == "server/discover" else None


async def results(server, *calls):
    reply = await as_agent(ScriptedClient(list(calls), "done"), tools=[server]).run("Go")
    found = {result.call_id: result for message in reply.messages for result in message.tool_results}
    return [found[each.id] for each in reply.messages[0].tool_calls]


async def result(server, name, **arguments):
    return (await results(server, call(name, **arguments)))[0].content


def relaying(name):
    """A model that calls one tool, and answers with its result."""
    return ScriptedClient(
        otherwise=lambda request: [each.content for each in request.messages[-1].tool_results] or call(name)
    )
