"""Tries another model, or another agent, when one fails."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from roundel.chat.announcer import checked
from roundel.chat.client import ChatClient, call_model, for_this_run
from roundel.chat.exchange import Request, Response
from roundel.chat.options import ChatOptions
from roundel.chat.responder import Handler, Respond, Responder
from roundel.chat.updates import Emit, discard
from roundel.errors import ProviderError, UsageError
from roundel.middleware.base import Effects, ModelMiddleware, is_model

log = logging.getLogger("roundel.middleware")


class Fallback(ModelMiddleware):
    """When a call fails with one of the errors in `on`, tries each backup in order. The last failure is raised.

    Backup clients stand in for one model call, so an agent keeps the results of the tools that it has run. Backup
    agents stand in for a whole run. Neither is tried once the caller has seen part of an answer, or a tool has run
    in the failed attempt. The options `model`, `extra_body` and `extra_headers`, and dicts in `provider_tools`, are
    for the first choice alone.
    """

    reaches_tools = False  # a subagent's data must not go to a provider that was never chosen for it

    def __init__(
        self, *backups: Responder, on: type[Exception] | tuple[type[Exception], ...] = (ProviderError,)
    ) -> None:
        if not backups or not all(isinstance(backup, Responder) for backup in backups):
            raise UsageError("Fallback takes one or more clients or agents, each as an argument of its own.")
        self._clients = [backup for backup in backups if isinstance(backup, ChatClient)]
        if self._clients and len(self._clients) < len(backups):
            raise UsageError("Fallback takes either clients or agents. Wrap the agents in as_chat_client().")
        self._backups = backups
        self._on = on
        self.cache_key = backups

    def bind(self, target: Responder) -> Handler:
        agents_as_clients = all(
            isinstance(each, ChatClient) and not is_model(each) for each in (target, *self._backups)
        )
        if self._clients and not agents_as_clients:
            return super().bind(target)
        if is_model(target):
            raise UsageError("An agent cannot stand in for a model. Wrap the backup in as_chat_client().")
        return partial(self._first_to_answer, [backup.respond for backup in self._backups])

    async def __call__(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        backups = [partial(_ask_backup, client) for client in self._clients]
        # Half a model's answer that nobody saw has left no trace. An agent's may be in its session.
        output_is_unseen = emit is discard and all(map(is_model, self._clients))
        return await self._first_to_answer(backups, request, emit, call_next, output_is_unseen=output_is_unseen)

    async def _first_to_answer(
        self,
        backups: Sequence[Respond],
        request: Request,
        emit: Emit,
        call_next: Respond,
        *,
        output_is_unseen: bool = False,
    ) -> Response[Any]:
        # No backup has the history that a provider holds, or the calls that are being approved.
        if request.options.conversation_id or request.resume:
            return await call_next(request, emit)
        effects = Effects(emit)
        first_attempt = effects.watched(request)
        attempt = first_attempt
        remaining = list(backups)
        while True:
            try:
                response = checked(await call_next(attempt, effects.emit), self)
                break
            except self._on as error:
                if not remaining or effects.tool_ran or (effects.emitted and not output_is_unseen):
                    raise
                log.warning("Falling back after %s: %s", type(error).__name__, error)
            call_next = remaining.pop(0)
            attempt = attempt.replace(options=_for_any_provider(request.options))
        if attempt is first_attempt:
            return response
        # The next call goes to the first choice again, which would not know this id.
        return response.replace(conversation_id=None)


def _for_any_provider(options: ChatOptions) -> ChatOptions:
    """The options without those meant for the first provider. Its key may be in a header, or in a tool's dict."""
    named = tuple(tool for tool in options.provider_tools if isinstance(tool, str))
    return options.replace(model=None, extra_body=None, extra_headers=None, provider_tools=named)


async def _ask_backup(client: ChatClient, request: Request, emit: Emit) -> Response[Any]:
    return await call_model(for_this_run(client), request, emit)
