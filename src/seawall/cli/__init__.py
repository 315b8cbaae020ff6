"""The `seawall` command. Each subcommand has a module, and none imports Rich until it has something to draw."""

import errno
import sys
from typing import Any

import typer

from seawall.cli.cluster import cluster
from seawall.cli.demo import demo
from seawall.cli.descriptors import fill_standard_descriptors
from seawall.cli.dump import dump
from seawall.cli.forget import forget
from seawall.cli.jitter import jitter
from seawall.cli.load import load
from seawall.cli.publish import publish
from seawall.cli.restore import restore
from seawall.cli.serve import serve
from seawall.cli.status import status
from seawall.cli.tail import tail
from seawall.cli.terminal import printable
from seawall.cli.watch import watch
from seawall.errors import Error

# Click's, or that of the copy inside newer Typers, which do not export it.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(
    help="Shared maps and live feeds that stay fast when a receiver is slow.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (demo, serve, publish, tail, load, watch, status, forget, dump, restore):
    app.command()(command)
app.command(context_settings={"allow_interspersed_args": False})(jitter)
app.add_typer(cluster, name="cluster")


def main() -> None:
    fill_standard_descriptors()
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="seawall", standalone_mode=False))
    except _UsageError as error:
        path = error.ctx.command_path if error.ctx else "seawall"
        print(printable(f"seawall: {error.format_message().rstrip('.')} (see `{path} --help`)"), file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        if error.errno != errno.ENOSPC or error.filename:
            raise
        sys.exit(f"seawall: cannot write the output: {error.strerror}")  # Rich writes to it too, and not through Output
    except Error as error:
        sys.exit(printable(f"seawall: {'; '.join([str(error), *getattr(error, '__notes__', ())])}"))
