"""`seawall cluster copies`."""

from typing import Annotated

import typer
import uvloop

from seawall.cli.commands.cluster import options
from seawall.cli.display.terminal import say
from seawall.engine.valkey import membership
from seawall.engine.valkey.net import address


def copies(
    url: options.Url,
    count: Annotated[
        int | None, typer.Argument(min=1, max=9, metavar="[N]", help="Left out, it is only shown.")
    ] = None,
) -> None:
    """Show or change how many servers must have each of a fabric's writes. Its nodes follow within seconds."""
    stored = uvloop.run(membership.amend(address.parse(url), {"copies": count} if count else {}))
    if count == 1:
        say(f"With one copy, {membership.ONE_COPY}")
    print(stored.copies)
