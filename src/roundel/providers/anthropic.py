"""The client for Anthropic's Messages API."""

from collections.abc import Container, Mapping
from typing import ClassVar, Literal, Unpack

from roundel.chat.exchange import Request
from roundel.errors import UsageError
from roundel.protocols.anthropic.reader import MessagesReader
from roundel.protocols.anthropic.request import MEDIA, VERSION, request_body
from roundel.protocols.prompt import Json, Prompt
from roundel.protocols.servers import ANTHROPIC
from roundel.providers.base import HttpClient, Settings


class Anthropic(HttpClient):
    """Claude, or the server at `base_url` that speaks its API. The option `reasoning_effort` turns thinking on.

    `prompt_cache` is how long the server keeps a prompt for the next request to reuse. None turns that off, which is
    cheaper for prompts that are never repeated.
    """

    _path = "messages"
    _reader = MessagesReader
    _api_headers: ClassVar[Mapping[str, str]] = {"anthropic-version": VERSION}

    def __init__(
        self, model: str, *, prompt_cache: Literal["5m", "1h"] | None = "5m", **settings: Unpack[Settings]
    ) -> None:
        if prompt_cache not in ("5m", "1h", None):
            raise UsageError(f'prompt_cache must be "5m", "1h" or None, not {prompt_cache!r}.')
        super().__init__(model, ANTHROPIC, None, **settings)
        self._prompt_cache = prompt_cache

    @property
    def _media(self) -> Container[str]:
        return MEDIA

    def _body(self, prompt: Prompt, request: Request) -> Json:
        return request_body(prompt, self._prompt_cache)
