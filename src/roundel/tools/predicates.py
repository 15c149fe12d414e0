"""Approval predicates: whether one fits its tool, and what it says of a call."""

import difflib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from roundel.errors import UsageError
from roundel.tools.callables import parameters_of, with_arguments
from roundel.tools.sync_calls import call_back


def check_predicate(tool: str, predicate: Callable[..., Any], names: Collection[str]) -> None:
    """Raise unless the predicate takes only what the tool has. One that tests the wrong thing would never ask."""
    try:
        parameters = parameters_of(predicate).open
    except ValueError:
        raise _misfit(tool, "does not say what it takes", names) from None
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
    taken = {each.name for each in named if each.name in names}
    others = [name for name in names if name not in taken]
    for parameter in named:
        if parameter.name in taken:
            continue
        # A default is the predicate's own setting, as in `limit=limit`, unless it looks like a misspelt argument.
        is_setting = parameter.default is not parameter.empty and (taken or takes_all or not names)
        if not is_setting or _resembles(parameter.name, others):
            raise _misfit(tool, f"takes '{parameter.name}', which the tool does not", names)
    if parameters and not named and not takes_all:
        raise _misfit(tool, "has no named parameter", names)


def _resembles(name: str, others: Sequence[str]) -> bool:
    """Whether it is one of the others, misspelt or shortened."""
    is_shortened = any(other.startswith(name) for other in others)
    return is_shortened or bool(difflib.get_close_matches(name, others, cutoff=0.8))


def _misfit(tool: str, problem: str, names: Collection[str]) -> UsageError:
    return UsageError(
        f"The approval predicate of tool '{tool}' {problem}. Name its parameters after the tool's "
        f"({', '.join(names) or 'it has none'}), or write `lambda **arguments: ...` to get them all as a dict."
    )


async def ask_predicate(predicate: Callable[..., Any], arguments: Mapping[str, Any], hidden: Mapping[str, Any]) -> Any:
    """Call a predicate. Its `**arguments` get the model's arguments, and it gets a `hidden` one only by name."""
    parameters = parameters_of(predicate).open
    known = {**arguments, **hidden}
    given = {each.name: known[each.name] for each in parameters if each.name in known}
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        given = {**arguments, **given}
    by_position = [each for each in parameters if each.kind is each.POSITIONAL_ONLY]
    return await call_back(with_arguments(predicate, by_position, given))
