"""Lays rows out in columns, a line each, so that other lines can go between them. A Rich table does not allow that."""

from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size
from rich.text import Text

Cell = str | tuple[str, str]
"""Text, or text and its style."""

BARS = "▁▂▃▄▅▆▇█"
"""The characters of a bar chart, from the lowest."""

_GAP = "  "
_NARROWEST = 6


def columns(headings: Sequence[str], kinds: str, rows: Sequence[Sequence[Cell]], width: int) -> list[Text]:
    """Returns the heading line and the rows. `kinds` aligns each column: `<` left, `>` right, `~` left and cuttable."""
    styled = [[(heading, "bold") for heading in headings]]
    styled += [[(cell, "") if isinstance(cell, str) else cell for cell in row] for row in rows]
    widths = [min(width, max(cell_len(text) for text, _ in column)) for column in zip(*styled, strict=True)]
    cuttable = [index for index, kind in enumerate(kinds) if kind == "~"]
    while cuttable and sum(widths) + len(_GAP) * (len(widths) - 1) > width:
        if widths[widest := max(cuttable, key=widths.__getitem__)] <= _NARROWEST:
            break
        widths[widest] -= 1
    lines = []
    for row in styled:
        line = Text()
        for (text, style), kind, size in zip(row, kinds, widths, strict=True):
            line.append(text.rjust(size) if kind == ">" else _fitted(text, size), style).append(_GAP)
        line.rstrip()
        line.truncate(width, overflow="ellipsis")
        lines.append(line)
    return lines


def _fitted(text: str, size: int) -> str:
    """Cuts the middle, since names often differ only at the end."""
    if cell_len(text) <= size:
        return set_cell_size(text, size)
    return set_cell_size(text, (size - 1) // 2) + "…" + set_cell_size(text[::-1], size // 2)[::-1]
