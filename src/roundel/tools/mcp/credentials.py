"""Whose credentials a request to an MCP server carries. One caller's are never sent for another."""

from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

from msgspec import json

from roundel._util import refuse_blank_credentials
from roundel.chat.ambient import HostedRun
from roundel.content.caller import Caller
from roundel.errors import UsageError, needs_extra
from roundel.tools.sync_calls import call_back

with needs_extra("mcp"):
    import httpx2
    from mcp.client.oauth import BrowserAuth, OAuthApp, UserAuth

Headers: TypeAlias = Mapping[str, str] | Callable[[Any], Mapping[str, str] | Awaitable[Mapping[str, str]]]
Auth: TypeAlias = OAuthApp | httpx2.Auth


class Access(NamedTuple):
    """What one run sends. Runs share a connection only if their `key` is equal."""

    key: Hashable
    headers: Mapping[str, str]
    auth: httpx2.Auth | None


class Credentials:
    """The `headers` and `auth` of one server."""

    def __init__(self, url: str = "", headers: Headers | None = None, auth: Auth | None = None) -> None:
        if not isinstance(auth, Auth | None):
            raise UsageError("auth takes an OAuthApp or another provider from mcp.client.oauth. A key goes in headers.")
        if headers and not callable(headers):
            refuse_blank_credentials(headers)
        self._url = url
        self._headers = headers or {}
        self._auth = auth
        self._only_user: str | None = None

    @property
    def vary_by_run(self) -> bool:
        """Whether they depend on the run."""
        return callable(self._headers) or isinstance(self._auth, OAuthApp)

    def of_user(self, caller: Caller | None) -> UserAuth:
        if not isinstance(self._auth, OAuthApp):
            raise UsageError("Only a server that was given auth=OAuthApp(...) has tokens for each user.")
        return self._auth.auth(self._url, user_id=_user_id(caller))

    async def for_run(self, run: HostedRun | None) -> Access:
        given = await call_back(self._headers, run) if callable(self._headers) else self._headers
        headers = dict(given)
        refuse_blank_credentials(headers)
        for name, value in headers.items():
            # Checked here, because the HTTP library's error would quote the value.
            if not (isinstance(value, str) and value.isascii() and value.isprintable() and value == value.strip()):
                raise UsageError(f"The header {name!r} must be printable ASCII text, with no space at either end.")
        key = tuple(sorted(headers.items()))
        if isinstance(self._auth, OAuthApp):
            auth = self.of_user(run.caller if run else None)
            return Access((key, auth.user_id), headers, auth)
        if run and isinstance(self._auth, BrowserAuth | UserAuth):
            self._refuse_second_user(run.caller)
        return Access(key, headers, self._auth)

    def _refuse_second_user(self, caller: Caller) -> None:
        user_id = _user_id(caller)
        if self._only_user is None:
            self._only_user = user_id
        elif self._only_user != user_id:
            raise UsageError(
                f"{type(self._auth).__name__} holds one person's tokens, and a second caller was about to use them. "
                "Pass auth=OAuthApp(...), which keeps each caller's own."
            )


def _user_id(caller: Caller | None) -> str:
    if caller is None:
        return "local"
    if not str(caller.user or "").strip():
        raise UsageError("OAuth tokens are kept for each user, and this caller's user is blank.")
    return json.encode((caller.tenant, caller.user)).decode()  # as JSON, so that no two pairs give the same id
