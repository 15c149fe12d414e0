"""JSON-RPC's envelope, results and errors."""

from typing import Literal, TypeVar

from msgspec import DecodeError, Raw, Struct, json
from starlette.responses import Response

from roundel.errors import RequestError, needs_extra
from roundel.hosting.failures import failure_headers, json_response
from roundel.hosting.gate import Visit
from roundel.protocols.agui.messages import Json
from roundel.runtime.access import Access
from roundel.runtime.failures import Failure

with needs_extra("a2a"):
    from a2a.utils import errors

T = TypeVar("T")
_SERVER_ERROR = -32000
_CODES = {reason.lower(): errors.JSON_RPC_ERROR_CODE_MAP[kind] for kind, reason in errors.A2A_ERROR_REASONS.items()}
_CODES["parse_error"] = errors.JSON_RPC_ERROR_CODE_MAP[errors.JSONParseError]


class Envelope(Struct):
    jsonrpc: Literal["2.0"]
    id: str | int | None
    method: str
    params: Raw = Raw(b"{}")


_decoder = json.Decoder(Envelope)


async def read_envelope(visit: Visit) -> Envelope:
    try:
        given = await visit.read_json(_decoder)
    except RequestError as error:
        if type(error.__context__) is DecodeError:  # JSON-RPC tells broken JSON from JSON of the wrong shape
            raise RequestError(error.status, "parse_error", error.public) from None
        raise
    if isinstance(given.id, str):  # it is repeated in every event
        visit.limits.check_id("id", given.id)
    return given


class Call:
    """One JSON-RPC call by an authorized caller, whose agent has been chosen."""

    def __init__(self, visit: Visit, access: Access, given: Envelope) -> None:
        self.visit = visit
        self.access = access
        self._given = given

    def params(self, kind: type[T]) -> T:
        try:
            return json.decode(self._given.params, type=kind)
        except (DecodeError, UnicodeDecodeError) as error:
            raise invalid_params(f"params is not valid: {str(error)[-300:]}") from None

    def result(self, result: Json) -> Response:
        return json_response({"jsonrpc": "2.0", "id": self._given.id, "result": result})

    def frame(self, result: Json) -> bytes:
        """One result of a streaming call."""
        return b"data: %b\n\n" % json.encode({"jsonrpc": "2.0", "id": self._given.id, "result": result})


def protocol_error(reason: str, message: str) -> RequestError:
    """One of A2A's own errors, by its reason in lower case. The request was understood, so its status is 200."""
    return RequestError(200, reason, message)


def invalid_params(message: str) -> RequestError:
    return RequestError(400, "invalid_params", message)


def refusal(failure: Failure, id: str | int | None = None) -> Response:
    """A failure as a JSON-RPC error. It keeps the HTTP status that it has on every other endpoint."""
    code = _CODES.get(failure.code, _SERVER_ERROR)
    info = {
        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
        "reason": failure.code.upper(),
        "domain": "roundel" if code == _SERVER_ERROR else "a2a-protocol.org",
        "metadata": {"errorId": failure.id},
    }
    error = {"code": code, "message": failure.message, "data": [info]}
    return json_response({"jsonrpc": "2.0", "id": id, "error": error}, failure.status, failure_headers(failure))
