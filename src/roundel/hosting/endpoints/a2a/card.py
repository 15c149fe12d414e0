"""The agent card. Like everything else, it is shown only to a caller who may use the agent."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from roundel.errors import UsageError, needs_extra
from roundel.hosting.auth import ApiKeys, Jwt
from roundel.hosting.failures import json_response
from roundel.hosting.gate import Gate, Visit

with needs_extra("a2a"):
    from a2a.types import AgentCard
    from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
    from google.protobuf.json_format import MessageToDict, ParseDict, ParseError

CARD_PATH = AGENT_CARD_WELL_KNOWN_PATH
_BEARER = {
    "securitySchemes": {"bearer": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}},
    "securityRequirements": [{"schemes": {"bearer": {}}}],
}


class Card:
    """Describes whichever agent a request chooses. The operator's `fields` are checked now, and replace ours."""

    def __init__(self, gate: Gate, public_url: str | None, fields: Mapping[str, Any] | None) -> None:
        if public_url is not None and not public_url.startswith(("http://", "https://")):
            raise UsageError("public_url must begin with http:// or https://.")
        try:
            given = MessageToDict(ParseDict(dict(fields or {}), AgentCard()))
        except ParseError as error:
            raise UsageError(f"card does not fit an A2A agent card: {error}") from error
        self._public_url = public_url
        self._fields = given
        if isinstance(gate.auth, ApiKeys | Jwt):
            self._fields = _BEARER | given

    async def serve(self, visit: Visit) -> Response:
        access = await visit.choose()
        name = access.choice.identity.strip("/") or "agent"
        description = self._fields.get("description") or await visit.gate.directory.describe(access)
        description = description or f"The {name} agent."
        url = self._public_url or str(visit.request.url.replace(query="")).removesuffix(CARD_PATH)
        card = {
            "name": name,
            "description": description,
            "version": "1.0.0",
            "supportedInterfaces": [{"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}],
            "capabilities": {"streaming": True, "pushNotifications": False},
            "defaultInputModes": ["text/plain", "application/json"],
            "defaultOutputModes": ["text/plain"],
            "skills": [{"id": "chat", "name": name, "description": description, "tags": ["chat"]}],
        }
        return json_response(card | self._fields)
