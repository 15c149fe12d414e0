"""Finds a server's address and key, so that a key from the environment goes only where the environment says."""

import os
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import SplitResult, urlsplit

from roundel.errors import UsageError
from roundel.protocols.servers import ANTHROPIC, AZURE, OPENAI, SERVERS, Server, server_at

ApiKey: TypeAlias = str | Callable[[], str | Awaitable[str]]
"""A key, or a function that gives a bearer token. The function is called for each request, and may block."""


_ENDPOINT = re.compile(r"/(chat/completions|responses|messages|embeddings)$")
_DEPLOYMENT = re.compile(r"/openai/deployments/([^/]+)")
_PROJECT = re.compile(r"/api/projects/[^/]+$")


class BearerToken(str):
    """A token from the environment, for a server that takes its keys in another header."""


class Address(NamedTuple):
    """Where requests go, and the dialect spoken there."""

    server: Server
    url: SplitResult


def named_server(provider: str | None) -> Server | None:
    """The server for a `provider=` argument."""
    if provider is None:
        return None
    if provider not in SERVERS:
        raise UsageError(
            f"There is no provider {provider!r}. Choose from {', '.join(SERVERS)}, or give only base_url=."
        )
    return SERVERS[provider]


def locate(server: Server | None, settings: Mapping[str, Any]) -> tuple[Address, ApiKey | None]:
    """The address and the key, from the settings or else from the environment.

    With no `server`, OpenAI's variables are read, and the address's host name says which server it is.
    """
    base_url = settings.get("base_url")
    api_key = settings.get("api_key")
    if base_url is None:
        if api_key is None and "api_key" in settings:
            raise missing_key("api_key")
        base_url, api_key = _from_environment(server or OPENAI, api_key)
    url = parse_url(base_url)
    return Address(server or server_at(url.hostname or ""), url), api_key


def _from_environment(server: Server, api_key: ApiKey | None) -> tuple[str, ApiKey | None]:
    base_url = _url_from_environment(server)
    if api_key is None:
        api_key = _key_from_environment(server)
    # Another address may be that of a local server, which takes no key.
    is_own_address = server.url is None or base_url == server.url
    if api_key is None and server.needs_key and is_own_address:
        raise UsageError(f"{server.name} needs a key. Set {' or '.join(server.key_variables)}, or pass api_key=.")
    return base_url, api_key


def endpoint_url(address: Address, api: str) -> SplitResult:
    """The URL of an API such as "responses". The address may be a whole endpoint's, pasted from a provider's portal."""
    server, url = address
    path = _ENDPOINT.sub("", url.path.rstrip("/"))
    query = url.query
    if server is AZURE:
        path, query = _azure_base(path, query, api)
    elif not path or (server is ANTHROPIC and not path.endswith(server.root)):
        # Any other path, such as a gateway's, is complete. Anthropic's never includes the root.
        path += server.root
    return SplitResult(url.scheme, url.netloc, f"{path}/{api}", query, "")


def azure_deployment(url: SplitResult) -> str | None:
    """The deployment that an address names."""
    found = _DEPLOYMENT.search(url.path)
    return found[1] if found else None


def _azure_base(path: str, query: str, api: str) -> tuple[str, str]:
    """Azure's dated APIs have Chat Completions under a deployment, and Responses under /openai. All else is at v1."""
    fields = query.split("&")
    undated = [field for field in fields if not field.startswith("api-version=20")]
    dated = undated != fields
    deployment = _DEPLOYMENT.search(path)
    if deployment:
        if dated and api != "responses":
            return path, query
        path = path[: deployment.start()]
    elif path.endswith("/openai"):
        if dated and api == "responses":
            return path, query
        path = path.removesuffix("/openai")
    elif path and not _PROJECT.search(path):
        return path, query
    return path + AZURE.root, "&".join(undated)


def missing_key(setting: str) -> UsageError:
    """The error for a credential that was given as None.

    A tenant with no key has None in its record, so None must never select the platform's key from the environment.
    """
    return UsageError(f"{setting} is None. Give it a value, or leave it out to use the environment's credentials.")


def checked_key(key: object) -> str:
    """The key without the line break that a file leaves on it."""
    if not isinstance(key, str) or not (key.strip().isascii() and key.strip().isprintable()):
        raise UsageError("An API key or token must be a string of printable ASCII characters.")
    if not key.strip():
        raise UsageError("The API key is blank. Pass a key, or leave api_key out to use the one in the environment.")
    return key.strip()


def _key_from_environment(server: Server) -> str | None:
    """A blank variable counts as unset, since that is how Compose and CI pass on one that is missing."""
    for name in server.key_variables:
        key = os.environ.get(name, "").strip()
        if key and name == server.token_variable:
            return BearerToken(key)
        if key:
            return key
    return None


def _url_from_environment(server: Server) -> str:
    for name in server.url_variables:
        url = os.environ.get(name, "").strip()
        if url and name == "OLLAMA_HOST":
            return _ollama_url(url)
        if url:
            return url
    if server.url is None:
        raise UsageError(f"{server.name} needs an address. Set {server.url_variables[0]}, or pass base_url=.")
    return server.url


def _ollama_url(host: str) -> str:
    """OLLAMA_HOST may be a URL, or only a host with or without a port."""
    if "://" in host:
        return host
    after_ipv6_address = host.rpartition("]")[2]
    if ":" in after_ipv6_address:
        return f"http://{host}"
    return f"http://{host}:11434"


def parse_url(base_url: str) -> SplitResult:
    """Parse an HTTP URL. One that holds credentials is refused, so errors can safely name it."""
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
