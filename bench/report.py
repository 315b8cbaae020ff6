"""Results as Markdown tables."""

from collections.abc import Sequence

from bench.scenario import Results, Target


def figures(results: Results) -> str:
    names = list(dict.fromkeys(name for found in results.values() for name in found))
    rows = [[subject, *(_number(found[n]) if n in found else "" for n in names)] for subject, found in results.items()]
    return _table(["", *names], rows)


def targets(targets: Sequence[Target], rounds: list[Results]) -> str:
    rows = []
    for target in targets:
        verdict = [f"{target.comparison} {_number(target.bound)}", "met" if target.met(rounds) else "**MISSED**"]
        rows.append([target.label, _number(target.measured(rounds)), *(verdict if target.comparison else ["none", ""])])
    return _table(["", "measured", "target", "verdict"], rows)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _table(head: list[str], rows: list[list[str]]) -> str:
    first, *rest = (max(3, *map(len, column)) for column in zip(head, *rows, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in rest)]
    lines = ([row[0].ljust(first), *map(str.rjust, row[1:], rest)] for row in (head, rule, *rows))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
