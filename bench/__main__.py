"""Runs Seawall's benchmarks beside its peers, and fails if a target is missed."""

import argparse
import signal
import sys
import time
import traceback

from bench import machine, report
from bench.scenario import Scenario, summary
from bench.scenarios import SCENARIOS


def main() -> int:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # unwinding stops the servers
    machine.prepare()
    print(machine.describe(), f"Figures are medians of {arguments.runs} round(s); faults are the worst.", flush=True)
    started = time.monotonic()
    failed = [scenario.name for scenario in arguments.scenarios if not passes(scenario, arguments.runs)]
    verdict = f"Failed: {', '.join(failed)}." if failed else "Every target is met."
    print(f"\n{verdict} The run took {time.monotonic() - started:.0f} s.")
    return 1 if failed else 0


def passes(scenario: Scenario, runs: int) -> bool:
    print(f"\n### {scenario.name}\n\n{scenario.load}\n", flush=True)
    try:
        rounds = scenario.measure(runs)
    except Exception:
        traceback.print_exc()
        print("A round did not finish.", flush=True)
        return False
    print(report.figures(summary(rounds)), report.targets(scenario.targets, rounds), sep="\n\n", flush=True)
    return all(target.met(rounds) for target in scenario.targets)


def parse_arguments() -> argparse.Namespace:
    names = ", ".join(scenario.name for scenario in SCENARIOS)
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SCENARIO", help=f"all by default: {names}; or scale, for scale-*")
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="rounds; each runs every server once")
    arguments = parser.parse_args()
    if arguments.runs < 1:
        parser.error("--runs must be at least 1")
    arguments.scenarios = [] if arguments.names else list(SCENARIOS)
    for name in arguments.names:
        found = [s for s in SCENARIOS if s.name == name] or [s for s in SCENARIOS if s.name.startswith(f"{name}-")]
        if not found:
            parser.error(f"there is no scenario {name!r}: choose from {names}")
        arguments.scenarios += found
    return arguments


if __name__ == "__main__":
    sys.exit(main())
