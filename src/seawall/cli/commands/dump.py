"""`seawall dump`: writes a node's maps to a file or a pipe, a batch at a time."""

from pathlib import Path
from typing import Annotated

import typer

from seawall.cli import options
from seawall.cli.display.terminal import counted, progress_bar, say
from seawall.cli.io import dump_format
from seawall.cli.io.descriptors import Descriptor
from seawall.cli.io.files import Destination
from seawall.cli.running import run, saying_how_far
from seawall.cli.selection import Dbs, Maps, Selection
from seawall.client.databases import Databases
from seawall.errors import Invalid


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
    with saying_how_far(destination.outcome):
        async with Databases(selection.node) as databases:
            count = await _write(databases, selection, destination)
        destination.finish()
    say("; ".join([f"Dumped {counted(count, 'entry', 'entries')} to {destination.name}", *selection.remarks()]))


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
