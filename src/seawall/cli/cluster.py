"""`seawall cluster`: runs a Valkey Cluster for nodes to use as their engine."""

import asyncio
import contextlib
import logging
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from seawall.cli.options import duration
from seawall.cli.terminal import printable
from seawall.cluster import layout, local, program
from seawall.cluster.config import BUS_OFFSET, NODE_TIMEOUT, Config, memory_share
from seawall.cluster.supervisor import Supervisor
from seawall.errors import Invalid
from seawall.wire.names import shown
from seawall.wire.quantities import format_size, parse_size

log = logging.getLogger("seawall.cluster")

cluster = typer.Typer(help="Run a Valkey Cluster, the engine for more than one node.")


def _memory(text: str) -> int:
    try:
        if not 16 << 20 <= (size := parse_size(text)) <= 1 << 50:
            raise Invalid(f"{shown(text)} is out of range: it must be from 16MB to 1024TB")
    except Invalid as error:
        raise typer.BadParameter(str(error)) from None
    return size


def _node_timeout(text: str) -> float:
    if not 0.5 <= (seconds := duration(text)) <= 60:
        raise typer.BadParameter(f"{shown(text)} is out of range: it must be from 500ms to 60s")
    return seconds


@cluster.command()
def up(
    on_this_machine: Annotated[bool, typer.Option("--local", help="Run all nine servers on this machine.")] = False,
    data: Annotated[Path, typer.Option(metavar="DIR", help="The cluster's folder.")] = Path("seawall-cluster"),
    port: Annotated[
        int | None,
        typer.Option(
            "--port",
            min=1,
            max=layout.HIGHEST_PORT,
            metavar="PORT",
            help=f"The first of nine ports. Nine more are used {BUS_OFFSET:,} above.",
            show_default=f"{layout.PORT}, or the folder's",
        ),
    ] = None,
    max_memory: Annotated[
        int | None,
        typer.Option(
            parser=_memory,
            metavar="SIZE",
            help="Each server refuses writes past this.",
            show_default="1/18 of the machine's",
        ),
    ] = None,
    node_timeout: Annotated[
        float | None,
        typer.Option(
            parser=_node_timeout,
            metavar="TIME",
            help="A primary that is silent for this long is replaced.",
            show_default=f"{NODE_TIMEOUT:g}s",
        ),
    ] = None,
    password: Annotated[
        str | None,
        typer.Option(envvar="SEAWALL_CLUSTER_PASSWORD", metavar="TEXT", help="What clients must log in with."),
    ] = None,
    server: Annotated[
        str | None,
        typer.Option(metavar="PROGRAM", help="The server program.", show_default="valkey-server, or redis-server"),
    ] = None,
) -> None:
    """Start three shards with two replicas each, print their URL, and keep them up until Ctrl-C or SIGTERM."""
    if not on_this_machine:
        raise Invalid("only a cluster on this machine can be started: run `seawall cluster up --local`")
    if password and not password.isprintable():
        raise Invalid("the password has characters that cannot be printed: choose another")
    memory = max_memory or memory_share(layout.SERVERS)
    config = Config(program.find(server), memory, node_timeout or NODE_TIMEOUT, password or None)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    uvloop.run(_until_stopped(data, port, config))


@cluster.command()
def copies(
    url: Annotated[str, typer.Argument(metavar="URL", envvar="SEAWALL_ENGINE", help="valkey://HOST:PORT")],
    count: Annotated[
        int | None, typer.Argument(min=1, max=9, metavar="[N]", help="Left out, it is only shown.")
    ] = None,
) -> None:
    """Show or change how many servers must have each of a fabric's writes. Its nodes follow within seconds."""
    from seawall.engine.valkey import address, charter

    stored = uvloop.run(charter.amend(address.parse(url), count))
    if count == 1:
        print(f"With one copy, {charter.ONE_COPY}", file=sys.stderr)
    print(stored)


async def _until_stopped(data: Path, port: int | None, config: Config) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    work = asyncio.create_task(_keep_up(data, port, config))
    work.add_done_callback(lambda _: stop.set())
    await stop.wait()
    work.cancel()  # only once: a second Ctrl-C must not cut the stopping short
    with contextlib.suppress(asyncio.CancelledError):
        await work
    log.info("stopped cleanly")


async def _keep_up(data: Path, port: int | None, config: Config) -> None:
    async with local.running(data, port, config) as (port, servers):
        each = f"{config.program}, {format_size(config.max_memory)} each"
        print(printable(f"{len(servers)} servers ({each}) are up with their data in {data}"), file=sys.stderr)
        url = layout.url(port, password=config.password and "PASSWORD")
        print(f"Run a node on them with: seawall serve --engine {url}", file=sys.stderr)
        print(layout.url(port, password=config.password), flush=True)
        await Supervisor(servers, config.node_timeout).run()
