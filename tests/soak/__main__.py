"""Runs everything at once on both engines, and checks that accounting is exact and that nothing grows: `make soak`.

It runs in a network namespace of its own, so its multicast and its firewall rules reach nothing else.
"""

import argparse
import asyncio
import os
import random
import sys
import tempfile
from pathlib import Path

from bench.lan import Lan, isolated
from tests.soak import fabrics
from tests.soak.findings import Findings
from tests.soak.run import soak

INSIDE = "SOAK_HAS_OWN_NETWORK"
UDP_LOSS_PERCENT = 3


def main():
    parser = argparse.ArgumentParser(prog="make soak ARGS=", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="of the choices, not their timing")
    parser.add_argument("--accounting-only", action="store_true", help="for a run too short to level off")
    options = parser.parse_args()
    if INSIDE not in os.environ:
        command = isolated(sys.executable, "-m", "tests.soak", *sys.argv[1:])
        os.execve(command[0], command, os.environ | {INSIDE: "1"})
    print(f"{options.minutes:g} minutes, with --seed {options.seed}", flush=True)
    findings = Findings()
    with Lan() as lan, tempfile.TemporaryDirectory() as folder, fabrics.both(Path(folder), options.seed) as both:
        lan.here.drop("meta l4proto udp", UDP_LOSS_PERCENT, own=True)
        asyncio.run(soak(both, findings, options.minutes * 60, not options.accounting_only))
        print(f"{lan.here.dropped():,} datagrams were dropped on purpose")
    print(*findings.faults or ["no faults"], sep="\n")
    sys.exit(bool(findings.faults))


main()
