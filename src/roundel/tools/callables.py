"""Looks through partials, methods, decorators and callable objects."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from inspect import Parameter
from typing import Any, NamedTuple

from typing_extensions import Format

PARTIALS = (functools.partial, functools.partialmethod)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
# From Python 3.14, an annotation may name what does not exist without being in quotes.
_LAZILY: dict[str, Any] = {"annotation_format": Format.FORWARDREF} if sys.version_info >= (3, 14) else {}


class Parameters(NamedTuple):
    """The parameters that a call has to fill, and the values that the program has bound to the others."""

    open: list[Parameter]
    bound: dict[str, Any]


def layers_of(function: Any) -> list[Any]:
    """The callable, then what it calls in turn, down to the function or class that does the work."""
    layers = [function]
    inner = _inside(function)
    while inner is not None:
        layers.append(inner)
        inner = _inside(inner)
    return layers


def _inside(layer: Any) -> Any:
    if isinstance(layer, PARTIALS):
        return layer.func
    if inspect.ismethod(layer):
        return layer.__func__
    if isinstance(layer, type):
        return None
    if hasattr(layer, "__wrapped__"):
        return layer.__wrapped__
    if not inspect.isfunction(layer) and callable(layer) and not isinstance(layer.__call__, types.MethodWrapperType):
        return layer.__call__
    return None


def name_of(function: Any) -> str:
    if isinstance(function, PARTIALS) and not hasattr(function, "__name__"):
        return name_of(function.func)
    return getattr(function, "__name__", type(function).__name__)


def is_async(function: Any) -> bool:
    """Whether a call runs none of the program's code before it is awaited."""
    if isinstance(function, PARTIALS):
        return is_async(function.func)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def parameters_of(function: Any) -> Parameters:
    """A callable's parameters, through all its layers. Raises `ValueError` for a built-in that has no signature."""
    *wrappers, innermost = layers_of(function)
    parameters = _own_parameters(innermost)
    bound: dict[str, Any] = {}
    for layer in reversed(wrappers):
        if isinstance(layer, PARTIALS):
            parameters = _bind(parameters, layer.args, layer.keywords, bound)
        elif inspect.ismethod(layer):
            parameters = _bind(parameters, [layer.__self__], {}, bound)
        elif inspect.isfunction(layer) or hasattr(layer, "__signature__"):
            parameters = _through_wrapper(layer, parameters)
    return Parameters(parameters, bound)


def parameter_names(function: Any) -> list[str]:
    """The names of all the innermost function's parameters, including those that are already bound."""
    return [parameter.name for parameter in _own_parameters(layers_of(function)[-1])]


def _own_parameters(function: Any) -> list[Parameter]:
    return list(inspect.signature(function, follow_wrapped=False, **_LAZILY).parameters.values())


def _bind(
    parameters: list[Parameter], args: Sequence[Any], keywords: Mapping[str, Any], bound: dict[str, Any]
) -> list[Parameter]:
    names = [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL]
    values = dict(zip(names, args, strict=False)) | dict(keywords)
    bound.update(values)
    return [parameter for parameter in parameters if parameter.name not in values]


def _through_wrapper(wrapper: Any, wrapped: list[Parameter]) -> list[Parameter]:
    """The parameters of a decorated function: the wrapped one's if the wrapper passes them on, and else its own."""
    own = _own_parameters(wrapper)
    kinds = {parameter.kind for parameter in own}
    if hasattr(wrapper, "__signature__"):
        return own
    if Parameter.VAR_KEYWORD in kinds:
        return wrapped
    if Parameter.VAR_POSITIONAL in kinds:
        return [each.replace(kind=each.POSITIONAL_ONLY) if each.kind in _POSITIONAL else each for each in wrapped]
    return own


def with_arguments(
    function: Callable[..., Any], by_position: Sequence[Parameter], arguments: Mapping[str, Any]
) -> Callable[[], Any]:
    """A call that passes the `by_position` parameters by position, and the other arguments by name."""
    keywords = dict(arguments)
    args = []
    for parameter in by_position:
        if parameter.default is parameter.empty:
            args.append(keywords.pop(parameter.name))
        else:
            args.append(keywords.pop(parameter.name, parameter.default))
    return functools.partial(function, *args, **keywords)


def enclosing_class(function: Any) -> str | None:
    """The qualified name of the class in whose body a function was defined."""
    owner: str = getattr(function, "__qualname__", "").rpartition(".")[0]
    if not owner or owner.endswith("<locals>") or isinstance(function, type):
        return None
    return owner


def held_by(function: Any) -> Iterator[object]:
    """What a callable has bound or closed over, and the attributes of those objects."""
    seen = set()
    unvisited = [function]
    while unvisited:
        value = unvisited.pop()
        if id(value) in seen or isinstance(value, type | types.ModuleType):
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, functools.partial):
            unvisited += [value.func, *value.args, *value.keywords.values()]
        elif inspect.ismethod(value):
            unvisited += [value.__func__, value.__self__]
        elif inspect.isfunction(value):
            unvisited += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # a variable that has no value yet
                    unvisited.append(cell.cell_contents)
        else:
            attributes = getattr(value, "__dict__", {})
            yield from attributes.values()
            if "__wrapped__" in attributes:
                unvisited.append(attributes["__wrapped__"])
