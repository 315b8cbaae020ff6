"""The part of `seawall status` that says where the load is."""

from collections.abc import Sequence
from itertools import groupby

from rich.text import Text

from seawall.base.quantities import format_size
from seawall.cli.display.columns import BARS, Cell, columns
from seawall.cli.display.terminal import brief_count, label
from seawall.events import BigValue, HotSpot, PartitionLoad, Traffic

_LOAD_HEADINGS = "READS/S", "ON REPLICAS", "WRITES/S", "BYTES/S"


def tables(traffic: Traffic, width: int, rows: int | None) -> list[Text]:
    """The tables of hot keys, big values and shards. If `rows` is `None`, every partition is listed too."""
    if not (traffic.rate or traffic.hot or traffic.biggest):
        return []
    title = Text(f"{_count(traffic.rate)} requests and {_size(traffic.byte_rate)} a second")
    found = [
        _hot(traffic.hot[:rows], width),
        _biggest(traffic.biggest[: rows and max(1, rows // 4)], width),
        _shards(traffic.partitions, width),
        _partitions(traffic.partitions if rows is None else (), width),
    ]
    return [Text(), title, *(line for table in found if len(table) > 1 for line in (Text(), *table))]


def _hot(spots: Sequence[HotSpot], width: int) -> list[Text]:
    cells: list[list[Cell]] = [
        [
            spot.kind,
            _name(spot),
            *(_count(spot.requests), f"{spot.share:.1%}", _count(spot.rate)),
            *((_size(spot.bytes), f"{spot.byte_share:.1%}") if spot.bytes else ("", "")),
        ]
        for spot in spots
    ]
    return columns(("HOT", "LAST MINUTE", "REQUESTS", "SHARE", "NOW/S", "BYTES", "SHARE"), "<~>>>>>", cells, width)


def _biggest(values: Sequence[BigValue], width: int) -> list[Text]:
    return columns(("BIGGEST VALUES", "SIZE"), "~>", [[_name(value), _size(value.size)] for value in values], width)


def _shards(partitions: Sequence[PartitionLoad], width: int) -> list[Text]:
    most = max(map(_steps, partitions), default=0) or 1
    cells: list[list[Cell]] = []
    bars = []
    for primary, group in groupby(sorted(partitions, key=lambda each: each.primary), lambda each: each.primary):
        mine = list(group)
        bars.append(Text("  " + "".join(BARS[round(_steps(each) / most * (len(BARS) - 1))] for each in mine)))
        cells.append([label(primary), *_load(mine)])
    heading, *rows = columns(("SHARD", *_LOAD_HEADINGS), "<>>>>", cells, width)
    return [heading, *(line for pair in zip(rows, bars, strict=True) for line in pair)]


def _partitions(partitions: Sequence[PartitionLoad], width: int) -> list[Text]:
    cells: list[list[Cell]] = [[str(each.partition), label(each.primary), *_load([each])] for each in partitions]
    return columns(("PARTITION", "SHARD", *_LOAD_HEADINGS), "><>>>>", cells, width)


def _load(partitions: Sequence[PartitionLoad]) -> list[str]:
    return [
        _count(sum(each.reads + each.replica_reads for each in partitions)),
        _count(sum(each.replica_reads for each in partitions)),
        _count(sum(each.writes for each in partitions)),
        _size(sum(each.byte_rate for each in partitions)),
    ]


def _steps(partition: PartitionLoad) -> float:
    return partition.reads + partition.replica_reads + partition.writes


def _name(thing: HotSpot | BigValue) -> str:
    return label(thing.name) + (f" (database {thing.database})" if thing.database else "")


def _count(number: float) -> str:
    return brief_count(round(number))


def _size(size: float) -> str:
    return format_size(round(size))
