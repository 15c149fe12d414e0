"""Takes type annotations apart."""

import types
import typing
from typing import Annotated, Any, NamedTuple


class Unwrapped(NamedTuple):
    """An annotation without the aliases, `Annotated` and `| None` around it."""

    kind: Any
    metadata: tuple[Any, ...] = ()
    is_optional: bool = False


def is_alias(annotation: Any) -> bool:
    """Whether a `type` statement made this, or its backport."""
    return type(annotation).__name__ == "TypeAliasType"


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
