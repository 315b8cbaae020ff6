"""`seawall publish`: each line of a file or a pipe, or each item of a JSON array, becomes a message."""

from typing import Annotated

import typer

from seawall.base.names import shown
from seawall.cli import options
from seawall.cli.io.files import Source
from seawall.cli.io.records import Parser, Record
from seawall.cli.io.sending import Sender
from seawall.cli.options import Format
from seawall.cli.running import run
from seawall.client.fabric import connect


def publish(
    topic: options.TopicName,
    file: options.File = None,
    rate: Annotated[
        float | None, typer.Option(parser=options.rate, metavar="N", help="At most this many messages a second.")
    ] = None,
    key: Annotated[
        str | None, typer.Option(metavar="FIELD", help="The field that holds each message's key, for conflation.")
    ] = None,
    format: Annotated[
        Format, typer.Option(help="JSON Lines, one JSON array, or text. With auto, the file's name or start decides.")
    ] = Format.AUTO,
    url: options.Url = None,
) -> None:
    """Publish each line of a file or a pipe, or each item of a JSON array, to a topic."""
    source = Source(file)
    run(_publish(url, topic, Sender(source, Parser(format, source.name, key), "published", rate)))


async def _publish(url: str | None, name: str, sender: Sender) -> None:
    async with connect(url) as fabric:
        topic = fabric.topic(name, type=bytes)

        async def store(records: list[Record]) -> None:
            in_turn = iter(records)
            key = (lambda value: next(in_turn).key) if records[0].key else None
            await topic.publish_many([record.value for record in records], key=key)

        await sender.send(store, f"to {shown(name)}")
