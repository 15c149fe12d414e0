"""One log line for each run, model call and tool call."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from roundel.agents.agent import Agent
from roundel.chat.ambient import current_run
from roundel.chat.client import ClientInfo
from roundel.chat.exchange import Request, Response
from roundel.chat.responder import Respond
from roundel.chat.updates import Emit
from roundel.middleware.observer import Observer
from roundel.tools.context import Paused, ToolContext


class Logging(Observer):
    """Logs each run, model call and tool call as it ends: at `level`, or as a warning if it failed.

    The record's `roundel` attribute has the same fields as a dict. Text and arguments need `content=True`.
    """

    def __init__(self, logger: logging.Logger | None = None, *, level: int = logging.INFO, content: bool = False):
        self._log = logger or logging.getLogger("roundel.calls")
        self._level = level
        self._content = content

    async def run(self, agent: Agent | None, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        return await self._exchange("run", {"agent": agent and agent.name}, request, emit, call_next)

    async def model_call(self, info: ClientInfo, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        fields = {"provider": info.provider, "model": request.options.model or info.model}
        return await self._exchange("model call", fields, request, emit, call_next)

    async def tool_call(self, ctx: ToolContext, call_next: Callable[[], Awaitable[Any]]) -> Any:
        fields: dict[str, Any] = {"tool": ctx.call.name, "call_id": ctx.call.id}
        with self._logged("tool call", fields):
            if self._content:
                fields["arguments"] = ctx.call.arguments
            result = await call_next()
            fields["outcome"] = "returned"
            if self._content:
                fields["result"] = result
            return result

    async def _exchange(
        self, kind: str, fields: dict[str, Any], request: Request, emit: Emit, call_next: Respond
    ) -> Response[Any]:
        with self._logged(kind, fields):
            if self._content and request.messages:
                fields["input"] = request.messages[-1].text
            response = await call_next(request, emit)
            usage = response.usage
            fields.update(
                outcome=response.finish_reason, input_tokens=usage.input_tokens, output_tokens=usage.output_tokens
            )
            if self._content:
                fields["output"] = response.text
            return response

    @contextmanager
    def _logged(self, kind: str, fields: dict[str, Any]) -> Iterator[None]:
        """Log one line when the block ends, with `fields` as they are then."""
        level = self._level
        began = time.perf_counter()
        try:
            yield
        except Paused:
            fields["outcome"] = "approval"
            raise
        except asyncio.CancelledError:
            fields["outcome"] = "cancelled"
            raise
        except Exception as error:
            level = max(level, logging.WARNING)
            fields.update(outcome="failed", error=type(error).__name__)
            raise
        finally:
            if self._log.isEnabledFor(level):
                fields["ms"] = round((time.perf_counter() - began) * 1000)
                run = current_run()
                if run:
                    fields.update(tenant=run.caller.tenant, user=run.caller.user, thread=run.key.thread, run=run.run_id)
                # As reprs, so that a newline in a user's text cannot begin a line of its own.
                text = " ".join(f"{name}={value!r}" for name, value in fields.items() if value is not None)
                self._log.log(level, "%s %s", kind, text, extra={"roundel": fields})
