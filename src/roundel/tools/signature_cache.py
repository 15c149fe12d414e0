"""Keeps what was read of a function, once per definition, since a host may build its tools for each request."""

import dataclasses
import inspect
import sys
import types
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

from roundel.tools.callables import PARTIALS, layers_of
from roundel.tools.signature import Signature, read_signature


class _Definition(NamedTuple):
    code: list[types.CodeType]  # held so that the ids in its key stay unique
    fingerprint: object
    signature: Signature | None  # None once the definition is known to vary


_MAX_DEFINITIONS = 4096
_definitions: dict[object, _Definition] = {}


def signature_of(function: Callable[..., Any]) -> Signature:
    """Closures made by one `def` share a signature, unless their types, defaults or docstrings differ."""
    layers = layers_of(function)
    try:
        fingerprint = list(map(_layer_fingerprint, layers))
    except (_CapturedError, NameError):  # from Python 3.14, an annotation is evaluated when it is first read
        return read_signature(function)
    key = tuple(map(_layer_key, layers))
    known = _definitions.get(key)
    if known and known.signature and known.fingerprint == fingerprint:
        return known.signature
    signature = read_signature(function)
    code = [layer.__code__ for layer in layers if inspect.isfunction(layer)]
    if known:  # it varies by caller, so what it holds may be one tenant's
        _definitions[key] = _Definition(code, None, None)
    elif len(_definitions) < _MAX_DEFINITIONS:
        _definitions[key] = _Definition(code, fingerprint, signature)
    return signature


def _layer_key(layer: Any) -> object:
    if inspect.isfunction(layer):
        return id(layer.__code__)
    if isinstance(layer, PARTIALS):
        return (len(layer.args), *layer.keywords)
    return id(type(layer))


def _layer_fingerprint(layer: Any) -> object:
    if isinstance(layer, type) or inspect.isbuiltin(layer) or hasattr(layer, "__signature__"):
        raise _CapturedError
    if inspect.isfunction(layer):
        declared = (layer.__annotations__, layer.__defaults__, layer.__kwdefaults__)
        return (id(layer.__globals__), layer.__doc__, _fingerprint(declared))
    if inspect.ismethod(layer):
        return None
    if inspect.isroutine(layer) and not isinstance(layer, PARTIALS) and not hasattr(layer, "__wrapped__"):
        raise _CapturedError
    return (type(layer).__qualname__, layer.__doc__)


class _CapturedError(Exception):
    """An annotation or a default is an object that was made at run time."""


def _fingerprint(value: Any) -> object:
    """Something that is equal for equal annotations or defaults. Raises `_CapturedError` where that is not sure."""
    kind = type(value)
    if kind in (str, int, float, bool, bytes, types.NoneType, types.EllipsisType):
        return (kind, value)
    if kind is tuple or kind is list:
        return (kind, *map(_fingerprint, value))
    if kind is dict:
        return (*value, *map(_fingerprint, value.values()))
    origin = typing.get_origin(value)
    if origin:
        return (_fingerprint(origin), *map(_fingerprint, typing.get_args(value)))
    home = sys.modules.get(getattr(value, "__module__", ""))
    if value is types.NoneType or getattr(home, getattr(value, "__name__", ""), None) is value:
        return id(value)
    if kind.__module__ == "pydantic.fields" and hasattr(value, "asdict"):
        described = value.asdict()
        settings = {name: each for name, each in described["attributes"].items() if each is not None}
        return _fingerprint((described["metadata"], settings))
    if kind.__module__ == "annotated_types" and dataclasses.is_dataclass(value):
        return (kind, _fingerprint(dataclasses.astuple(value)))  # type: ignore[arg-type]
    if kind.__name__ == "PydanticUndefinedType" or value is types.UnionType:
        return id(value)
    raise _CapturedError
