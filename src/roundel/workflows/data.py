"""Steps' inputs and results as JSON. Nothing is pickled, and a stored result never names the type that it becomes."""

import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple, TypeVar, get_args, get_type_hints

from msgspec import json, structs
from pydantic import ConfigDict, PydanticSchemaGenerationError, PydanticUserError, TypeAdapter
from pydantic_core import to_jsonable_python

from roundel.errors import UsageError
from roundel.tools.context import Later
from roundel.workflows.values import deep_copy, difference, reproducible

T = TypeVar("T")
_LOSSLESS = ConfigDict(ser_json_inf_nan="strings", ser_json_bytes="base64", val_json_bytes="base64")
# In a fixed order, so that a set has the same digest in every process.
_encode_inputs = json.Encoder(enc_hook=to_jsonable_python, order="deterministic").encode
_NOT_PLAIN = (TypeError, ValueError, RecursionError)
_MASKED = b'"**********"'  # how pydantic writes a SecretStr


class Codec(NamedTuple):
    """Writes and reads one type. The value travels alone in a list, which lets one setting cover any type."""

    encode: Callable[[tuple[Any]], bytes]
    decode: Callable[[bytes], tuple[Any]]
    encode_by_name: Callable[[tuple[Any]], bytes] | None = None

    def store(self, value: Any) -> tuple[bytes, Any]:
        """A result's JSON, and the value that it is read as. Raises `UsageError` if that is not the same value."""
        try:
            return self._checked(value, self.encode)
        except UsageError:
            if self.encode_by_name is None:
                raise
        return self._checked(value, self.encode_by_name)  # a model may write an alias that it does not read

    def _checked(self, value: Any, encode: Callable[[tuple[Any]], bytes]) -> tuple[bytes, Any]:
        try:
            data = encode((value,))
            (restored,) = self.decode(data)
        except (TypeError, ValueError) as error:
            raise UsageError(f"Its result must be plain data that fits its return annotation: {error}") from error
        problem = describe_loss(value, restored, data, "result")
        if problem:
            raise UsageError(problem)
        return data, restored


def describe_loss(original: Any, restored: Any, data: bytes, what: str) -> str | None:
    """What a step's `what` lost on its way through the JSON `data`, and how to avoid that. None if nothing."""
    if _MASKED in data and restored != original:
        return f"Its {what} holds a secret, which would be stored and read back as asterisks."
    found = difference(original, restored)
    if found:
        return (
            f"Its {what} is stored as JSON, and {what}{found}. Annotate the exact class, and keep data in ordinary "
            "fields with exact types: not private, excluded or init=False ones."
        )
    return None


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
    write = functools.partial(adapter.serializer.to_json, round_trip=True, warnings=False)
    read = functools.partial(adapter.validator.validate_json, by_alias=True, by_name=True)
    return Codec(functools.partial(write, by_alias=True), read, functools.partial(write, by_alias=False))


def result_codec(function: Callable[..., Any]) -> Codec:
    """The codec of a function's return annotation. Without one, the result is plain JSON data."""
    kind = getattr(function, "__annotations__", {}).get("return", Any)
    if type(kind) is str:
        kind = _evaluated(kind, function.__module__)
    if kind is Later or Later in get_args(kind):  # a result that comes later can be anything
        return codec_for(Any)
    return codec_for(kind)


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
    if inspect.isroutine(function) or inspect.isclass(function):
        return function
    return type(function).__call__


def digest(step: str, inputs: object) -> str:
    """What tells this use of a step from uses with other inputs."""
    try:
        return hashlib.sha256(_inputs_as_json((step, inputs))).hexdigest()[:24]
    except _NOT_PLAIN as error:
        raise _not_plain(step, error) from error


def _inputs_as_json(inputs: object) -> bytes:
    try:
        return _encode_inputs(inputs)
    except TypeError:  # msgspec cannot order a dict whose keys are not text, or a set of mixed types
        return _encode_inputs(to_jsonable_python(inputs, fallback=structs.asdict))


def arguments_digest(step: str, arguments: object, lasting_ids: Container[str]) -> str:
    """The `digest` of a function's arguments. Only the messages in `lasting_ids` keep their ids on a resume."""
    try:
        inputs = reproducible(arguments, lasting_ids)
    except _NOT_PLAIN as error:
        raise _not_plain(step, error) from error
    return digest(step, inputs)


def own_copy(step: str, arguments: T, immutable: Iterable[object]) -> T:
    """A copy of the arguments, for the step to have.

    A finished step does not run again on a resume, so its caller must never see a change that it made to them.
    """
    try:
        copied: T = deep_copy(arguments, {id(each): each for each in immutable})
    except _NOT_PLAIN as error:
        raise _not_plain(step, error) from error
    return copied


def as_json_arguments(step: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """A tool's arguments as a model would send them."""
    try:
        plain: dict[str, Any] = to_jsonable_python(reproducible(arguments))
    except _NOT_PLAIN as error:
        raise _not_plain(step, error) from error
    return plain


def _not_plain(step: str, error: Exception) -> UsageError:
    return UsageError(
        f"The arguments of step '{step}' must be plain data: {error}. "
        "Give it a client or a connection with functools.partial, a closure or a bound method."
    )
