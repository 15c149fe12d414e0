"""One tool of an MCP server: its calls, and the questions that the server asks on the way."""

import asyncio
import logging
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, Literal, Unpack

from msgspec import Struct

from roundel.chat.options import ToolSpec
from roundel.errors import ToolError, needs_extra
from roundel.tools.arguments import mend_arguments
from roundel.tools.base import Arguments, Tool, ToolSettings
from roundel.tools.context import Paused, ToolContext
from roundel.tools.mcp.connection import McpError, McpSignInError, RequestFailedError
from roundel.tools.mcp.content import read_result, schema_problem
from roundel.tools.mcp.link import Link
from roundel.tools.mcp.open_call import Asking, OpenCall, OpenCalls, Outcome
from roundel.tools.mcp.questions import Question, question_from, responses_to, take_answers
from roundel.tools.results import unknown_outcome

with needs_extra("mcp"):
    import mcp_types as types
    from mcp import Client, MCPError, SessionNotFoundError, UrlElicitationRequiredError

log = logging.getLogger("roundel.mcp")

_MAX_WAIT = 600.0  # for an answer, while a server holds its call open
_POLL_SECONDS = 0.25


class _Pause(Struct):
    """The questions that a call waits on. `is_sent` says that the answers are on their way.

    `request` says how the call goes on. With "new", a new request carries the answers. With "open", the server holds
    the request open for them. With "same", the request is repeated once the user has visited the server's pages.
    """

    request: Literal["new", "open", "same"]
    questions: dict[str, Question]
    request_state: str | None = None
    is_sent: bool = False


