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
    if provider is not None and provider not in SERVERS:
        raise UsageError(
            f"There is no provider {provider!r}. Choose from {', '.join(SERVERS)}, or give only base_url=."
        )
    return SERVERS[provider] if provider else None


def locate(server: Server | None, settings: Mapping[str, Any]) -> tuple[Address, ApiKey | None]:
    """Fill in what was not given. With no `server`, the variables are OpenAI's and the host name picks the dialect."""
    home = server or OPENAI
    base_url = settings.get("base_url")
    api_key = settings.get("api_key")
    if base_url is None:
        if api_key is None and "api_key" in settings:
            raise missing_key("api_key")
        base_url = _url_from_environment(home)
        if api_key is None:
            api_key = _key_from_environment(home)
        if home.needs_key and api_key is None and base_url == (home.url or base_url):
            raise UsageError(f"{home.name} needs a key. Set {' or '.join(home.key_variables)}, or pass api_key=.")
    url = parse_url(base_url)
    return Address(server or server_at(url.hostname or ""), url), api_key


def endpoint_url(address: Address, api: str) -> SplitResult:
    """Where the API with this path is. The address may be a whole endpoint's, pasted from the provider's portal."""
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
    if deployment := _DEPLOYMENT.search(path):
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
    """None is what a tenant with no key has in its record, so it never stands for the platform's key."""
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
        if key := os.environ.get(name, "").strip():
            return BearerToken(key) if name == server.token_variable else key
    return None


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
