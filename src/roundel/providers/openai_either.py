"""Chooses between OpenAI's two APIs, for "openai:" and "azure:"."""

import logging
import re
from functools import cached_property
from typing import Any, Literal, Unpack

from roundel.chat.client import ChatClient
from roundel.chat.exchange import Request, Response
from roundel.chat.updates import Emit
from roundel.errors import ProviderError, UsageError
from roundel.protocols.attachments import has_media
from roundel.protocols.models import model_named
from roundel.protocols.servers import AZURE, COMPATIBLE, OPENAI
from roundel.providers.address import Address, azure_deployment, locate, named_server
from roundel.providers.base import Settings
from roundel.providers.bounded import BoundedTable
from roundel.providers.openai_chat import OpenAIChat
from roundel.providers.openai_responses import OpenAIResponses

log = logging.getLogger("roundel.providers")

_NO_ROUTE = (403, 404, 405, 501)  # Amazon's API Gateway answers an unknown path with 403
_NOT_OFFERED = re.compile(
    r"(not support|unsupported).{0,60}responses|responses.{0,60}(not (supported|enabled)|unsupported)"
    r"|operation is unsupported|model not supported|(unknown|unsupported|invalid) (endpoint|path|route)"
    r"|not implemented|messages.{0,20}required",
    re.IGNORECASE,
)
_KEY_LACKS_SCOPE = "Missing scopes: api.responses"
_apis: BoundedTable[tuple[str, str], Literal["chat", "responses"]] = BoundedTable()
"""The API that has worked, by endpoint and model."""


def openai_client(model: str, provider: str | None, **settings: Any) -> ChatClient:
    """Responses at OpenAI and Azure, and at an unknown server for a model that needs it. Otherwise Chat Completions."""
    if "store" in settings:
        return OpenAIResponses(model, provider=provider, **settings)
    address, _ = locate(named_server(provider), settings)
    if _prefers_responses(model, address):
        return ResponsesOrChat(model, provider=provider, **settings)
    return OpenAIChat(model, provider=provider, **settings)


def _prefers_responses(model: str, address: Address) -> bool:
    needed_api = model_named(model).api
    if address.server is COMPATIBLE:
        return needed_api == "responses"
    # Only Chat Completions takes the deployment from the address and not from the model's name.
    if address.server is AZURE and azure_deployment(address.url) not in (None, model):
        return False
    return address.server in (OPENAI, AZURE) and needed_api != "chat"


class ResponsesOrChat(OpenAIResponses):
    """Uses Chat Completions where the server turns out to have no Responses API for the model."""

    def __init__(self, model: str, *, provider: str | None = None, **settings: Unpack[Settings]) -> None:
        super().__init__(model, provider=provider, **settings)
        self._named_provider = provider
        self._settings = settings

    @cached_property
    def _chat(self) -> OpenAIChat:
        return OpenAIChat(self.model, provider=self._named_provider, **self._settings)

    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        key = (self._issuer, request.options.model or self.model)
        known_api = _apis.get(key)
        if request.options.conversation_id or request.options.provider_tools:
            return await super().respond(request, emit)
        if known_api == "chat":
            return await self._chat.respond(request, emit)
        try:
            response = await super().respond(request, emit)
        except ProviderError as error:
            if _KEY_LACKS_SCOPE in str(error):  # not remembered, since other keys may have it
                return await self._through_chat(request, emit, error)
            if known_api == "responses" or not _is_not_offered(error):
                raise
            response = await self._through_chat(request, emit, error)
            # A file that is not found is a 404 too, and one caller's file must not decide the API for all.
            if not any(map(has_media, request.messages)):
                log.info("%s has no Responses API for %s, so Chat Completions is used.", *key)
                _apis.put(key, "chat")
        else:
            if known_api is None:
                _apis.put(key, "responses")
        return response

    async def _through_chat(self, request: Request, emit: Emit, refusal: ProviderError) -> Response[Any]:
        try:
            return await self._chat.respond(request, emit)
        except UsageError:  # only Responses can take this request, so its refusal is what the user must see
            raise refusal from None

    async def aclose(self) -> None:
        await super().aclose()
        await self._chat.aclose()


def _is_not_offered(error: ProviderError) -> bool:
    return error.upstream_status in _NO_ROUTE or _NOT_OFFERED.search(str(error)) is not None
