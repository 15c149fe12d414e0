"""Resolves type annotations, and takes them apart."""

import dataclasses
import inspect
import operator
import sys
import types
import typing
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import msgspec
from typing_extensions import TypedDict, is_typeddict

from roundel.errors import UsageError
from roundel.tools.callables import enclosing_class


class Unwrapped(NamedTuple):
    """An annotation without the aliases, `Annotated` and `| None` around it."""

    kind: Any
    metadata: tuple[Any, ...] = ()
    is_optional: bool = False


def is_alias(annotation: Any) -> bool:
    """Whether a `type` statement made this, or its backport."""
    return type(annotation).__name__ == "TypeAliasType"


def is_subclass(annotation: Any, of: type | tuple[type, ...]) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, of)


def is_union(annotation: Any) -> bool:
    return typing.get_origin(annotation) in (typing.Union, types.UnionType)


def unwrapped(annotation: Any) -> Unwrapped:
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if is_alias(annotation):
        return unwrapped(annotation.__value__)
    if is_alias(origin):
        return unwrapped(origin.__value__[arguments])
    if origin is Annotated:
        inner = unwrapped(arguments[0])
        return inner._replace(metadata=(*inner.metadata, *arguments[1:]))
    if is_union(annotation) and len(arguments) == 2 and types.NoneType in arguments:
        [kind] = [each for each in arguments if each is not types.NoneType]
        return unwrapped(kind)._replace(is_optional=True)
    return Unwrapped(annotation)


class UnknownNameError(UsageError):
    """An annotation names something that is not defined, or not yet."""


def resolve(annotation: Any, function: Any, fallback: Mapping[str, Any]) -> Any:
    """An annotation of `function`, with the names in quotes looked up where it was defined. Raises `NameError`."""
    if annotation is inspect.Parameter.empty:
        return annotation
    module = getattr(function, "__globals__", None) or vars(sys.modules[function.__module__ or "builtins"])
    names = {name: value for name, value in fallback.items() if name not in module}
    path = (enclosing_class(function) or "").split(".")
    owner = module.get(path[0])
    for name in path[1:]:
        owner = getattr(owner, name, None)
    if isinstance(owner, type):  # its nested classes, but not a method that is named like a type
        names |= {name: value for name, value in vars(owner).items() if not hasattr(type(value), "__get__")}
    names |= {each.__name__: each for each in getattr(function, "__type_params__", ())}
    # `get_type_hints` resolves names at any depth, but only in an object's annotations.
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    return typing.get_type_hints(holder, module, names, include_extras=True)["it"]


def fields_of(kind: Any) -> dict[str, Any]:
    """The annotations of a class that is built from its fields. Empty for any other type."""
    if not isinstance(kind, type):
        return {}
    if hasattr(kind, "__pydantic_fields__"):
        return {
            name: Annotated[field.annotation, field, *field.metadata]
            for name, field in kind.__pydantic_fields__.items()
        }
    is_struct_or_named_tuple = hasattr(kind, "__struct_fields__") or hasattr(kind, "_fields")
    if dataclasses.is_dataclass(kind) or is_typeddict(kind) or is_struct_or_named_tuple:
        with suppress(NameError):  # pydantic may yet find the name, and otherwise reports it
            return typing.get_type_hints(kind, include_extras=True)
    return {}


def for_pydantic(annotation: Any, enclosing: tuple[Any, ...] = ()) -> Any:
    """The same type, with msgspec's structs and constraints and `typing.TypedDict` put in pydantic's terms."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is Annotated:
        return Annotated[for_pydantic(arguments[0], enclosing), *map(_constraint, arguments[1:])]
    if origin is Iterable and arguments:  # pydantic's is checked only as it is read, and can be read only once
        return for_pydantic(types.GenericAlias(list, arguments), enclosing)
    if origin is not None and origin is not typing.Literal:
        inner = tuple(for_pydantic(each, enclosing) for each in arguments)
        if all(map(operator.is_, inner, arguments)):
            return annotation
        if is_union(annotation):
            return typing.Union[inner]  # noqa: UP007
        if len(inner) == 1:
            return origin[inner[0]]
        return origin[inner]
    if not isinstance(annotation, type) or annotation in enclosing:
        return annotation
    if issubclass(annotation, msgspec.Struct):
        return _from_struct(annotation, (*enclosing, annotation))
    if typing.is_typeddict(annotation):
        required = annotation.__required_keys__  # type: ignore[attr-defined]
        return _typed_dict(annotation, fields_of(annotation), required, (*enclosing, annotation))
    return annotation


def _from_struct(struct: type[msgspec.Struct], enclosing: tuple[Any, ...]) -> Any:
    from pydantic import AfterValidator

    fields = msgspec.structs.fields(struct)
    names = {field.encode_name: field.name for field in fields}
    kinds = {field.encode_name: field.type for field in fields}
    required = {field.encode_name for field in fields if field.required}

    def build(values: dict[str, Any]) -> msgspec.Struct:
        return struct(**{names[name]: value for name, value in values.items()})

    return Annotated[_typed_dict(struct, kinds, required, enclosing), AfterValidator(build)]


def _typed_dict(like: type, kinds: Mapping[str, Any], required: Container[str], enclosing: tuple[Any, ...]) -> Any:
    fields = {}
    for name, kind in kinds.items():
        fields[name] = for_pydantic(kind, enclosing)
        if name not in required and typing.get_origin(kind) not in (typing.Required, typing.NotRequired):
            fields[name] = typing.NotRequired[fields[name]]
    made = TypedDict(like.__name__, fields)  # type: ignore[misc]
    made.__doc__ = like.__doc__
    return made


def _constraint(metadata: Any) -> Any:
    from pydantic import Field

    if not isinstance(metadata, msgspec.Meta):
        return metadata
    names = ("gt", "ge", "lt", "le", "multiple_of", "pattern", "min_length", "max_length", "description", "examples")
    return Field(**{name: getattr(metadata, name) for name in names if getattr(metadata, name) is not None})
