"""Joins the commands."""

from typing import Annotated

import typer

from roundel import __version__
from roundel.cli import (
    approvals,
    chat,
    check,
    check_model,
    evaluate,
    knowledge,
    output,
    runs,
    serve,
    store,
    threads,
    usage,
)
from roundel.cli.demo import command as demo

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(demo.demo)
app.command()(serve.serve)
app.command()(chat.chat)
app.command()(check.check)
app.command("check-model")(check_model.check_model)
app.command("eval")(evaluate.evaluate)
app.command()(runs.runs)
app.command()(usage.usage)
app.add_typer(approvals.app, name="approvals")
app.add_typer(threads.app, name="threads")
app.add_typer(knowledge.app, name="knowledge")
app.add_typer(store.app, name="store")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"roundel {__version__}")
        raise typer.Exit


@app.callback()
def roundel(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Build AI agents, and serve them to many tenants."""
    output.prepare()
