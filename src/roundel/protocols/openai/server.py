"""The server's side of OpenAI's formats: errors, and the refusal of parameters that we cannot honour."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from msgspec import ValidationError, convert

from roundel.errors import RequestError
from roundel.sessions.runs import Ending

T = TypeVar("T")
Json: TypeAlias = dict[str, Any]

# These steer billing, caching and logging at OpenAI, and never the answer.
_IGNORED = frozenset(
    {
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "storage_routing",
        "store",
        "stream_options",
        "user",
    }
)
# Parameters that we cannot honour, with the value at which each asks for nothing.
_NEUTRAL: Json = {
    "background": False,
    "logit_bias": {},
    "logprobs": False,
    "modalities": ["text"],
    "n": 1,
    "top_logprobs": 0,
    "truncation": "disabled",
    "verbosity": "medium",
}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ERROR_CODES = {
    "agent_not_found": "model_not_found",
    "context_overflow": "context_length_exceeded",
    "unauthenticated": "invalid_api_key",
}


class ParameterError(RequestError):
    """Refuses a request because of one parameter, which the error's `param` names."""

    def __init__(self, param: str, problem: str, code: str = "invalid_request") -> None:
        self.param = param[:200]
        super().__init__(400, code, f"{self.param}: {problem}")


def unsupported(param: str, advice: str = "Leave it out.") -> ParameterError:
    """The refusal of a parameter that would change the answer, and that we cannot honour."""
    return ParameterError(param, f"This model cannot honour it. {advice}", "unsupported_parameter")


def error_object(status: int, code: str | None, message: str | None, param: str | None = None) -> Json:
    """An error, under OpenAI's code where it has one for the case."""
    kind = "server_error" if status >= 500 else _ERROR_TYPES.get(status, "invalid_request_error")
    return {"message": message, "type": kind, "param": param, "code": _ERROR_CODES.get(code or "", code)}


def ending_error(ending: Ending) -> tuple[int, Json]:
    """The HTTP status and the error of a run that did not finish."""
    if ending.status == "cancelled":
        return 503, error_object(503, "cancelled", "The run was cancelled.")
    return ending.http_status, error_object(ending.http_status, ending.code, ending.message)


def refuse_others(given: Mapping[str, Any], known: Sequence[str], prefix: str = "") -> None:
    """Refuse the first parameter that is not `known`, unless it has no effect on the answer."""
    for name, value in given.items():
        if name not in known and name not in _IGNORED and value not in (None, [], _NEUTRAL.get(name)):
            raise unsupported(prefix + name)


def read_body(body: Json, kind: type[T]) -> T:
    """A request as its struct, whose fields are the parameters that we honour."""
    refuse_others(body, kind.__struct_fields__)  # type: ignore[attr-defined]
    try:
        return convert(body, kind)
    except ValidationError as error:
        raise _naming_the_parameter(str(error)) from None


def _naming_the_parameter(message: str) -> ParameterError:
    """msgspec says "Expected `int`, got `str` - at `$.seed`", or at the top "Object missing required field `model`"."""
    problem, has_path, path = message.rpartition(" - at `$.")
    if not has_path:
        return ParameterError(message.split("`")[-2], "It is required.")
    return ParameterError(path.rstrip("`"), f"{problem[:200]}.")
