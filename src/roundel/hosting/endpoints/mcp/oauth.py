"""Tells a client with no token where to get one, by RFC 9728."""

from collections.abc import Mapping
from typing import Any, Self
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from roundel.errors import UsageError
from roundel.hosting.auth import Auth, Jwt
from roundel.hosting.failures import json_response

_WELL_KNOWN = "/.well-known/oauth-protected-resource"
_IN_URLS = "%/:@!$&'()*+,;=[]"


class ResourceMetadata:
    """The document, which needs no credentials, and the challenge that points to it."""

    def __init__(self, public_url: str | None, fields: Mapping[str, Any]) -> None:
        self._public_url = public_url
        self._fields = fields

    @classmethod
    def of(cls, auth: Auth, public_url: str | None, given: Mapping[str, Any] | None) -> Self | None:
        """The metadata for a host with this `auth`, or None if no authorization server is known."""
        if public_url is not None and not public_url.startswith(("http://", "https://")):
            raise UsageError("public_url must begin with http:// or https://.")
        fields = dict(given or {})
        if isinstance(auth, Jwt):
            # Entra has an address at which the users of any directory sign in.
            fields.setdefault("authorization_servers", [auth.issuer.replace("{tenantid}", "organizations")])
        if not fields:
            return None
        if not fields.get("authorization_servers"):
            raise UsageError("resource_metadata needs authorization_servers, unless the host's auth is Jwt.")
        return cls(public_url, fields)

    def routes(self, path: str) -> list[Route]:
        """The document is at the site's root, where clients look first, and under `path` for a host that is mounted."""
        places = dict.fromkeys([_WELL_KNOWN + path, path + _WELL_KNOWN])
        return [Route(place, self.read_resource_metadata) for place in places]

    def challenge(self, request: Request) -> str:
        """The `WWW-Authenticate` of a 401."""
        url = quote(self._resource(request).rstrip("/") + _WELL_KNOWN, safe=_IN_URLS)
        return f'Bearer resource_metadata="{url}"'

    async def read_resource_metadata(self, request: Request) -> Response:
        """Say where to get a token for this MCP server."""
        document = {"resource": self._resource(request), "bearer_methods_supported": ["header"], **self._fields}
        return json_response(document)

    def _resource(self, request: Request) -> str:
        return self._public_url or str(request.url.replace(query="")).replace(_WELL_KNOWN, "", 1)
