"""The SDK's server, with the two methods that it leaves to us. Nothing here knows the transport."""

import asyncio
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, Protocol

import mcp_types as types
from mcp.server import Server, ServerRequestContext
from mcp.shared.exceptions import MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from msgspec import ValidationError, convert

from roundel._util import new_id
from roundel.errors import RequestError
from roundel.hosting.endpoints.mcp.progress import ProgressReporter
from roundel.hosting.endpoints.mcp.questions import write_form
from roundel.hosting.endpoints.mcp.results import Arguments, write_result
from roundel.hosting.endpoints.mcp.turn import Outcome, Turn
from roundel.runtime.failures import report

Context = ServerRequestContext[Any]


class Agents(Protocol):
    """The agents that one client may use. They work in another task, since the SDK may cancel its own at any time."""

    heartbeat: float

    def list_tools(self) -> "asyncio.Future[list[types.Tool]]": ...
    def take_turn(self, tool: str, turn: Turn) -> "asyncio.Future[Outcome]": ...


def unknown_tool() -> RequestError:
    return RequestError(404, "agent_not_found", "There is no such tool.")


def new_server(agents_of: Callable[[Context], Agents]) -> Server[Any]:
    async def list_tools(ctx: Context, params: types.PaginatedRequestParams | None) -> types.ListToolsResult:
        try:
            return types.ListToolsResult(tools=await asyncio.shield(agents_of(ctx).list_tools()))
        except Exception as error:
            raise _protocol_error(error) from None

    async def call_tool(
        ctx: Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        return await _call_tool(ctx, agents_of(ctx), params)

    return Server(
        "roundel",
        version=version("roundel"),
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        # No argument travels in a header. Without this, the SDK would list the tools before each call to find out.
        get_tool_input_schema=lambda name: None,
    )


async def _call_tool(
    ctx: Context, agents: Agents, params: types.CallToolRequestParams
) -> types.CallToolResult | types.InputRequiredResult:
    try:
        arguments = convert(params.arguments or {}, Arguments)
    except ValidationError as error:
        return _bad_arguments(f"{str(error)[:200]}. The arguments are message and thread_id.")
    message = arguments.message
    if message is not None and not message.strip():
        message = None
    if not message and not arguments.thread_id:
        return _bad_arguments("Give a message.")
    # The state needs no signature: it only names one of the caller's own threads, as an argument can.
    thread_id = params.request_state or arguments.thread_id or new_id()
    responses = params.input_responses or {}
    forms = {id: each for id, each in responses.items() if isinstance(each, types.ElicitResult)}
    if params.request_state and not forms:  # the repeat of a call whose message is stored already
        message = None
    progress = ProgressReporter(ctx, agents.heartbeat)
    while True:
        turn = Turn(thread_id, message, forms, _can_ask(ctx))
        outcome = await _take_turn(agents, params.name, turn, progress)
        was_dismissed = any(filled.action == "cancel" for filled in forms.values())
        if not outcome.approvals or was_dismissed:
            return write_result(thread_id, outcome)
        asks = {each.id: types.ElicitRequest(params=write_form(each)) for each in outcome.approvals}
        if ctx.protocol_version in MODERN_PROTOCOL_VERSIONS:
            return types.InputRequiredResult(input_requests=dict(asks), request_state=thread_id)
        forms = {id: await ctx.session.send_request(ask, types.ElicitResult) for id, ask in asks.items()}


async def _take_turn(agents: Agents, tool: str, turn: Turn, progress: ProgressReporter) -> Outcome:
    try:
        outcome = agents.take_turn(tool, turn)
        await progress.report_until(outcome, turn.feed)
        return await asyncio.shield(outcome)
    except asyncio.CancelledError:
        turn.leave()
        raise
    except Exception as error:
        raise _protocol_error(error) from None


def _can_ask(ctx: Context) -> bool:
    """Whether the client can show its user a form.

    Before 2026-07-28 that takes a request to the client, whose answer could reach another worker over HTTP.
    """
    capabilities = ctx.session.client_capabilities
    elicitation = capabilities.elicitation if capabilities else None
    if elicitation is None or (elicitation.url is not None and elicitation.form is None):
        return False
    return ctx.protocol_version in MODERN_PROTOCOL_VERSIONS or ctx.session.can_send_request


def _bad_arguments(problem: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=problem)], is_error=True)


def _protocol_error(error: Exception) -> MCPError:
    """The host's code, safe message and id for the log, which the SDK's own error would lack."""
    failure = report(error)
    code = types.INVALID_PARAMS if failure.status < 500 else types.INTERNAL_ERROR
    return MCPError(code, failure.message, {"code": failure.code, "id": failure.id})
