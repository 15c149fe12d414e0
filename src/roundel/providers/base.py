"""What the clients of the three APIs share: settings, credentials, and posting a body."""

import hashlib
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property, partial
from typing import Any, ClassVar, TypedDict, Unpack

from roundel._util import refuse_blank_credentials
from roundel.chat import price_list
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


class Connection:
    """Where one API of a server is, and the credentials for it. `owner` is the class to name in errors."""

    def __init__(
        self,
        owner: str,
        model: str,
        server: Server | None,
        path: str,
        settings: Settings,
        api_headers: Mapping[str, str],
    ) -> None:
        unknown = settings.keys() - Settings.__optional_keys__
        if unknown:
            raise UsageError(f"{owner} has no setting {min(unknown)!r}. Is it one of ChatOptions?")
        if not isinstance(model, str) or not model.strip():
            raise UsageError(f"{owner} needs a model's name.")
        address, key = locate(server, settings)
        self.server = address.server
        self.url = endpoint_url(address, path)
        self.endpoint = Endpoint(
            self.url.geturl(),
            connect_timeout=settings.get("connect_timeout", 10),
            idle_timeout=settings.get("idle_timeout", 300),
            max_retries=settings.get("max_retries", 2),
        )
        price_list.expect(self.url.netloc)
        self._get_token: Callable[[], str | Awaitable[str]] | None = None
        self._headers = {"content-type": "application/json", **api_headers}
        if callable(key):
            self._get_token = key
        elif key is not None:
            self._headers |= _key_header(self.server, key)
        self.extra_headers = checked_headers(settings.get("extra_headers"))
        self._headers |= self.extra_headers

    async def headers(self) -> dict[str, str]:
        """The headers for the next request."""
        if self._get_token is None:
            return self._headers
        token = checked_key(await call_back(self._get_token))
        return {"authorization": f"Bearer {token}", **self._headers}


def _key_header(server: Server, key: str) -> dict[str, str]:
    if type(key) is BearerToken or server.key_header == "authorization":
        return {"authorization": f"Bearer {checked_key(key)}"}
    return {server.key_header: checked_key(key)}


class HttpClient(RemoteModel):
    """A model behind one streaming endpoint. A subclass names the path and the reader, and writes the body.

    `variant` is any setting of the subclass that changes its answers, so that a cache can tell such clients apart.
    """

    _path: ClassVar[str]
    _reader: ClassVar[type[Reader]]
    _api_headers: ClassVar[Mapping[str, str]] = {}

    def __init__(self, model: str, server: Server | None, variant: object, **settings: Unpack[Settings]) -> None:
        connection = Connection(type(self).__name__, model, server, self._path, settings, self._api_headers)
        url = connection.url
        self.model = model
        self._connection = connection
        self._endpoint = connection.endpoint
        self._server = connection.server
        self._provider = connection.server.name
        self._issuer = url.netloc + url.path
        self._extra_body = dict(settings.get("extra_body") or ())
        self._variant = (variant, url.path, url.query, self._provider, self._extra_body, connection.extra_headers)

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

    def _call(self, prompt: Prompt, request: Request, reply: ReplyBuilder) -> Awaitable[Response[Any]]:
        new_reader = partial(self._reader, reply, self._provider, prompt.model, prompt.options.max_tokens)
        return self._post(prompt, request, reply, new_reader)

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
        headers = await self._connection.headers()
        if prompt.options.extra_headers:
            return headers | checked_headers(prompt.options.extra_headers)
        return headers

    async def aclose(self) -> None:
        await self._endpoint.aclose()


def digest(settings: object) -> str:
    """A hash of the settings that shape a client's answers. It tells clients apart without revealing a setting."""
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:32]


def checked_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    """The user's headers, checked. Their names are put in lower case, so that they replace ours of the same name."""
    if not headers:
        return {}
    for name, value in headers.items():
        if not (isinstance(value, str) and f"{name}{value}".isprintable()):
            raise UsageError(f"The header {name!r} must be one line of text.")
    refuse_blank_credentials(headers)
    return {name.lower(): value for name, value in headers.items()}
