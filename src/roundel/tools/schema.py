"""Reads a function's parameters as a JSON Schema and a validator, once per definition."""

import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from roundel.errors import UsageError
from roundel.tools.context import ToolContext
from roundel.tools.injection import Need, need_of

if TYPE_CHECKING:
    from pydantic import TypeAdapter


class Signature(NamedTuple):
    """What a function takes. `context` names its `ToolContext` parameter."""

    description: str
    schema: dict[str, Any]
    adapter: "TypeAdapter[dict[str, Any]]"
    context: str | None
    needs: tuple[Need, ...]


class _Definition(NamedTuple):
    code: types.CodeType  # held so that its id stays unique
    fingerprint: object
    signature: Signature | None  # None once the definition is known to vary


_MAX_DEFINITIONS = 4096
_definitions: dict[tuple[int, bool, object], _Definition] = {}


def signature_of(function: Callable[..., Any]) -> Signature:
    """Closures made by one `def` share a signature, unless their types, defaults or docstrings differ."""
    source, bound = function, None
    if isinstance(function, functools.partial):
        source, bound = function.func, (len(function.args), *function.keywords)
    plain = inspect.unwrap(getattr(source, "__func__", source))
    if type(plain) is not types.FunctionType or hasattr(source, "__signature__"):
        return _read(function)
    try:
        defaults = (plain.__defaults__, plain.__kwdefaults__)
        fingerprint = (id(plain.__globals__), source.__doc__, _fingerprint((plain.__annotations__, defaults)))
    except _CapturedError:
        return _read(function)
    key = (id(plain.__code__), inspect.ismethod(source), bound)
    known = _definitions.get(key)
    if known and known.signature and known.fingerprint == fingerprint:
        return known.signature
    signature = _read(function)
    if known:  # it varies by caller, so what it holds may be one tenant's
        _definitions[key] = _Definition(plain.__code__, None, None)
    elif len(_definitions) < _MAX_DEFINITIONS:
        _definitions[key] = _Definition(plain.__code__, fingerprint, signature)
    return signature


class _CapturedError(Exception):
    """An annotation or a default is an object that was made at run time."""


def _fingerprint(value: Any) -> object:
    kind = type(value)
    if kind in (str, int, float, bool, bytes, types.NoneType, types.EllipsisType):
        return (kind, value)
    if kind is tuple or kind is list:
        return (kind, *map(_fingerprint, value))
    if kind is dict:
        return (*value, *map(_fingerprint, value.values()))
    if origin := typing.get_origin(value):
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


def _read(function: Callable[..., Any]) -> Signature:
    import docstring_parser
    from pydantic import ConfigDict, PydanticUserError, TypeAdapter, with_config
    from typing_extensions import TypedDict

    source = function.func if isinstance(function, functools.partial) else function
    name = getattr(source, "__name__", type(source).__name__)
    doc = docstring_parser.parse(inspect.getdoc(source) or "")
    described = {param.arg_name: param.description for param in doc.params}
    # What a partial has bound is the program's choice, such as a tenant: the model must not be able to replace it.
    bound = function.keywords if isinstance(function, functools.partial) else {}
    fields, context, needs = {}, None, []
    try:
        parameters = inspect.signature(function, eval_str=True).parameters.values()
        is_typed = any(parameter.annotation is not parameter.empty for parameter in parameters)
        for parameter in parameters:
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise UsageError(f"Tool '{name}' has the parameter '{parameter}'. Tools take only named parameters.")
            if parameter.annotation in (ToolContext, ToolContext | None):
                context = parameter.name
            elif parameter.name in bound:
                continue
            elif need := need_of(parameter):
                needs.append(need)
            elif not _is_captured(parameter, is_typed):
                fields[parameter.name] = _field(parameter, described.get(parameter.name))
        arguments = with_config(ConfigDict(extra="forbid"))(TypedDict("Arguments", fields))  # type: ignore[operator]
        adapter = TypeAdapter(arguments)
        schema = adapter.json_schema()
    except (NameError, PydanticUserError) as error:
        raise UsageError(
            f"The parameters of tool '{name}' cannot be described to a model: {error}. "
            "Use types that pydantic knows, defined at the top level of a module."
        ) from error
    for titled in (schema, *schema["properties"].values()):
        titled.pop("title", None)
    return Signature((doc.description or "").strip(), schema, adapter, context, tuple(needs))


def _is_captured(parameter: inspect.Parameter, is_typed: bool) -> bool:
    """`tenant=tenant` binds a value to a function, and the model must neither read nor replace it.

    Only where nothing is annotated does a bare number or string count as an ordinary default.
    """
    from pydantic.fields import FieldInfo

    default = parameter.default
    if parameter.annotation is not parameter.empty or default is parameter.empty or isinstance(default, FieldInfo):
        return False
    return is_typed or not isinstance(default, str | int | float | None)


def _field(parameter: inspect.Parameter, description: str | None) -> Any:
    from pydantic import Field
    from pydantic.fields import FieldInfo

    kind = Any if parameter.annotation is parameter.empty else parameter.annotation
    if description:
        kind = Annotated[kind, Field(description=description)]
    if parameter.default is parameter.empty:
        return kind
    field = parameter.default if isinstance(parameter.default, FieldInfo) else Field(parameter.default)
    return Annotated[kind, field, []]  # unhashable, which keeps a captured default out of typing's own cache
