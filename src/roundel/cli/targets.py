"""Finds the object that `module:object` names, and the store that `--store` does."""

import inspect
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from roundel.errors import UsageError
from roundel.hosting import Host
from roundel.sessions.store import SessionStore
from roundel.stores import SqliteStore, store_from_url
from roundel.stores.sql import SqlStore

DEFAULT_STORE: str = inspect.signature(Host).parameters["store"].default
Store = Annotated[
    str, Option(envvar="ROUNDEL_STORE", help="A store's URL, or module:object for a Host or a SessionStore.")
]


@asynccontextmanager
async def opened_store(source: str) -> AsyncIterator[SessionStore]:
    """The store that `--store` names. It is neither created nor migrated."""
    store = _find_store(source)
    try:
        if isinstance(store, SqlStore):
            await store.refuse_earlier_format()
        await store.open()
        yield store
    finally:
        await store.aclose()


def _find_store(source: str) -> SessionStore:
    if ":" not in source:
        raise UsageError(f"--store takes a URL, such as sqlite:///{source}, or module:object.")
    found: Host | SessionStore = store_from_url(source) if "://" in source else load(source, Host, SessionStore)
    store = found.store if isinstance(found, Host) else found
    if isinstance(store, SqliteStore) and not os.path.exists(store.path):  # opening it would make an empty one
        raise UsageError(f"There is no store at {store.path}. Name yours with --store.")
    return store


def load(target: str, *kinds: type) -> Any:
    """Import `module:object` or `file.py:object` from the current folder. It must be of one of the `kinds`."""
    source, _, name = target.rpartition(":")
    if not source or not name or "://" in target:
        raise UsageError(f"{target!r} does not name an object. Write module:object, such as desk:host.")
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{target!r} is not module:object. If it is a URL, begin it with http://.")
    module = _import(source)
    wanted = " or ".join(kind.__name__ for kind in kinds)
    others = [
        f"{source}:{key}"
        for key, value in vars(module).items()
        if not _is_imported_code(value, module.__name__) and isinstance(value, kinds)
    ]
    hint = f"Did you mean {' or '.join(others)}?" if others else f"It defines no {wanted}."
    found = module
    for part in name.split("."):
        if not hasattr(found, part):
            raise UsageError(f"{source} has nothing named {name!r}. {hint}")
        found = getattr(found, part)
    if not isinstance(found, kinds):
        problem = f"{target} is of type {type(found).__name__}. This command takes: {wanted}."
        if others:
            problem += f" {hint}"
        raise UsageError(problem)
    return found


def _is_imported_code(value: object, module: str) -> bool:
    return (inspect.isclass(value) or inspect.isroutine(value)) and getattr(value, "__module__", None) != module


def _import(source: str) -> Any:
    folder = Path()
    module = source
    if source.endswith(".py"):
        file = Path(source)
        if not file.is_file():
            raise UsageError(f"There is no file {source}.")
        folder = file.parent
        module = file.stem
    if module.startswith("."):
        raise UsageError(
            f"{source!r} is not a module's name. Write it as you would after `import`, or name a .py file."
        )
    sys.path.insert(0, os.path.abspath(folder))
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            raise UsageError(
                f"There is no module {module!r} in {os.getcwd()} or among the installed packages."
            ) from error
        raise UsageError(f"{source} imports {error.name}, which is not installed.") from error
