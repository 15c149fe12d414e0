"""The client for any server that speaks OpenAI's Chat Completions."""

import os
from typing import Any

from roundel.chat.builder import ReplyBuilder
from roundel.chat.client import ChatClient, ClientInfo
from roundel.chat.exchange import Request, Response
from roundel.chat.updates import Emit
from roundel.errors import UsageError
from roundel.providers.http import Endpoint
from roundel.tools.tool import tool_specs
from roundel.wire.openai_chat import ChunkReader, request_body


class OpenAIChat(ChatClient):
    """OpenAI, or the compatible server at `base_url`. `OPENAI_API_KEY` is never sent to a `base_url` given here."""

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        connect_timeout: float = 10,
        idle_timeout: float = 300,
        max_retries: int = 2,
    ) -> None:
        if base_url is None:
            base_url = os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1"
            if not (api_key := api_key or os.environ.get("OPENAI_API_KEY")):
                raise UsageError("OpenAI needs a key. Set OPENAI_API_KEY, or pass api_key=.")
        url = f"{base_url.rstrip('/')}/chat/completions"
        self._endpoint = Endpoint(
            url, connect_timeout=connect_timeout, idle_timeout=idle_timeout, max_retries=max_retries
        )
        self._headers = {"content-type": "application/json"} | (
            {"authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self._info, self.model = ClientInfo("openai", model, self._endpoint.host), model

    @property
    def info(self) -> ClientInfo:
        return self._info

    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        options, provider = request.options, self._info.provider
        model = options.model or self.model
        body = request_body(model, request.messages, options, await tool_specs(options.tools))
        body.update(options.extra_body or ())
        headers = {**self._headers, **options.extra_headers} if options.extra_headers else self._headers
        reply = ReplyBuilder(request, emit, provider)
        return await self._endpoint.stream(body, headers, reply, lambda: ChunkReader(reply, provider, model))

    async def aclose(self) -> None:
        await self._endpoint.aclose()
