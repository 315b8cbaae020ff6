"""`seawall dump`: writes a node's maps to a file or a pipe, a batch at a time."""

import asyncio
import sys
from pathlib import Path
from typing import Annotated

import typer

from seawall.cli import dump_format, options
from seawall.cli.descriptors import Descriptor
from seawall.cli.destination import Destination
from seawall.cli.progress import progress_bar
from seawall.cli.running import run
from seawall.cli.selection import Dbs, Maps, Selection, entries_counted
from seawall.cli.terminal import printable
from seawall.client.databases import Databases
from seawall.errors import Error, Invalid


def dump(
    file: Annotated[Path | None, typer.Argument(metavar="FILE", help="Without it, or with -, standard output.")] = None,
    maps: Maps = None,
    dbs: Dbs = None,
    url: options.Url = None,
) -> None:
    """Back up the maps of every database, with their expiry times. Topics are left out."""
    selection = Selection(url, dbs, maps)
    with Destination(file) as destination:
        if destination.is_terminal:
            raise Invalid("a dump is not written to a terminal: name a file, or pipe it to a command")
        run(_dump(selection, destination))


async def _dump(selection: Selection, destination: Destination) -> None:
    try:
        async with Databases(selection.node) as databases:
            count = await _write(databases, selection, destination)
        destination.finish()
    except Error as error:
        error.add_note(destination.outcome())
        raise
    except asyncio.CancelledError:
        print(printable(f"Stopped: {destination.outcome()}"), file=sys.stderr)
        raise
    summary = "; ".join([f"Dumped {entries_counted(count)} to {destination.name}", *selection.remarks()])
    print(printable(summary), file=sys.stderr)


async def _write(databases: Databases, selection: Selection, destination: Destination) -> int:
    descriptor, count = Descriptor(destination.number), 0

    async def write(data: bytes) -> None:
        with destination.explained():
            await descriptor.write(data)

    maps: list[bytes | None] = [*sorted(selection.maps)] or [None]
    sizes = {(db, map): await databases.count(db, map) for db in selection.dbs for map in maps}
    await write(dump_format.header())
    # A pipe may lead to `restore`, which draws a bar of its own.
    with progress_bar(sum(sizes.values()), wanted=destination.is_file, in_bytes=False) as show:
        for db, map in filter(sizes.get, sizes):
            async for entries in databases.read(db, map):
                await write(dump_format.lines(selection.among(entries)))
                count += len(entries)
                show(count, count)
    await write(dump_format.end(count))
    return count
