"""Shows lines of styled text on standard output: printed for good, or redrawn in place on a terminal."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from seawall.cli.io.output import Output

STATE_STYLES = {"live": "green", "slow": "bold yellow", "paused": "cyan", "gone": "bold red"}


class Screen:
    """Draws on standard output. It never hides the cursor or switches screens, so no exit needs to restore anything."""

    def __init__(self, out: Output) -> None:
        self._out = out
        self._console = Console(highlight=False)
        self._drawn = 0
        self.can_redraw = out.is_terminal and not self._console.is_dumb_terminal

    @property
    def width(self) -> int:
        return self._console.width

    @property
    def height(self) -> int:
        """How many lines can be redrawn."""
        return self._console.height - 1

    async def print(self, lines: Sequence[Text], gap: bool = False) -> None:
        """Prints lines permanently, replacing whatever was last redrawn."""
        await self._show(self._rendered([*lines, Text()] if gap else lines))
        self._drawn = 0

    async def redraw(self, lines: Sequence[Text]) -> None:
        rendered = self._rendered(lines)[: self.height]
        await self._show(rendered)
        self._drawn = len(rendered)

    def _rendered(self, lines: Sequence[Text]) -> list[str]:
        with self._console.capture() as capture:
            for line in lines:
                self._console.print(line)
        return [line.rstrip() for line in capture.get().split("\n")[:-1]]

    async def _show(self, lines: list[str]) -> None:
        # Up, then each line cleared and written, then the rest cleared: clearing all of it first would flicker.
        up, clear, clear_rest = (f"\x1b[{self._drawn}A\r", "\x1b[K", "\x1b[J") if self._drawn else ("", "", "")
        await self._out.draw(up + "".join(f"{clear}{line}\n" for line in lines) + clear_rest)
