"""`seawall forget`: removes a durable receiver."""

from typing import Annotated

import typer

from seawall.base.names import shown
from seawall.cli import options
from seawall.cli.display.terminal import say
from seawall.cli.running import run
from seawall.client.fabric import connect
from seawall.errors import Invalid


def forget(
    topic: options.TopicName,
    id: Annotated[str, typer.Argument(metavar="ID", help="The durable receiver's id.")],
    url: options.Url = None,
) -> None:
    """Remove a durable receiver: its position, and its feed if it is connected."""
    run(_forget(url, topic, id))
    say(f"Removed the durable receiver {shown(id)} of {shown(topic)}")


async def _forget(url: str | None, topic: str, id: str) -> None:
    async with connect(url) as fabric:
        if not await fabric.remove_durable(topic, id):
            raise Invalid(f"{shown(topic)} has no durable receiver {shown(id)}: `seawall status` lists them")
