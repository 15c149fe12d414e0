"""The `roundel` command. Each subcommand has a module of its own."""


def main() -> None:
    """Run the command line. Roundel's own errors name their cause, so they are printed without a traceback."""
    from roundel.cli.app import app
    from roundel.cli.output import complain
    from roundel.errors import RoundelError

    try:
        app(prog_name="roundel")
    except RoundelError as error:
        complain(error)
        raise SystemExit(1) from None
