"""Looks through partials, methods, decorators and callable objects."""

import functools
import inspect
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any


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
