"""Steps' inputs and results as JSON. Nothing is pickled, and a stored result never names the type that it becomes."""

import functools
import hashlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, get_type_hints

from msgspec import json
from pydantic import ConfigDict, PydanticSchemaGenerationError, PydanticUserError, TypeAdapter
from pydantic_core import to_jsonable_python

from roundel.errors import UsageError

_LOSSLESS = ConfigDict(ser_json_inf_nan="strings", ser_json_bytes="base64", val_json_bytes="base64")
# In a fixed order, so that a set has the same digest in every process.
_encode_inputs = json.Encoder(enc_hook=to_jsonable_python, order="deterministic").encode


class Codec(NamedTuple):
    """Writes and reads one type. The value travels alone in a list, which lets one setting cover any type."""

    encode: Callable[[tuple[Any]], bytes]
    decode: Callable[[bytes], tuple[Any]]


@functools.lru_cache(maxsize=1024)
def codec_for(kind: Any) -> Codec:
    """The codec of a type that pydantic or msgspec knows."""
    boxed = tuple[kind]
    try:
        adapter = TypeAdapter(boxed, config=_LOSSLESS)
        adapter.rebuild()
    except PydanticSchemaGenerationError:
        return Codec(json.encode, json.Decoder(boxed).decode)
    except (NameError, PydanticUserError) as error:
        raise UsageError(f"A step cannot return {kind!r}: {error}") from error
    write = functools.partial(adapter.serializer.to_json, by_alias=True, round_trip=True, warnings=False)
    return Codec(write, adapter.validator.validate_json)


def result_codec(function: Callable[..., Any]) -> Codec:
    """The codec of a function's return annotation. Without one, the result is plain JSON data."""
    kind = getattr(function, "__annotations__", {}).get("return", Any)
    return codec_for(_evaluated(kind, function.__module__) if type(kind) is str else kind)


@functools.lru_cache(maxsize=1024)
def _evaluated(annotation: str, module: str) -> Any:
    holder = type("Holder", (), {"__annotations__": {"return": annotation}})
    try:
        return get_type_hints(holder, {}, vars(sys.modules[module]), include_extras=True)["return"]
    except NameError as error:
        raise UsageError(f"A step returns {annotation!r}, which is not at the top level of {module}.") from error


def underlying(function: Any) -> Any:
    """The function that gives a callable its name and its annotations."""
    while type(function) is functools.partial:
        function = function.func
    return function if inspect.isroutine(function) or inspect.isclass(function) else type(function).__call__


def digest(step: str, inputs: object) -> str:
    """What tells this use of a step from uses with other inputs."""
    try:
        return hashlib.sha256(_encode_inputs((step, inputs))).hexdigest()[:24]
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The arguments of step '{step}' must be plain data: {error}. "
            "Give it a client or a connection with functools.partial, a closure or a bound method."
        ) from error
