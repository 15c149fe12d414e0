"""A digest of a target or an evaluator, so that a result is never reused after either has changed.

It follows code, and the values that the code holds or names. When in doubt it gives a new digest, which costs only a
rerun.
"""

import asyncio
import copyreg
import dis
import hashlib
import logging
import os
import sys
import sysconfig
import threading
import types
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from roundel.chat.client import ChatClient, DelegatingChatClient
from roundel.tools.tool import FunctionTool

_MOST_VALUES = 1_000_000
_BYTES_PER_VALUE = 64  # so that a model's weights count as too much
_SCALARS = (str, bytes, int, float, bool, complex, type(None))
# They hold the state of the process, and nothing that shapes an answer.
_MACHINERY = (logging.Logger, asyncio.AbstractEventLoop, asyncio.Future, threading.Thread, Executor, type(os.environ))
_CLASS_DATA = {"__doc__", "__annotations__", "__pydantic_fields__", "__struct_defaults__"}
_READS = {"read", "read_text", "read_bytes", "readlines", "load", "safe_load"}
_LIBRARIES = (sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parents[1]) + os.sep)


class Fingerprint:
    """Two digests of an object: `state` of its code and values, and `files` of the files that its code names and reads.

    `unseen` is set if the object can change while both digests stay the same, and says why.
    """

    def __init__(self, root: object) -> None:
        self.unseen: str | None = None
        self._files = hashlib.sha256()
        self._state = hashlib.sha256()
        try:
            self._follow(root)
        except Exception as error:  # a lazy proxy runs its own code as soon as it is looked at
            self.unseen = f"looking into it raised {type(error).__name__}"
        self.state = self._state.hexdigest()
        self.files = self._files.hexdigest()

    def _follow(self, root: object) -> None:
        state = self._state
        stack = [root]
        left = _MOST_VALUES
        seen: dict[int, tuple[int, object]] = {}  # holds each object, so that its id is not given to another
        while stack:
            value = stack.pop()
            left -= 1
            if type(value) is str or type(value) is bytes:
                left -= len(value) // _BYTES_PER_VALUE
            if left < 0:
                self.unseen = "it holds too much data to compare"
                return
            if type(value) in _SCALARS:
                state.update(f"{value!a},".encode())
            elif id(value) in seen:
                number, _ = seen[id(value)]
                state.update(b"@%d," % number)
            else:
                if type(value) is not tuple:  # whether equal tuples are one object is up to the compiler
                    seen[id(value)] = (len(seen), value)
                parts = list(self._parts(value))
                state.update(f"{type(value).__qualname__}({len(parts)}".encode())
                stack += parts

    def _parts(self, value: Any) -> Iterable[object]:
        """The values that this one is made of."""
        kind = type(value)
        if kind in (list, tuple):
            return list(value)
        if kind in (dict, types.MappingProxyType):
            return list(value.items())
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.CodeType:
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable]
        if kind is types.MethodType:
            return [value.__func__, value.__self__]
        if isinstance(value, staticmethod | classmethod | property | cached_property):
            return [getattr(value, name, None) for name in ("__func__", "fget", "func")]
        if isinstance(value, types.ModuleType):
            if is_library(value.__name__):
                return [value.__name__, _library_digest(value.__name__)]
            return _members(value)
        if isinstance(value, type):
            if is_library(value.__module__):
                return [value.__qualname__, _library_digest(value.__module__)]
            return [value.__qualname__, value.__bases__, *_members(value)]
        if isinstance(value, _MACHINERY):
            return []
        return [kind, *self._instance(value)]

    def _instance(self, value: Any) -> list[object]:
        """An object's state: what shapes its answers if it is Roundel's, and otherwise what pickle would keep."""
        module = type(value).__module__
        if module.startswith("roundel.remote."):
            self.unseen = "a remote agent can change while nothing changes here"
            return [getattr(value, name, None) for name in ("url", "_headers", "tools")]
        if module.startswith("roundel."):
            if isinstance(value, FunctionTool):
                return [value.spec, value.function, value.approval, value.timeout]
            if isinstance(value, ChatClient) and not isinstance(value, DelegatingChatClient) and value.info.variant:
                return [value.info]
            if getattr(value, "cache_key", None) is not None:
                return [value.cache_key]
        try:
            reduce = copyreg.dispatch_table.get(type(value))
            reduced: Any = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:  # a lock, a socket, a connection: anything that cannot be copied
            return [getattr(value, "__dict__", None)]
        if isinstance(reduced, str):
            return [reduced, getattr(value, "__wrapped__", None)]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]

    def _function(self, function: types.FunctionType) -> list[object]:
        """A function's code, and the values, files and environment variables that it refers to."""
        held = held_by(function)
        parts = [function.__code__, function.__defaults__, function.__kwdefaults__, *held]
        module = function.__globals__.get("__name__", "")
        if is_library(module):
            return [*parts, _library_digest(module)]
        codes = list(_codes(function.__code__))
        instructions = [op for code in codes for op in dis.get_instructions(code)]
        names = dict.fromkeys(op.argval for op in instructions if op.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        named = [function.__globals__.get(name) for name in names]
        for op in instructions:
            if op.opname == "IMPORT_NAME" and not is_library(op.argval.partition(".")[0]):
                self.unseen = f"{function.__qualname__} imports your own code only when it runs"
        constants = [constant for code in codes for constant in code.co_consts]
        strings = [each for each in (*constants, *named, *held) if isinstance(each, str | Path)]
        used = {name for code in codes for name in code.co_names}
        if used & _READS:
            for path in filter(os.path.isfile, strings):
                self._files.update(_file_digest(path).encode())
        if used & {"environ", "getenv"}:
            parts += [os.environ.get(str(variable)) for variable in strings]
        return [*parts, *named]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def held_by(function: types.FunctionType) -> list[object]:
    """The values in a function's closure."""
    return [_content(cell) for cell in function.__closure__ or ()]


def _content(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None


def _members(owner: object) -> list[object]:
    return [
        (name, member)
        for name, member in vars(owner).items()
        if not name.startswith("__") or name in _CLASS_DATA or isinstance(member, types.FunctionType)
    ]


def _file(module: str) -> str | None:
    if module in sys.modules:
        return getattr(sys.modules[module], "__file__", None)
    if not module.isidentifier():
        return None
    spec = find_spec(module)
    return spec.origin if spec else None


def is_library(module: str) -> bool:
    """Whether a module is Python's, Roundel's or installed, and not the user's own."""
    file = _file(module)
    if file in (None, "built-in", "frozen"):
        return module.partition(".")[0] in sys.stdlib_module_names
    return str(file).startswith(_LIBRARIES) or "site-packages" in str(file) or "dist-packages" in str(file)


def _library_digest(module: str) -> str:
    """A digest of all of a library's code, since your own package may be installed like any other."""
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names:
        return sys.version
    return _package_digest(_file(top) or _file(module) or "")


@cache  # a running process keeps the code that it loaded
def _package_digest(file: str) -> str:
    paths = [Path(file)]
    if file.endswith("__init__.py"):
        paths = sorted(Path(file).parent.rglob("*.py"))
    return hashlib.sha256("".join(map(_file_digest, paths)).encode()).hexdigest()


def _file_digest(path: str | Path) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""
