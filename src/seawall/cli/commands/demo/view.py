"""What the demo draws. It fits a terminal of 80 by 24."""

from collections.abc import Mapping, Sequence

from rich.text import Text

from seawall.cli.commands.demo.market import Clock, Publisher
from seawall.cli.commands.demo.receivers import Receiver
from seawall.cli.display.columns import BARS, Cell, columns
from seawall.cli.display.screen import STATE_STYLES

_TITLE = "Seawall: a slow receiver hurts nobody else, and nothing is lost in silence"
_BESIDE_CHART = 70  # columns
_WIDEST_CHART = 40
_LONGEST_STALL = 0.27  # of the demo's length


class View:
    """Builds the demo's lines of text: the live table, and the accounts at the end."""

    def __init__(self, clock: Clock, publishers: Sequence[Publisher], receivers: Sequence[Receiver]) -> None:
        self._clock, self._publishers, self._receivers = clock, publishers, receivers
        self._told = {receiver: ["live"] for receiver in receivers}
        self._lags = {receiver: [0.0] * _WIDEST_CHART for receiver in receivers}

    def opening(self, width: int) -> list[Text]:
        """The introduction, for output that cannot be redrawn."""
        rows = [[receiver.name, receiver.policy, receiver.story] for receiver in self._receivers]
        return [Text(_TITLE, "bold"), Text(), *columns(("RECEIVER", "POLICY", "STORY"), "<<<", rows, width), Text()]

    def changes(self) -> list[Text]:
        """A line for each receiver that is in a state for the first time since it was live, or is live again."""
        lines = []
        for receiver, told in self._told.items():
            state, reason = receiver.state
            if state not in told:
                told[:] = [state] if "live" in (state, *told) else [*told, state]
                lines.append(
                    Text(f"{self._clock.elapsed:4.1f} s  {receiver.name:9}  {state:6}  {reason or 'it resumed'}")
                )
        return lines

    def live(self, width: int, height: int) -> list[Text]:
        bars = max(3, min(_WIDEST_CHART, width - _BESIDE_CHART))
        headings = "RECEIVER", "POLICY", "STATE ", "LAG".ljust(bars), "PENDING", "DELIVERED", "CONFLATED", "  LOST"
        table = columns(headings, "<<<<>>>>", [self._live_row(receiver, bars) for receiver in self._receivers], width)
        lines = [Text(_TITLE, "bold"), Text(), *self._with_stories(table), Text(), self._publishing()]
        return lines if len(lines) <= height else [*table, self._publishing()]

    def accounts(self, pending: Mapping[str, int], width: int, alone: bool) -> list[Text]:
        """The final table. With `alone` it replaces the live view, so it repeats the title and the stories."""
        headings = "RECEIVER", "POLICY", "OFFERED", "= DELIVERED", "+ CONFLATED", "+ LOST", "+ PENDING"
        rows: list[list[Cell]] = [
            [(r.name, "bold"), r.policy, f"{r.source.offered:,}", *_counts(r), _count(pending.get(r.name, 0), "")]
            for r in self._receivers
        ]
        table = columns(headings, "<<>>>>>", rows, width)
        return [Text(_TITLE, "bold"), Text(), *self._with_stories(table), Text()] if alone else [Text(), *table, Text()]

    def verdict(self) -> list[Text]:
        delay = max(receiver.longest_delay for receiver in self._receivers if receiver.name.startswith("quick"))
        waits = ", and ".join(f"{p.topic} {p.waited:.1f} s" for p in self._publishers)
        return [
            Text("Every event is accounted for, counted at its receiver.", "bold green"),
            Text(f"The quick receivers had every price within {delay * 1000:.0f} ms."),
            Text(f"Time that publishers spent waiting: {waits}."),
        ]

    def _with_stories(self, table: list[Text]) -> list[Text]:
        lines = table[:1]
        for receiver, line in zip(self._receivers, table[1:], strict=True):
            lines += line, Text(f"  {receiver.story}", "dim")
        return lines

    def _publishing(self) -> Text:
        line = Text()
        for publisher in self._publishers:
            line.append(publisher.topic, "bold").append(f" {publisher.offered:,} offered, ")
            pace = "all sent" if publisher.finished else f"{publisher.rate:,}/s"
            line.append(*(("held back", "bold yellow") if publisher.held else (pace, ""))).append("   ")
        left = self._clock.seconds - self._clock.elapsed
        return line.append(f"{max(0, left):.0f} s left", "dim")

    def _live_row(self, receiver: Receiver, bars: int) -> list[Cell]:
        state, pending, lags = receiver.state[0], max(0, receiver.unaccounted), self._lags[receiver]
        now = min(bars - 1, int(bars * self._clock.elapsed / self._clock.seconds))
        lags[now] = max(lags[now], pending / receiver.source.rate / (_LONGEST_STALL * self._clock.seconds))
        style = STATE_STYLES[state]
        chart = "".join(map(_bar, lags[: now + 1])), style
        return [(receiver.name, "bold"), receiver.policy, (state, style), chart, f"{pending:,}", *_counts(receiver)]


def _counts(receiver: Receiver) -> list[Cell]:
    return [f"{receiver.delivered:,}", _count(receiver.conflated, "cyan"), _count(receiver.lost, "red")]


def _count(count: int, style: str) -> Cell:
    return f"{count:,}", style if count else "dim"


def _bar(share: float) -> str:
    """On a root scale, so that a small lag shows beside a long stall."""
    return BARS[min(len(BARS) - 1, int(len(BARS) * share**0.5))]
