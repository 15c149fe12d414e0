"""What the clients of the three APIs share: settings, credentials, and the way from a request to a response."""

import asyncio
import hashlib
import inspect
import logging
import re
from abc import abstractmethod
from collections.abc import Container, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, TypedDict, Unpack

from msgspec import structs

from roundel._util import refuse_blank_credentials, resolved
from roundel.chat.builder import ReplyBuilder
from roundel.chat.client import ChatClient, ClientInfo
from roundel.chat.exchange import Request, Response
from roundel.chat.messages import Message, Reasoning
from roundel.chat.pairing import paired
from roundel.chat.updates import Emit
from roundel.errors import AttachmentRefusedError, ProviderError, UsageError
from roundel.protocols.attachments import fit_attachments, has_media
from roundel.protocols.failures import NO_MEDIA, without_attachments
from roundel.protocols.prompt import Json, Prompt
from roundel.protocols.reader import Reader
from roundel.protocols.servers import Server
from roundel.providers.address import ApiKey, checked_key, locate
from roundel.providers.http import Endpoint
from roundel.tools.tool import tool_specs

log = logging.getLogger("roundel.providers")

# It would recur on every later turn, since its cause is in the stored history.
_STALE_REASONING = re.compile(r"Invalid .signature. in .thinking|encrypted content .{0,200}could not be", re.IGNORECASE)


class Settings(TypedDict, total=False):
    """What every client of a model's server takes.

    A key from the environment is never sent to a `base_url` given here. `extra_headers` and `extra_body` go with every
    request, under those of the call. The time-outs are in seconds: 10 to connect, and 300 of silence.
    """

    base_url: str | None
    api_key: ApiKey | None
    extra_headers: Mapping[str, str] | None
    extra_body: Mapping[str, Any] | None
    connect_timeout: float
    idle_timeout: float
    max_retries: int


class HttpClient(ChatClient):
    """A model behind one streaming endpoint. A subclass names the path and the reader, and writes the body."""

    _path: ClassVar[str]
    _reader: ClassVar[type[Reader]]
    _api_headers: ClassVar[Mapping[str, str]] = {}
    _holds_conversations: ClassVar[bool] = False

    def __init__(self, model: str, server: Server | None, variant: object, **settings: Unpack[Settings]) -> None:
        if unknown := settings.keys() - Settings.__optional_keys__:
            raise UsageError(f"{type(self).__name__} has no setting {min(unknown)!r}. Is it one of ChatOptions?")
        if not isinstance(model, str) or not model.strip():
            raise UsageError(f"{type(self).__name__} needs a model's name.")
        (self._server, base), key = locate(server, settings.get("base_url"), settings.get("api_key"))
        url = base._replace(path=f"{base.path}/{self._path}")
        self.model, self._issuer, self._extra_body = (
            model,
            url.netloc + url.path,
            dict(settings.get("extra_body") or ()),
        )
        self._endpoint = Endpoint(
            url.geturl(),
            connect_timeout=settings.get("connect_timeout", 10),
            idle_timeout=settings.get("idle_timeout", 300),
            max_retries=settings.get("max_retries", 2),
        )
        self._token = key if callable(key) else None
        self._headers = {"content-type": "application/json", **self._api_headers}
        if key is not None and not self._token:
            header = self._server.key_header
            self._headers[header] = f"Bearer {checked_key(key)}" if header == "authorization" else checked_key(key)
        extra_headers = _checked_headers(settings.get("extra_headers"))
        self._headers |= extra_headers
        self._variant = (variant, url.path, url.query, self._server.name, self._extra_body, extra_headers)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.model} at {self._endpoint.host}>"

    @property
    def info(self) -> ClientInfo:
        return self._info

    @cached_property
    def _info(self) -> ClientInfo:
        variant = hashlib.sha256(repr(self._variant).encode()).hexdigest()[:32]
        return ClientInfo(self._server.name, self.model, self._endpoint.host, variant=variant, api=self._path)

    @property
    @abstractmethod
    def _media(self) -> Container[str]:
        """The attachments that this API takes."""

    @abstractmethod
    def _body(self, prompt: Prompt, request: Request) -> Json: ...

    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        options, name = request.options, self._server.name
        held = bool(options.conversation_id)
        if held and not self._holds_conversations:
            raise UsageError(f"{type(self).__name__} cannot continue a conversation_id. Use an agent with a Session.")
        # An agent has paired its history already, and the calls of a held conversation are not here to pair with.
        messages = request.messages if request.parent or held else paired(request.messages)
        messages = fit_attachments(messages, self._media, name, emit)
        prompt = Prompt(options.model or self.model, messages, options, await tool_specs(options.tools), self._issuer)
        reply = ReplyBuilder(request, emit, self._issuer)
        new_reader = partial(self._reader, reply, name, prompt.model, options.max_tokens)
        while True:
            headers = await self._headers_with(options.extra_headers)
            try:
                return await self._endpoint.stream(self._whole_body(prompt, request), headers, reply, new_reader)
            except ProviderError as error:
                if isinstance(error, AttachmentRefusedError) and not any(map(has_media, prompt.messages)):
                    raise without_attachments(error) from None
                if reply.started or (lighter := _without_the_cause(str(error), prompt.messages, emit)) is None:
                    raise
                log.warning("Asking again without the part of the history that was refused. %s", error)
                prompt = structs.replace(prompt, messages=lighter)

    def _whole_body(self, prompt: Prompt, request: Request) -> Json:
        return _merged(_merged(self._body(prompt, request), self._extra_body), request.options.extra_body)

    async def _headers_with(self, extra: Mapping[str, str] | None) -> Mapping[str, str]:
        headers = self._headers
        if token := self._token:
            given = token() if inspect.iscoroutinefunction(token) else await asyncio.to_thread(token)
            headers = {"authorization": f"Bearer {checked_key(await resolved(given))}", **headers}
        return headers | _checked_headers(extra) if extra else headers

    async def aclose(self) -> None:
        await self._endpoint.aclose()


def _checked_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    """In lower case, so that one of ours is replaced and not doubled."""
    for name, value in (headers or {}).items():
        if not (isinstance(value, str) and f"{name}{value}".isprintable()):
            raise UsageError(f"The header {name!r} must be one line of text.")
    refuse_blank_credentials(headers or {})
    return {name.lower(): value for name, value in (headers or {}).items()}


def _merged(body: Json, extra: Mapping[str, Any] | None) -> Json:
    """Extra fields win. An object is added to ours, unless ours has a `type` that decides its other fields."""
    for name, value in extra.items() if extra else ():
        ours = body.get(name)
        body[name] = ours | value if type(ours) is dict and type(value) is dict and "type" not in ours else value
    return body


def _without_the_cause(error: str, messages: Sequence[Message], emit: Emit) -> list[Message] | None:
    """The history without what the server refused, or None if the error has another cause."""
    if NO_MEDIA.search(error) and any(map(has_media, messages)):
        return fit_attachments(messages, (), "", emit)
    if _STALE_REASONING.search(error):
        lighter = [_without_reasoning(message) for message in messages]
        return None if lighter == list(messages) else lighter
    return None


def _without_reasoning(message: Message) -> Message:
    kept = [part for part in message.parts if type(part) is not Reasoning]
    return message if len(kept) == len(message.parts) else structs.replace(message, content=kept)
