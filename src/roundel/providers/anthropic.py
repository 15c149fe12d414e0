"""The client for Anthropic's Messages API."""

from collections.abc import Container, Mapping
from functools import partial
from typing import Any, ClassVar, Literal, Unpack

from msgspec import structs

from roundel.chat.builder import ReplyBuilder
from roundel.chat.exchange import Request, Response
from roundel.content.usage import Usage
from roundel.errors import UsageError
from roundel.protocols.anthropic.reader import MessagesReader, PausedTurn
from roundel.protocols.anthropic.request import BINDING_BETA, MEDIA, VERSION, drops_stale_thinking, request_body
from roundel.protocols.models import Model, model_named
from roundel.protocols.prompt import Json, Prompt
from roundel.protocols.servers import ANTHROPIC
from roundel.providers.base import HttpClient, Settings

_MAX_PAUSES = 10


class Anthropic(HttpClient):
    """Claude, or the server at `base_url` that speaks its API. The option `reasoning_effort` sets how it thinks.

    `prompt_cache` is how long the server keeps a prompt for the next request to reuse. None turns that off, which is
    cheaper for prompts that are never repeated.
    """

    _path = "messages"
    _reader = MessagesReader
    _api_headers: ClassVar[Mapping[str, str]] = {"anthropic-version": VERSION}
    _schema_blocks_tools = False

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

    def _accepts(self, model: str) -> Model:
        return model_named(model)

    def _body(self, prompt: Prompt, request: Request) -> Json:
        return request_body(prompt, self._prompt_cache)

    async def _headers_for(self, prompt: Prompt) -> Mapping[str, str]:
        headers = await super()._headers_for(prompt)
        if not drops_stale_thinking(prompt):
            return headers
        betas = filter(None, [headers.get("anthropic-beta"), BINDING_BETA])
        return {**headers, "anthropic-beta": ",".join(betas)}

    async def _call(self, prompt: Prompt, request: Request, reply: ReplyBuilder) -> Response[Any]:
        """The server pauses a long use of its own tools, and goes on when it is sent the reply so far."""
        new_reader = partial(MessagesReader, reply, self._provider, prompt.model)
        next_prompt = prompt
        usages: list[Usage] = []
        for _ in range(_MAX_PAUSES + 1):
            try:
                response = await self._post(next_prompt, request, reply, new_reader)
            except PausedTurn as paused:
                usages += paused.usages
                next_prompt = _continued(prompt, reply, paused.container)
            else:
                if usages:
                    response = response.replace(usages=[*usages, *response.usages])
                return response
        return reply.finish("length").replace(usages=usages)


def _continued(prompt: Prompt, reply: ReplyBuilder, container: str | None) -> Prompt:
    options = prompt.options
    if container:
        options = options.replace(extra_body={"container": container, **(options.extra_body or {})})
    return structs.replace(prompt, messages=[*prompt.messages, reply.so_far()], options=options)
