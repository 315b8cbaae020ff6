"""A scenario: what to run, and the targets that its figures must meet.

Each round runs every subject once, so that a change in the machine's speed falls on them all.
"""

import math
import operator
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from bench.servers import PLAIN_WRITES

Figures = dict[str, float]
Results = dict[str, Figures]
Reading = Callable[[Results], float]

FAULTS = ("missing", "misordered", "wrong", "missing for stalled", "unflagged", "flagged early", "unanswered")
"""Figures that must be zero for Seawall in every round."""

_COMPARISONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


@dataclass(frozen=True)
class Target:
    """With no comparison, it is a figure to show."""

    label: str
    read: Reading
    comparison: str | None = None
    bound: float = 0
    over_rounds: Callable[[list[float]], float] = statistics.median

    def measured(self, rounds: list[Results]) -> float:
        """A ratio is taken within each round, where the machine's speed is most alike."""
        return self.over_rounds(list(map(self.read, rounds)))

    def met(self, rounds: list[Results]) -> bool:
        return self.comparison is None or _COMPARISONS[self.comparison](self.measured(rounds), self.bound)


@dataclass(frozen=True)
class Scenario:
    name: str
    load: str
    subjects: Mapping[str, Callable[[], Figures]]
    """One round of each. Seawall's have names that start with `seawall`, and the rest are peers."""
    own_targets: Sequence[Target]

    @property
    def targets(self) -> list[Target]:
        return [*self.own_targets, Target("Seawall's faults", _faults, "at most", 0, max)]

    def only(self, subject: str) -> "Scenario":
        """For tuning. Most targets compare subjects, so only the check for faults is kept."""
        return Scenario(self.name, self.load, {subject: self.subjects[subject]}, [])

    def measure(self, runs: int) -> list[Results]:
        return [{name: run() for name, run in self.subjects.items()} for _ in range(runs)]


def summary(rounds: list[Results]) -> Results:
    return {name: _summary([figures[name] for figures in rounds]) for name in rounds[0]}


def each(names: Sequence[str], run: Callable[..., Figures], **options: object) -> dict[str, Callable[[], Figures]]:
    """Subjects that differ only in the name that `run` is given."""
    return {name: lambda name=name: run(name, **options) for name in names}


def figure(name: str, of: str = "seawall") -> Reading:
    return lambda results: results[of][name]


def ratio(name: str, to: str | None = None, of: str = "seawall") -> Reading:
    """One subject's figure over another's, which is by default the highest peer's."""

    def read(results: Results) -> float:
        peers = [to] if to else [subject for subject in results if not _is_ours(subject) and subject != PLAIN_WRITES]
        other = max(results[subject][name] for subject in peers)
        return results[of][name] / other if other > 0 else math.nan  # which meets no target

    return read


def _is_ours(subject: str) -> bool:
    return subject.startswith("seawall")


def _faults(results: Results) -> float:
    return sum(figures.get(fault, 0) for subject, figures in results.items() if _is_ours(subject) for fault in FAULTS)


def _summary(rounds: list[Figures]) -> Figures:
    return {name: (max if name in FAULTS else statistics.median)([r[name] for r in rounds]) for name in rounds[0]}
