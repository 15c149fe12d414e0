"""Refuses a plain function as a step if it has a parameter that only a tool is given, such as a `ToolContext`."""

from collections.abc import Callable, Collection
from inspect import Parameter
from typing import Any

from roundel.errors import UsageError
from roundel.tools.annotations import is_subclass, resolve, unwrapped
from roundel.tools.callables import parameters_of
from roundel.tools.context import ToolContext
from roundel.tools.injection import need_of
from roundel.tools.signature import OWN_NAMES
from roundel.workflows.data import underlying


def refuse_host_parameters(target: Callable[..., Any], positional: int, named: Collection[str]) -> None:
    """Raise if a call with so many positional arguments, and these named ones, leaves such a parameter open."""
    function = underlying(target)
    annotated = getattr(function, "__annotations__", {}).keys() - {"return"}
    code = getattr(function, "__code__", None)
    is_plainly_filled = code and target is function and annotated <= {*code.co_varnames[:positional], *named}
    if not annotated or is_plainly_filled:
        return
    try:
        parameters = parameters_of(target).open
    except ValueError:  # it has no signature
        return
    for place, parameter in enumerate(parameters):
        is_given = parameter.name in named or (place < positional and parameter.kind is not Parameter.KEYWORD_ONLY)
        if not is_given and _is_for_the_host(parameter, function):
            raise UsageError(
                f"Step '{function.__name__}' is a plain function, so nothing fills in its parameter "
                f"'{parameter.name}'. Make it a tool, with @tool or flow.step(tool({function.__name__}), ...)."
            )


def _is_for_the_host(parameter: Parameter, function: Callable[..., Any]) -> bool:
    try:
        annotation = resolve(parameter.annotation, function, OWN_NAMES)
    except (NameError, AttributeError):  # a step's parameters need no types that can be looked up
        return False
    need = need_of(parameter.replace(annotation=annotation))
    if need and not need.is_caller:
        return True
    is_context = is_subclass(unwrapped(annotation).kind, ToolContext)
    return (need is not None or is_context) and parameter.default is Parameter.empty
