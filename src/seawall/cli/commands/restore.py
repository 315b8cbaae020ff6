"""`seawall restore`: writes a dump's entries to a node. A file is read twice, so that a bad one changes nothing."""

import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated

import typer

from seawall.cli import options
from seawall.cli.display.terminal import counted, progress_bar, say
from seawall.cli.io import dump_format
from seawall.cli.io.files import Source
from seawall.cli.io.splitters import Splitter
from seawall.cli.running import run, saying_how_far
from seawall.cli.selection import Dbs, Maps, Selection
from seawall.client.databases import Databases, Entry, Tally
from seawall.errors import Invalid


def restore(
    file: options.File = None,
    maps: Maps = None,
    dbs: Dbs = None,
    keep_existing: Annotated[
        bool, typer.Option("--keep-existing", help="Leave a key that the node already has as it is.")
    ] = False,
    url: options.Url = None,
) -> None:
    """Restore a dump. Its entries replace those with the same keys, and all other keys stay."""
    selection, source = Selection(url, dbs, maps), Source(file)
    if source.is_terminal:
        raise Invalid("a dump is not read from a terminal: name a file, or pipe one in")
    run(_Restore(source, selection, keep_existing).run())


class _Restore:
    """One run of `restore`. A file is checked whole before anything is written, but a pipe can be read only once."""

    def __init__(self, source: Source, selection: Selection, keep_existing: bool) -> None:
        self._source, self._selection, self._keep_existing = source, selection, keep_existing
        self._databases = Databases(selection.node)
        self._began = False

    async def run(self) -> None:
        with saying_how_far(self._so_far):
            async with self._databases:
                await self._check_and_write()
        say("; ".join([*_summary(self._databases.tally, self._keep_existing), *self._selection.remarks()]))

    async def _check_and_write(self) -> None:
        source = self._source
        if source.size is not None:
            start = os.lseek(source.number, 0, os.SEEK_CUR)
            async for _ in _read(source, "Checking"):
                pass
            os.lseek(source.number, start, os.SEEK_SET)
        async with aclosing(_read(source, "Restoring")) as batches:
            async for entries in batches:
                if chosen := self._selection.among(entries):
                    self._began = True
                    await self._databases.write(chosen, self._keep_existing)

    def _so_far(self) -> str:
        if not self._began:
            return "nothing was restored"
        written = counted(self._databases.tally.written, "entry", "entries")
        return f"the restore is not complete (at least {written} written), and can be run again"


async def _read(source: Source, doing: str) -> AsyncGenerator[list[Entry], None]:
    splitter, reader, done = Splitter(dump_format.MAX_LINE_BYTES), dump_format.Reader(source.name), 0
    with progress_bar(source.size, wanted=True, label=doing) as show:
        async for chunk in source.chunks():
            yield reader.read(splitter.feed(chunk))
            done += len(chunk)
            show(done, reader.entries)
    reader.finish()


def _summary(tally: Tally, keep_existing: bool) -> list[str]:
    existing = (
        f"kept {tally.kept:,} that the node already had" if keep_existing else "any with the same keys were replaced"
    )
    expired = [f"skipped {tally.expired:,} that had expired"] if tally.expired else []
    return [f"Restored {counted(tally.written, 'entry', 'entries')}", existing, *expired]
