"""`seawall demo`: a real node, a stream of prices, and receivers that fall behind in different ways."""

from typing import Annotated

import typer

from seawall.cli.running import run


def demo(
    seconds: Annotated[int, typer.Option(min=3, max=600, metavar="N", help="How long to run.")] = 20,
    loop: Annotated[bool, typer.Option("--loop", help="Start again each time it ends, until Ctrl-C.")] = False,
) -> None:
    """See slow receivers meet their policies, on a temporary node."""
    from seawall.cli.commands.demo.show import show

    run(show(seconds, loop))
