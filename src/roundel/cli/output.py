"""Writes to the terminal. Results go to stdout and all else to stderr, so that results can be piped."""

import io
import logging
import sys
from collections.abc import Iterable, Sequence

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from roundel._util import plain as plain


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return plain(super().format(record))  # an error can quote a model's server


def prepare() -> None:
    """Set up the log, and keep the standard streams from failing on a character that their encoding lacks."""
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter("%(levelname)s: %(message)s"))
    logging.basicConfig(handlers=[handler])
    for stream, errors in ((sys.stdin, "replace"), (sys.stdout, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)


def one_line(text: object) -> str:
    return " ".join(plain(str(text)).split())


def note(text: object) -> None:
    """Say what is going on."""
    typer.secho(one_line(text), err=True, dim=True)


def complain(error: object) -> None:
    """Say what went wrong, in one line."""
    typer.secho(f"Error: {one_line(error)}", err=True, fg="red")


def ask(prompt: str) -> str | None:
    """The next line of input, or None at its end."""
    if sys.stdin.isatty() and sys.stdout.isatty():
        try:
            return input(prompt)
        except EOFError:
            print()
            return None
    typer.echo(prompt, err=True, nl=False)
    line = sys.stdin.readline()
    if not sys.stdin.isatty():  # nobody typed it, so nothing has shown it
        typer.echo(one_line(line), err=True)
    return line or None


def is_yes(answer: str | None) -> bool:
    return (answer or "").strip().lower() in ("y", "yes")


def progress_bars() -> Progress:
    return Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True))


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns. No cell is cut or wrapped, so ids can be copied and lines can be searched."""
    cells = [[plain(str(cell)).replace("\n", " ") for cell in row] for row in [heads, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        typer.secho("  ".join(map(str.ljust, row, widths)).rstrip(), bold=row is cells[0])
