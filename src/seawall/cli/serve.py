"""`seawall serve`: runs a node until SIGTERM or Ctrl-C."""

import asyncio
import contextlib
import gc
import inspect
import logging
import resource
import signal
import sys
from collections.abc import Callable
from dataclasses import Field
from pathlib import Path
from typing import Annotated, Any

import typer
import uvloop

from seawall.server import settings
from seawall.server.server import Server
from seawall.wire.quantities import format_size

log = logging.getLogger("seawall")


def serve(config: Path | None = None, **flags: str | None) -> None:
    """Run a node. Each option is also a SEAWALL_* variable and a key of the settings file."""
    chosen = settings.load(flags, config)
    logging.basicConfig(level=chosen.log_level.upper(), format="%(asctime)s %(levelname)s %(message)s")
    with contextlib.suppress(ValueError):  # macOS reports a hard limit that it will not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    uvloop.run(_run(chosen))


async def _run(chosen: settings.Settings) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    gc.disable()
    server = Server(chosen)
    # A batch is thousands of short-lived lists. At the usual threshold they would reach the oldest generation, and each
    # collection of that walks every key.
    gc.freeze()
    gc.set_threshold(50_000, 10, 50)
    gc.enable()
    try:
        print(f"Seawall is listening on {await server.listen()} with its data in {chosen.data}", file=sys.stderr)
        await stop.wait()
    finally:
        await server.close()
    log.info("stopped cleanly")


def _option(setting: Field[Any]) -> inspect.Parameter:
    about = setting.metadata
    formats: dict[str, Callable[[Any], str]] = {"SIZE": format_size, "TIME": "{:g}s".format}
    shown = setting.default is not None and formats.get(about["metavar"], str)(setting.default)
    option = typer.Option(help=about["help"], metavar=about["metavar"], show_default=shown)
    return _parameter(setting.name, Annotated[str | None, option])


def _parameter(name: str, annotation: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_CONFIG = Annotated[Path | None, typer.Option(envvar="SEAWALL_CONFIG", metavar="FILE", help="A TOML settings file.")]
_PARAMETERS = [_parameter("config", _CONFIG), *map(_option, settings.FLAGS.values())]
serve.__signature__ = inspect.Signature(_PARAMETERS)  # type: ignore[attr-defined]
serve.__annotations__ = {parameter.name: parameter.annotation for parameter in _PARAMETERS}
