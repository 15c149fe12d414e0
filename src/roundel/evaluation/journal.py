"""Keeps finished results in a file, one line each, so that a rerun can skip them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from msgspec import DecodeError, Struct, json

from roundel.evaluation.errors import JournalError
from roundel.evaluation.fingerprint import Fingerprint
from roundel.evaluation.results import Result

_HEADER = b'{"roundel_evaluation_journal":1}\n'


class _Line(Struct, omit_defaults=True):
    """A result of one set-up, or else the fingerprint that this set-up `became` when running it changed its state."""

    setup: str
    result: Result | None = None
    became: str | None = None


class Journal:
    """The results of one set-up, which is a target with its evaluators.

    Other set-ups' results stay in the file, so going back to one costs nothing.
    """

    def __init__(self, file: BinaryIO, setup: str) -> None:
        self._file = file
        lines = list(self._read())
        self._setup = next((line.setup for line in lines if line.became == setup), setup)
        results = [line.result for line in lines if line.result and line.setup == self._setup]
        self.finished = {(result.key, result.repeat): result for result in results}

    def _read(self) -> Iterator[_Line]:
        self._file.seek(0)
        start = self._file.read(len(_HEADER))
        if not _HEADER.startswith(start):
            raise JournalError(
                f"{self._file.name} is not an evaluation's journal, so it was left alone. Name a new file."
            )
        self._write(_HEADER[len(start) :])
        decoder = json.Decoder(_Line)
        text = b"\n"
        for text in self._file:
            try:
                yield decoder.decode(text)
            except (DecodeError, UnicodeDecodeError):  # a crash cut it short, so its case runs again
                continue
        if not text.endswith(b"\n"):
            self._write(b"\n")

    def add(self, result: Result | None = None, *, became: str | None = None) -> None:
        self._write(json.encode(_Line(self._setup, result, became)) + b"\n")

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()


@contextmanager
def open_journal(path: str | os.PathLike[str], setup: object, version: str | None) -> Iterator[Journal]:
    """The journal for a target and its evaluators, as they are now."""
    before = Fingerprint((setup, version))
    if before.unseen and version is None:
        raise JournalError(
            f"A rerun could not tell whether the target or an evaluator has changed: {before.unseen}. "
            "Give a version (--target-version), and change it whenever they change."
        )
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        file = open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
    except OSError as error:
        raise JournalError(f"The journal {path} cannot be opened: {error.strerror}.") from None
    with file:
        journal = Journal(file, _setup_id(before))
        try:
            yield journal
        finally:
            # Counters and pools change by being used. That is still the same target to a rerun in this process.
            after = Fingerprint((setup, version))
            if after.state != before.state and (after.files, after.unseen) == (before.files, before.unseen):
                journal.add(became=_setup_id(after))


def _setup_id(fingerprint: Fingerprint) -> str:
    return fingerprint.state[:32] + fingerprint.files[:32]
