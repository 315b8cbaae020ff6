"""The tables of `seawall status`."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct
from rich.text import Text

from seawall.cli.display import traffic_tables
from seawall.cli.display.columns import Cell, columns
from seawall.cli.display.screen import STATE_STYLES
from seawall.cli.display.terminal import brief_count, brief_time, counted, label, printable
from seawall.errors import Error
from seawall.events import DurableInfo, ReceiverInfo, Traffic

_RECEIVER_HEADINGS = "RECEIVER", "FEED", "POLICY", "STATE", "LAG", "DELIVERED", "CONFLATED", "LOST"
_DURABLE_HEADINGS = "TOPIC", "ID", "STATE", "LAG", "EXPIRES IN"


class Figures(Struct):
    """All that `seawall status` shows, with the lists in the order to show them. `--json` prints it as it is."""

    receivers: list[ReceiverInfo]
    durables: list[DurableInfo]
    traffic: Traffic


def tables(figures: Figures, width: int, rows: int | None) -> list[Text]:
    """Each table has its first `rows`, and a line that sums up the rest."""
    load = traffic_tables.tables(figures.traffic, width, rows)
    return _receivers(figures.receivers, width, rows) + _durables(figures.durables, width, rows) + load


def fitted(figures: Figures, width: int, height: int) -> list[Text]:
    """The same tables, with as many rows as fit in `height` lines."""
    load = traffic_tables.tables(figures.traffic, width, height // 8)[: height // 2]
    below = _durables(figures.durables, width, max(1, height // 8)) + load
    room, rows = height - len(below) - 4, 0
    for receiver in figures.receivers:
        if (room := room - (1 if receiver.state == "live" else 2)) < 0:
            break
        rows += 1
    return _receivers(figures.receivers, width, rows) + below


def unavailable(error: Error) -> list[Text]:
    return [Text(printable(f"Waiting for the node: {error}"), "bold red")]


def _receivers(receivers: Sequence[ReceiverInfo], width: int, rows: int | None) -> list[Text]:
    if not receivers:
        return [Text("No receivers")]
    listed = receivers[:rows]
    headings, layout, cells = [*_RECEIVER_HEADINGS], "~~<<>>>>", [_cells(receiver) for receiver in listed]
    if receivers[0].node:
        headings, layout = ["NODE", *headings], "<" + layout
        cells = [[_node(receiver), *row] for receiver, row in zip(listed, cells, strict=True)]
    heading, *table = columns(headings, layout, cells, width)
    lines = [Text(f"{counted(len(receivers), 'receiver')}: {_states(receivers)}"), Text(), heading]
    for receiver, line in zip(listed, table, strict=True):
        lines.append(line)
        if receiver.state != "live":
            reason = Text(f"  {printable(receiver.reason)}", "dim")
            reason.truncate(width, overflow="ellipsis")
            lines.append(reason)
    if rest := receivers[len(listed) :]:
        lines.append(Text(f"and {len(rest):,} more ({_states(rest)}): see `seawall status --all`", "dim"))
    return lines


def _node(receiver: ReceiverInfo) -> str:
    return label({"node": receiver.name, "replica": ""}.get(receiver.kind, receiver.node))


def _cells(receiver: ReceiverInfo) -> list[Cell]:
    if receiver.kind in ("node", "replica"):
        state = receiver.state, STATE_STYLES[receiver.state]
        who = f"{receiver.kind} {label(receiver.address)}"
        return [who, label(receiver.feed), "", state, brief_time(receiver.lag_seconds), "", "", ""]
    return [
        label(receiver.name or receiver.durable or receiver.address),
        ("map " if receiver.kind == "map" else "") + label(receiver.feed),
        receiver.policy + ("" if receiver.transport == "tcp" else f", {receiver.transport}"),
        (receiver.state, STATE_STYLES[receiver.state]),
        brief_count(receiver.lag_events),
        brief_count(receiver.delivered),
        brief_count(receiver.conflated),
        (brief_count(receiver.lost), "red" if receiver.lost else ""),
    ]


def _durables(durables: Sequence[DurableInfo], width: int, rows: int | None) -> list[Text]:
    if not durables:
        return []
    cells: list[list[Cell]] = [
        [
            label(durable.topic),
            label(durable.id),
            ("connected", "green") if durable.connected else ("away", "yellow"),
            brief_count(durable.lag_events),
            "" if durable.connected else brief_time(durable.expires_in),
        ]
        for durable in durables[:rows]
    ]
    title = Text(f"{counted(len(durables), 'durable receiver')} (`seawall forget TOPIC ID` removes one)")
    lines = [Text(), title, Text(), *columns(_DURABLE_HEADINGS, "~~<>>", cells, width)]
    if rest := len(durables) - len(cells):
        lines.append(Text(f"and {rest:,} more: see `seawall status --all`", "dim"))
    return lines


def _states(receivers: Sequence[ReceiverInfo]) -> str:
    counts = Counter(receiver.state for receiver in receivers)
    return ", ".join(f"{count:,} {state}" for state, count in counts.items())
