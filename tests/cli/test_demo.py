import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from seawall import Error
from seawall.cli.demo.show import check
from tests.support.waiting import wait_until


@pytest.fixture
def temporary(tmp_path):
    (tmp_path / "temporary").mkdir()
    return tmp_path / "temporary"


def is_running(pid):
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def test_it_shows_each_policy_and_its_counts_add_up(start_command, temporary):
    env = {"TMPDIR": str(temporary), "SEAWALL_TOKEN": "another", "SEAWALL_PORT": "nonsense"}
    report = start_command("demo", "--seconds", 4, env=env).ended().out.decode()
    assert "\x1b" not in report
    rows = [line.replace(",", "").split() for line in report.split("+ PENDING\n")[1].split("\n\n")[0].splitlines()]
    assert {row[1] for row in rows} == {"spool", "conflate", "drop", "disconnect", "block"}
    for _, policy, *counts in rows:
        offered, delivered, conflated, lost, pending = map(int, counts)
        assert offered == delivered + conflated + lost + pending > 0
        assert (conflated > 0, lost > 0) == (policy == "conflate", policy == "drop")
    assert list(temporary.iterdir()) == []


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_it_leaves_nothing_behind_however_it_ends(start_command, temporary, terminal, ending, status):
    demo = start_command("demo", stdout=terminal.device, env={"TMPDIR": str(temporary), "TERM": "xterm"})
    wait_until(lambda: "s left" in terminal.shown())
    (node,) = Path(f"/proc/{demo.process.pid}/task/{demo.process.pid}/children").read_text().split()
    assert list(temporary.iterdir())
    demo.process.send_signal(ending)
    assert demo.ended(status).err == ""
    wait_until(lambda: not is_running(node))
    assert list(temporary.iterdir()) == []


@pytest.mark.parametrize(
    ("fault", "message"),
    [({"unaccounted": 3}, "out by 1"), ({"in_order": False}, "out of order"), ({"conflated": 1}, "missed messages")],
)
def test_it_fails_on_counts_that_are_wrong(fault, message):
    sound = {"name": "r", "policy": "spool", "unaccounted": 2, "in_order": True, "lost": 0, "conflated": 0}
    check([SimpleNamespace(**sound)], {"r": 2})
    with pytest.raises(Error, match=message):
        check([SimpleNamespace(**sound | fault)], {"r": 2})
