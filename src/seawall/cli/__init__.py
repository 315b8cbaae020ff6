"""The `seawall` command. Each subcommand has a module."""

import sys

import typer

from seawall.cli.serve import serve
from seawall.errors import Error

app = typer.Typer(
    help="Shared maps and live feeds that stay fast when a receiver is slow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.callback()(lambda: None)
app.command()(serve)


def main() -> None:
    try:
        app(prog_name="seawall")
    except Error as error:
        sys.exit(f"seawall: {error}")
