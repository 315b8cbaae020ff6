"""`seawall load`: each line of JSON, or each item of a JSON array, becomes an entry of a map."""

from typing import Annotated

import typer

from seawall.base.limits import MAX_KEY_BYTES
from seawall.base.names import prefix_of, shown
from seawall.cli import options
from seawall.cli.io.files import Source
from seawall.cli.io.records import Parser, Record
from seawall.cli.io.sending import Sender
from seawall.cli.options import Format
from seawall.cli.running import run
from seawall.client.codec import to_bytes
from seawall.client.fabric import connect


def load(
    map: options.MapName,
    key: Annotated[str, typer.Option(metavar="FIELD", help="The field that holds each entry's key.")],
    file: options.File = None,
    ttl: Annotated[
        float | None, typer.Option(parser=options.duration, metavar="TIME", help="Entries expire after this long.")
    ] = None,
    url: options.Url = None,
) -> None:
    """Load JSON Lines or a JSON array into a map. The last record with each key wins."""
    max_key = MAX_KEY_BYTES - len(prefix_of(to_bytes(map, "a map's name")))
    source = Source(file)
    run(_load(url, map, ttl, Sender(source, Parser(Format.JSON, source.name, key, max_key), "loaded")))


async def _load(url: str | None, name: str, ttl: float | None, sender: Sender) -> None:
    async with connect(url) as fabric:
        entries = fabric.map(name, type=bytes)

        async def store(records: list[Record]) -> None:
            await entries.set_many([(record.key, record.value) for record in records], ttl=ttl)

        await sender.send(store, f"into {shown(name)}")
