"""`seawall cluster status`: hosts by shards, and every breach of the rules."""

import msgspec
import typer

from seawall.cli.commands.cluster import options
from seawall.cli.commands.cluster.report import report_of
from seawall.cli.display.terminal import say
from seawall.cli.running import run
from seawall.cluster import topology
from seawall.cluster.inspect import measuring
from seawall.cluster.rebalance.balancer import Balancer
from seawall.engine.valkey.net import address

UNSAFE = 3


def status(
    url: options.Url,
    reserve: options.Reserve = None,
    file: options.Topology = None,
    measure: options.Measure = measuring.SECONDS,
    dev: options.Dev = False,
    json: options.Json = False,
) -> None:
    """Show each host's copies of each shard, and what breaks the rules. The exit status is 3 if that is unsafe."""
    balancer = Balancer(address.parse(url), topology.load(file, reserve=reserve or (), dev=dev), measure, say)
    run(_status(balancer, json))


async def _status(balancer: Balancer, json: bool) -> None:
    report = report_of(await balancer.look())
    if json:
        print(msgspec.json.encode(report).decode())
    else:
        from seawall.cli.commands.cluster import tables

        tables.show(tables.of_report(report), report.breaches)
    if not report.safe:
        raise typer.Exit(UNSAFE)