class McpTool(Tool):
    """One tool of an `McpServer`. `definition` is what the server said of it."""

    def __init__(
        self,
        link: Link,
        waiting: dict[Hashable, OpenCall],
        name: str,
        definition: types.Tool,
        **settings: Unpack[ToolSettings],
    ) -> None:
        # Providers refuse a keyword that is null, and some an object with no properties.
        given = {keyword: value for keyword, value in definition.input_schema.items() if value is not None}
        schema = {"properties": {}, **given}
        super().__init__(ToolSpec(name, definition.description or definition.title or "", schema), **settings)
        self.definition = definition
        self._link = link
        self._waiting = waiting

    def validate(self, arguments: Arguments) -> Arguments:
        """Refuses arguments that do not fit before anyone is asked to approve them."""
        schema = self.spec.schema
        if schema_problem(schema, arguments):
            arguments = mend_arguments(arguments, schema, decoded=(list, dict, bool, int, float))
            problem = schema_problem(schema, arguments)
            if problem:
                raise ToolError(f"Invalid arguments: {problem}")
        return super().validate(arguments)

    async def needs_approval(self, arguments: Arguments) -> bool:
        """The predicate also sees the defaults that the server will use."""
        declared = self.spec.schema["properties"].items()
        defaults = {name: each["default"] for name, each in declared if isinstance(each, dict) and "default" in each}
        return await super().needs_approval(defaults | arguments)

    async def invoke(self, arguments: Arguments, ctx: ToolContext) -> Any:
        workspace = ctx.workspace()
        pause = workspace.get("pause", _Pause)
        is_paused = False
        try:
            while True:
                outcome = await self._advance(pause, arguments, ctx)
                if isinstance(outcome, types.CallToolResult):
                    return read_result(outcome)
                pause = outcome
                if not pause.questions:  # the server is not ready, and asks for nothing
                    await asyncio.sleep(_POLL_SECONDS)
        except Paused:
            is_paused = True
            raise
        finally:
            if pause:
                workspace.put("pause", pause if is_paused else None)

    async def _advance(
        self, pause: _Pause | None, arguments: Arguments, ctx: ToolContext
    ) -> types.CallToolResult | _Pause:
        """Take the call to its result or its next questions. Raises `Paused` while `pause` has open ones."""
        if pause is None:
            return await self._outcome(OpenCall(partial(self._send, arguments, None, None), ctx), ctx)
        if pause.is_sent:
            raise ToolError(unknown_outcome(ctx.call, "was interrupted").content)
        take_answers(pause.questions, ctx.resume)
        responses = responses_to(pause.questions)
        if pause.request == "same" and any(each.action != "accept" for each in responses.values()):
            raise ToolError("The call was not run: the user did not open the page that its server needs.")
        # Saved first: after a crash we must be able to say "outcome unknown", never send a yes twice.
        pause.is_sent = True
        ctx.workspace().put("pause", pause)
        await ctx.session.save()
        if pause.request == "open":
            call = self._waiting.pop(self._key(ctx), None)
            if call is None:
                raise ToolError(unknown_outcome(ctx.call, "lost its server while it waited for the user").content)
            call.answer(responses[""], ctx)
        elif pause.request == "same":
            call = OpenCall(partial(self._send, arguments, None, None), ctx)
        else:
            call = OpenCall(partial(self._send, arguments, responses or None, pause.request_state), ctx)
        return await self._outcome(call, ctx)

    async def _send(
        self, arguments: Arguments, responses: Mapping[str, Any] | None, request_state: str | None, call: OpenCall
    ) -> Outcome:
        async def request(client: Client, calls: OpenCalls) -> Outcome:
            calls.calls.add(call)
            try:
                outcome = await client.session.call_tool(
                    self.definition.name,
                    arguments,
                    progress_callback=call.report,
                    input_responses=dict(responses) if responses else None,
                    request_state=request_state,
                    allow_input_required=True,
                )
            finally:
                calls.calls.discard(call)
            # Listing again is the only sure way: a notice of a change can come after the result, or not at all.
            self.is_stale = True
            return outcome

        # A server that has forgotten the session has not run the call. After any other error, it may have.
        return await self._link.send(request, retry=(SessionNotFoundError,))

    async def _outcome(self, call: OpenCall, ctx: ToolContext) -> types.CallToolResult | _Pause:
        try:
            outcome = await call.next()
        except McpError as failure:
            return self._after_failure(failure, ctx)
        if isinstance(outcome, Asking):
            return self._hold_open(call, outcome, ctx)
        if isinstance(outcome, types.CallToolResult):
            return outcome
        questions = {}
        for key, request in (outcome.input_requests or {}).items():
            if not isinstance(request, types.ElicitRequest):
                raise ToolError(f"The tool's server needs {request.method}, which this agent does not offer.")
            questions[key] = question_from(self._link.name, request.params, self.expires_in)
        return _Pause("new", questions, outcome.request_state)

    def _hold_open(self, call: OpenCall, asking: Asking, ctx: ToolContext) -> _Pause:
        seconds = min(self.expires_in or _MAX_WAIT, _MAX_WAIT)
        try:
            question = question_from(self._link.name, asking.params, seconds)
        except ToolError:
            call.task.cancel()
            raise
        waiting = self._waiting
        key = self._key(ctx)
        waiting[key] = call

        def give_up() -> None:
            waiting.pop(key, None)
            call.task.cancel()

        call.expiry = asyncio.get_running_loop().call_later(seconds, give_up)
        return _Pause("open", {"": question})

    def _key(self, ctx: ToolContext) -> Hashable:
        return (asyncio.get_running_loop(), self._link.owner(), ctx.idempotency_key)

    def _after_failure(self, failure: McpError, ctx: ToolContext) -> _Pause:
        """Raises what the model is told, unless the server only wants the user to visit its pages first."""
        cause = failure.__cause__
        if isinstance(cause, MCPError) and cause.code == types.URL_ELICITATION_REQUIRED:
            pages = UrlElicitationRequiredError.from_error(cause.error).elicitations
            if pages:
                questions = [question_from(self._link.name, page, self.expires_in) for page in pages]
                return _Pause("same", {str(place): question for place, question in enumerate(questions)})
        if isinstance(cause, MCPError) and cause.code == types.INVALID_PARAMS:
            raise ToolError(cause.message) from failure
        log.error("Tool %r gave no result. %s", self.name, failure)
        if isinstance(failure, McpSignInError):
            raise ToolError("The call was not run: the user must sign in to the tool's server.") from failure
        if isinstance(failure, RequestFailedError):
            raise ToolError(unknown_outcome(ctx.call, "got no result from its server").content) from failure
        raise ToolError("The tool's server cannot be reached, so the call was not run.") from failure
