"""The quick form of `make soak`, and that its checks can fail."""

import asyncio
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from seawall import Loss, Message, Put, Reset, Synced
from tests.soak import gauges
from tests.soak.books import MapBook, TopicBook
from tests.soak.levels import Levels
from tests.soak.writers import key_of, value_of


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_accounting_is_exact_with_everything_at_once():
    command = [sys.executable, "-m", "tests.soak", "--minutes=0.15", "--seed=1", "--accounting-only"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0 and "no faults" in result.stdout, result.stdout + result.stderr


def message(number):
    return Message(value_of(number), key_of(number), f"e-{number}")


@pytest.mark.parametrize(
    ("policy", "event", "complaint"),
    [
        ("spool", message(1), "came again"),
        ("spool", message(3), "skipped in silence"),
        ("drop", Loss(2, "", "e-4"), "skipped in silence"),
        ("conflate", message(5), "lacks the newest"),
        ("drop", Loss(5, "", "e-6"), "never published"),
        ("spool", Message({"n": 2, "pad": ""}, key_of(2), "e-2"), "damaged"),
    ],
)
def test_a_book_notices_a_wrong_event(policy, event, complaint):
    book = TopicBook(SimpleNamespace(sent=5), policy, "e-0")
    book.enter(message(1))
    with pytest.raises(AssertionError, match=complaint):
        book.enter(event)


def test_a_book_notices_a_copy_that_differs_or_goes_back():
    book = MapBook(SimpleNamespace(idle=True, entries={key_of(17): value_of(17)}))
    for event in Reset(""), Put(key_of(1), value_of(1), ""), Synced("e-1"):
        book.enter(event)
    assert not book.complete
    book.enter(Put(key_of(17), value_of(17), "e-2"))
    assert book.complete
    with pytest.raises(AssertionError, match="went back"):
        book.enter(Put(key_of(1), value_of(1), "e-3"))


async def test_a_task_counts_only_if_it_lasts():
    client, counts = gauges.Client(), []
    lasting = asyncio.create_task(asyncio.Event().wait())
    for _ in range(2):
        brief = asyncio.create_task(asyncio.sleep(0))
        counts.append(client.read()["client", "tasks"])
        await brief
    lasting.cancel()
    assert counts == [0, 2]  # with the test's own


def test_a_slow_leak_is_a_fault_and_a_warm_up_or_a_mob_is_not():
    levels = Levels(1200)
    for at in range(1200):
        mob = 200 * (at > 1150)
        levels.add(at, {("leaky", "memory, MiB"): 60 + at / 100, ("sound", "memory, MiB"): min(at / 10, 50) + mob})
    assert [fault.split(":")[0] for fault in levels.faults()] == ["leaky"]


def test_segments_that_rise_and_fall_are_no_fault_unless_some_are_never_deleted():
    levels = Levels(1200)
    for at in range(1200):
        written_mib = at / 6
        held_mib = 12 + written_mib % 16
        levels.add(at, {("leaky", "segments, MiB"): held_mib + written_mib / 2, ("sound", "segments, MiB"): held_mib})
    assert [fault.split(":")[0] for fault in levels.faults()] == ["leaky"]
