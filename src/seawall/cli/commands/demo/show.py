"""Runs the demo, and checks its accounts."""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence

from rich.text import Text

from seawall.cli.commands.demo.market import Clock, Publisher
from seawall.cli.commands.demo.node import temporary_node
from seawall.cli.commands.demo.receivers import Receiver, cast
from seawall.cli.commands.demo.view import View
from seawall.cli.display.screen import Screen
from seawall.cli.io.output import Output
from seawall.client.fabric import Fabric
from seawall.errors import Error

_FRAME_SECONDS = 0.1
_OVERTIME_SECONDS = 15
_SETTINGS = """\
history_age = {history_age}
slow_after = {slow_after}

[[rules]]
feed = "orders"
allow_block = true
"""


async def show(seconds: int, loop: bool) -> None:
    out = Output(sys.stdout)
    screen, settings = Screen(out), _SETTINGS.format(history_age=max(60, seconds), slow_after=min(1, seconds / 20))
    async with out.watched(), temporary_node(settings) as (connect, dashboard):
        await screen.print([Text(f"Dashboard: {dashboard}")], gap=True)
        while True:
            view, receivers, pending = await _play(screen, connect, seconds)
            if not loop:
                break
            check(receivers, pending)
            if not screen.can_redraw:
                await screen.print(view.accounts(pending, screen.width, alone=False))

    await screen.print(view.accounts(pending, screen.width, alone=screen.can_redraw))
    check(receivers, pending)
    await screen.print(view.verdict())


async def _play(
    screen: Screen, connect: Callable[[], Fabric], seconds: int
) -> tuple[View, list[Receiver], dict[str, int]]:
    """Runs the demo once. The last result is how many events the node still has pending for each receiver."""
    clock = Clock(seconds)
    publishers = Publisher("prices", 2000), Publisher("orders", 200)
    receivers = cast(*publishers, seconds)
    view = View(clock, publishers, receivers)

    async with contextlib.AsyncExitStack() as stack:
        fabric = await stack.enter_async_context(connect())
        own = {receiver: await stack.enter_async_context(connect()) for receiver in receivers}
        for receiver in receivers:
            await receiver.subscribe(own[receiver])
        clock.start()
        tasks = [asyncio.create_task(receiver.run(own[receiver], clock)) for receiver in receivers]
        tasks += [asyncio.create_task(publisher.run(fabric, clock)) for publisher in publishers]
        try:
            await _follow(screen, view, clock, receivers, tasks)
            return view, receivers, {info.name: info.lag_events for info in await fabric.receivers()}
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


def check(receivers: Sequence[Receiver], pending: Mapping[str, int]) -> None:
    """Raises `Error` unless what was published equals what each receiver counted, plus what the node has pending."""
    for receiver in receivers:
        if missing := receiver.unaccounted - pending.get(receiver.name, 0):
            raise Error(f"the counts of {receiver.name} do not add up: they are out by {missing:,}")
        if not receiver.in_order:
            raise Error(f"{receiver.name} got a message twice, or out of order")
        if (receiver.lost and receiver.policy != "drop") or (receiver.conflated and receiver.policy != "conflate"):
            raise Error(f"{receiver.name} missed messages, which on_slow={receiver.policy} does not allow")


async def _follow(
    screen: Screen, view: View, clock: Clock, receivers: Sequence[Receiver], tasks: Sequence[asyncio.Task[None]]
) -> None:
    """Draws until everyone has caught up."""
    if not screen.can_redraw:
        await screen.print(view.opening(screen.width))
    while clock.elapsed < clock.seconds + _OVERTIME_SECONDS:
        for task in tasks:
            if task.done():
                task.result()
        if screen.can_redraw:
            await screen.redraw(view.live(screen.width, screen.height))
        else:
            await screen.print(view.changes())
        if all(r.source.finished and r.unaccounted <= 0 and r.state[0] == "live" for r in receivers):
            return
        await asyncio.sleep(_FRAME_SECONDS)
