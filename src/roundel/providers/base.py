"""What the clients of the three APIs share: settings, credentials, and posting a body."""

import hashlib
from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, ClassVar, TypedDict, Unpack

from roundel._util import refuse_blank_credentials
from roundel.chat.builder import ReplyBuilder
from roundel.chat.client import ClientInfo
from roundel.chat.exchange import Request, Response
from roundel.errors import UsageError
from roundel.protocols.prompt import Json, Prompt, add_extra
from roundel.protocols.reader import Reader
from roundel.protocols.servers import Server
from roundel.providers.address import ApiKey, BearerToken, checked_key, endpoint_url, locate
from roundel.providers.http import Endpoint
from roundel.providers.remote_model import RemoteModel
from roundel.tools.sync_calls import call_back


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


class HttpClient(RemoteModel):
    """A model behind one streaming endpoint. A subclass names the path and the reader, and writes the body."""

    _path: ClassVar[str]
    _reader: ClassVar[type[Reader]]
    _api_headers: ClassVar[Mapping[str, str]] = {}

    def __init__(self, model: str, server: Server | None, variant: object, **settings: Unpack[Settings]) -> None:
        if unknown := settings.keys() - Settings.__optional_keys__:
            raise UsageError(f"{type(self).__name__} has no setting {min(unknown)!r}. Is it one of ChatOptions?")
        if not isinstance(model, str) or not model.strip():
            raise UsageError(f"{type(self).__name__} needs a model's name.")
        address, key = locate(server, settings)
        url = endpoint_url(address, self._path)
        self.model = model
        self._server = address.server
        self._provider = address.server.name
        self._issuer = url.netloc + url.path
        self._extra_body = dict(settings.get("extra_body") or ())
        self._endpoint = Endpoint(
            url.geturl(),
            connect_timeout=settings.get("connect_timeout", 10),
            idle_timeout=settings.get("idle_timeout", 300),
            max_retries=settings.get("max_retries", 2),
        )
        self._token = key if callable(key) else None
        self._headers = {"content-type": "application/json", **self._api_headers}
        if key is not None and not self._token:
            header = "authorization" if type(key) is BearerToken else self._server.key_header
            self._headers[header] = f"Bearer {checked_key(key)}" if header == "authorization" else checked_key(key)
        extra_headers = checked_headers(settings.get("extra_headers"))
        self._headers |= extra_headers
        self._variant = (variant, url.path, url.query, self._server.name, self._extra_body, extra_headers)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.model} at {self._endpoint.host}>"

    @property
    def info(self) -> ClientInfo:
        return self._info

    @cached_property
    def _info(self) -> ClientInfo:
        return ClientInfo(self._provider, self.model, self._endpoint.host, digest(self._variant), self._path)

    @abstractmethod
    def _body(self, prompt: Prompt, request: Request) -> Json: ...

    async def _call(self, prompt: Prompt, request: Request, reply: ReplyBuilder) -> Response[Any]:
        new_reader = partial(self._reader, reply, self._provider, prompt.model, prompt.options.max_tokens)
        return await self._post(prompt, request, reply, new_reader)

    async def _post(
        self, prompt: Prompt, request: Request, reply: ReplyBuilder, new_reader: Callable[[], Reader]
    ) -> Response[Any]:
        headers = await self._headers_for(prompt)
        return await self._endpoint.stream(self._whole_body(prompt, request), headers, reply, new_reader)

    def _whole_body(self, prompt: Prompt, request: Request) -> Json:
        body = self._body(prompt, request)
        for extra in (self._extra_body, prompt.options.extra_body):
            if extra:
                add_extra(body, extra)
        return body

    async def _headers_for(self, prompt: Prompt) -> Mapping[str, str]:
        headers, extra = self._headers, prompt.options.extra_headers
        if token := self._token:
            headers = {"authorization": f"Bearer {checked_key(await call_back(token))}", **headers}
        return headers | checked_headers(extra) if extra else headers

    async def aclose(self) -> None:
        await self._endpoint.aclose()


def digest(settings: object) -> str:
    """Stands for the settings that shape a client's answers, and reveals none of them."""
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:32]


def checked_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    """In lower case, so that one of ours is replaced and not doubled."""
    if not headers:
        return {}
    for name, value in headers.items():
        if not (isinstance(value, str) and f"{name}{value}".isprintable()):
            raise UsageError(f"The header {name!r} must be one line of text.")
    refuse_blank_credentials(headers)
    return {name.lower(): value for name, value in headers.items()}
