"""The client for any server that speaks OpenAI's Chat Completions."""

from collections.abc import Container
from typing import Unpack

from roundel.chat.exchange import Request
from roundel.protocols.models import Model
from roundel.protocols.openai.chat import on_chat, request_body
from roundel.protocols.openai.chat_reader import ChatReader
from roundel.protocols.prompt import Json, Prompt
from roundel.providers.address import named_server
from roundel.providers.base import HttpClient, Settings


class OpenAIChat(HttpClient):
    """OpenAI, the named `provider`, or the compatible server at `base_url`.

    `provider` selects a server's dialect and environment variables. A hosted service is also known by its `base_url`.
    """

    _path = "chat/completions"
    _reader = ChatReader

    def __init__(self, model: str, *, provider: str | None = None, **settings: Unpack[Settings]) -> None:
        super().__init__(model, named_server(provider), None, **settings)

    @property
    def _media(self) -> Container[str]:
        return self._server.media

    def _accepts(self, model: str) -> Model:
        return on_chat(model, self._server.output == "strict")

    def _body(self, prompt: Prompt, request: Request) -> Json:
        return request_body(prompt, self._server)
