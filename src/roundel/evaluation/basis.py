"""What a verdict rests on: how its check is set up, and the fields of the case that the check read.

Reports keep digests of both, so that a comparison can tell a changed answer from a changed question.
"""

import hashlib
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import json, structs

from roundel.agents.chat_agent import ChatAgent
from roundel.chat.client import ChatClient
from roundel.evaluation.cases import SCORED_FIELDS, Case, without_ids
from roundel.evaluation.checks import Evaluator, Schema
from roundel.evaluation.fingerprint import Fingerprint, held_by, is_library
from roundel.evaluation.function_check import Check

_DIGEST_LENGTH = 16


class _Definition(Fingerprint):
    """The user's own code and values. Libraries count by name alone, so that a baseline outlasts an upgrade."""

    def _parts(self, value: Any) -> Iterable[object]:
        if isinstance(value, ChatClient):
            agent = value.get_service(ChatAgent)
            if agent is None:
                return [value.info.model]
            return [agent.instructions, agent.client]
        if type(value) is Schema:
            return [value.name, value.settings]
        if type(value) is Check:  # without what it has worked out from the function, which an upgrade may change
            return [value.name, value.function, value.at_least]
        if isinstance(value, Evaluator):
            return [type(value), dict(sorted(vars(value).items()))]
        if isinstance(value, types.ModuleType) and is_library(value.__name__):
            return [value.__name__]
        if isinstance(value, type) and is_library(value.__module__):
            return [value.__qualname__]
        if isinstance(value, types.FunctionType) and is_library(value.__globals__.get("__name__", "")):
            return [value.__qualname__, *held_by(value)]
        return super()._parts(value)

    def _instance(self, value: Any) -> list[object]:
        module = type(value).__module__
        if is_library(module) and module.partition(".")[0] not in sys.stdlib_module_names:
            # Its plain settings, such as a threshold, and not its connections or weights.
            return [
                (name, setting)
                for name, setting in getattr(value, "__dict__", {}).items()
                if not name.startswith("_") and isinstance(setting, str | int | float)
            ]
        return super()._instance(value)


def definition_of(value: object) -> str:
    """A digest of an evaluator's settings and code, or of a value that is not JSON."""
    definition = _Definition(value)
    return _digest([definition.state, definition.files])


def field_digests(case: Case) -> dict[str, str]:
    """A digest of each field that the case has, and of each entry in its metadata."""
    values = {"input": without_ids(case.input)}
    values |= {name: getattr(case, name) for name in SCORED_FIELDS}
    values |= {_metadata_field(name): value for name, value in case.metadata.items()}
    return {name: _digest(value) for name, value in values.items() if value is not None}


def _digest(value: object) -> str:
    try:
        return hashlib.sha256(json.encode(value, order="deterministic")).hexdigest()[:_DIGEST_LENGTH]
    except (TypeError, ValueError):
        return definition_of(value)


def _metadata_field(name: object) -> str:
    return f"metadata.{name!a}"


def watched(case: Case, reads: set[str]) -> Case:
    """A copy of the case that adds to `reads` each entry of its metadata that is read."""
    if not case.metadata:
        return case
    if type(case.metadata) is not dict:  # a mapping of the user's own cannot be stood in for
        reads.update(map(_metadata_field, case.metadata))
        return case
    metadata = _WatchedMetadata(case.metadata)
    metadata.reads = reads
    return structs.replace(case, metadata=metadata)


class _WatchedMetadata(dict[str, Any]):
    """Records which keys are read. That is the only way to tell a column that a check uses from a column of notes."""

    reads: set[str]

    def __getitem__(self, name: str) -> Any:
        self.reads.add(_metadata_field(name))
        return super().__getitem__(name)

    def __contains__(self, name: object) -> bool:
        self.reads.add(_metadata_field(name))
        return super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.reads.add(_metadata_field(name))
        return super().get(name, default)

    def __iter__(self) -> Iterator[str]:
        self._read_all()
        return super().__iter__()

    def items(self) -> Any:
        self._read_all()
        return super().items()

    def values(self) -> Any:
        self._read_all()
        return super().values()

    def _read_all(self) -> None:
        self.reads.update(map(_metadata_field, self.keys()))
