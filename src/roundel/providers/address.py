"""Finds a server's address and key, so that a key from the environment goes only where the environment says."""

import os
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple, TypeAlias
from urllib.parse import SplitResult, urlsplit

from roundel.errors import UsageError
from roundel.protocols.servers import SERVERS, Server, server_at

ApiKey: TypeAlias = str | Callable[[], str | Awaitable[str]]
"""A key, or a function that gives a bearer token. The function is called for each request, and may block."""


class Address(NamedTuple):
    """Where requests go, and the dialect spoken there."""

    server: Server
    url: SplitResult


def named_server(provider: str | None) -> Server | None:
    """The server for a `provider=` argument."""
    if provider is not None and provider not in SERVERS:
        raise UsageError(
            f"There is no provider {provider!r}. Choose from {', '.join(SERVERS)}, or give only base_url=."
        )
    return SERVERS[provider] if provider else None


def locate(server: Server | None, base_url: str | None, api_key: ApiKey | None) -> tuple[Address, ApiKey | None]:
    """Fill in what was not given. With no `server`, the variables are OpenAI's and the host name picks the dialect."""
    home = server or SERVERS["openai"]
    if base_url is None:
        base_url = _url_from_environment(home)
        if api_key is None:
            api_key = _first_set(home.key_variables)
        if home.needs_key and api_key is None and base_url == (home.url or base_url):
            raise UsageError(f"{home.name} needs a key. Set {home.key_variables[0]}, or pass api_key=.")
    url = parse_url(base_url)
    server = server or server_at(url.hostname or "")
    path = url.path.rstrip("/")
    # A path of its own, such as a gateway's or an Azure deployment's, is complete. Anthropic's never includes the root.
    if not path or (server.name == "anthropic" and not path.endswith(server.root)):
        path += server.root
    return Address(server, url._replace(path=path, fragment="")), api_key


def checked_key(key: object) -> str:
    """The key without the line break that a file leaves on it."""
    if not isinstance(key, str) or not (key.strip().isascii() and key.strip().isprintable()):
        raise UsageError("An API key or token must be a string of printable ASCII characters.")
    if not key.strip():
        raise UsageError("The API key is blank. Pass a key, or leave api_key out to use the one in the environment.")
    return key.strip()


def _first_set(variables: Iterable[str]) -> str | None:
    """A blank variable counts as unset, since that is how Compose and CI pass on one that is missing."""
    values = (os.environ.get(name, "").strip() for name in variables)
    return next(filter(None, values), None)


def _url_from_environment(server: Server) -> str:
    for name in server.url_variables:
        if url := os.environ.get(name, "").strip():
            if name == "OLLAMA_HOST" and "://" not in url:  # Ollama's own spelling: a host, perhaps with a port
                return f"http://{url}" if ":" in url.rpartition("]")[2] else f"http://{url}:11434"
            return url
    if server.url is None:
        raise UsageError(f"{server.name} needs an address. Set {server.url_variables[0]}, or pass base_url=.")
    return server.url


def parse_url(base_url: str) -> SplitResult:
    """A URL that can be posted to, and named in an error."""
    try:
        url = urlsplit(base_url)
        valid = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UsageError("base_url must begin with http:// or https:// and name a host.")
    if "@" in url.netloc:
        raise UsageError("The URL must not hold credentials. Pass them as a key or a header.")
    return url
