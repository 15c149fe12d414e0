"""Finds the markers by which other frameworks say "the program fills this parameter in", such as `Depends`.

Roundel does not fill those in. The model would, and could name another user, so such a tool is refused.
"""

import enum
import inspect
import re
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal

from roundel.content.caller import Caller
from roundel.tools.annotations import fields_of, is_alias, is_subclass
from roundel.tools.injection import FromHost

# By name, so that none of those frameworks is imported, and so that one's own marker is caught too.
_MARKER = re.compile(
    r"Depend|Inject|Provide|Autowire|Resolve|Security|Current[A-Z]|Context|^_?From[A-Z]|^(Header|Cookie)"
)
_DEFAULT = re.compile(r"_?(Depend(s|ant|ency\w*)|Inject(ed)?|Provide|Security|Header|Cookie|Current[A-Z]\w*)")
# The types by which frameworks hand a function its request. For an everyday name, the package counts too.
_CONTEXTS = re.compile(r"(Run|Tool|Callback|FunctionInvocation)Context(Wrapper)?|RunnableConfig|ToolRuntime")
_REQUESTS = re.compile(r"(fastmcp|litestar|llama_index|mcp|roundel|starlette)\..*\.(Request|Context|RequestContext)")


def marker_in(parameter: inspect.Parameter) -> str | None:
    """The name of a marker in a parameter's default or, at any depth, in its resolved annotation."""
    return _in_default(parameter.default) or _in_annotation(parameter.annotation, set())


def _in_default(default: Any) -> str | None:
    if isinstance(default, enum.Enum):
        return None
    return _matching_base(type(default), _DEFAULT.fullmatch)


def _in_annotation(annotation: Any, seen: set[int]) -> str | None:
    origin = typing.get_origin(annotation)
    parts = list(typing.get_args(annotation))
    if origin is Literal:
        return None
    if origin is Annotated:
        for metadata in parts[1:]:
            name = _in_metadata(metadata)
            if name:
                return name
        del parts[1:]
    elif origin is not None:
        parts.append(origin)
    elif id(annotation) not in seen:
        seen.add(id(annotation))
        if _is_context(annotation):
            return str(annotation.__name__)
        parts = [annotation.__value__] if is_alias(annotation) else list(fields_of(annotation).values())
        for field in getattr(annotation, "__dataclass_fields__", {}).values():
            name = _in_default(field.default)
            if name:
                return name
    for part in parts:
        name = _in_annotation(part, seen)
        if name:
            return name
    return None


def _in_metadata(metadata: Any) -> str | None:
    if metadata is FromHost:
        return "Injected"
    if inspect.isroutine(metadata):  # as in `Annotated[User, current_user]`
        return metadata.__name__
    if type(metadata).__name__ == "FieldInfo":
        return _in_default(metadata.default)
    kind = metadata if isinstance(metadata, type) else type(metadata)
    return _matching_base(kind, _MARKER.search)


def _is_context(kind: Any) -> bool:
    if not isinstance(kind, type):
        return False
    is_request = any(_REQUESTS.fullmatch(f"{base.__module__}.{base.__name__}") for base in kind.__mro__)
    return is_request or is_subclass(kind, Caller) or _matching_base(kind, _CONTEXTS.fullmatch) is not None


def _matching_base(kind: type, matches: Callable[[str], object]) -> str | None:
    """The first name among the class and its bases that matches."""
    return next((base.__name__ for base in kind.__mro__ if matches(base.__name__)), None)
