"""The tables of a connection's states hold together, and a socket does what its row permits."""

import asyncio
import contextlib
import socket
import time
from typing import get_args

import pytest

from seawall.server.net.buffered import BufferedSocket, BufferTotals
from seawall.server.net.states import INPUT_STATES, STATES, Event, InputEvent, InputState, State
from tests.support.waiting import until

LARGE = bytes(range(256)) * 16_384  # more than a socket's buffers take


def reachable(state):
    found, left = set(), [state]
    while left:
        found.add(state := left.pop())
        left += set(STATES[state].moves.values()) - found
    return found


def test_every_state_and_event_is_listed_and_reachable():
    assert reachable("connecting") == STATES.keys() == set(get_args(State))
    assert {event for row in STATES.values() for event in row.moves} == set(get_args(Event))
    assert INPUT_STATES.keys() == set(get_args(InputState))
    assert {event for moves in INPUT_STATES.values() for event in moves} == set(get_args(InputEvent))


@pytest.mark.parametrize("state", STATES)
def test_each_row_keeps_the_rules(state):
    row = STATES[state]
    assert row.moves.get("end", state) == "closed"
    assert row.direct == (row.open and not row.blocked)
    assert ("finish" in row.moves) == row.open and ("room" in row.moves) == row.blocked
    assert not (row.blocked and "shut" in row.moves)
    if state != "connecting" and not row.open:
        assert not any(STATES[later].open for later in reachable(state))


def test_input_can_end_in_any_state_and_never_starts_again():
    assert {moves.get("eof", state) for state, moves in INPUT_STATES.items()} == {"ended"}
    assert not INPUT_STATES["ended"]


class Traced(BufferedSocket):
    """Records its states, and checks each against the table."""

    def __init__(self, sock, totals):
        super().__init__(sock, totals, linger_s=5)
        self.states, self.lost = [], None

    def _move(self, event):
        if moved := super()._move(event):
            self.states.append(self._state)
        assert (self.open, self.blocked, self.direct() is not None) == STATES[self._state][:3]
        return moved

    def _on_lost(self, reason):
        self.lost = reason


@pytest.fixture
async def pair():
    ours, theirs = socket.socketpair()
    totals = BufferTotals()
    _, connection = await asyncio.get_running_loop().connect_accepted_socket(lambda: Traced(ours, totals), ours)
    reader, writer = await asyncio.open_connection(sock=theirs)
    yield connection, reader
    writer.close()
    await until(lambda: connection.lost)
    assert connection.states[-1] == "closed" and totals.output == connection.outbox_size == 0


async def test_frames_keep_their_order_while_the_socket_is_full(pair):
    connection, reader = pair
    assert connection.write(b"first")
    assert not connection.write(LARGE) and not connection.send([b"a", b"b"]) and not connection.write(b"last")
    assert await reader.readexactly(len(LARGE) + 11) == b"first" + LARGE + b"ablast"
    await until(lambda: not connection.blocked)
    assert set(connection.states) == {"open", "blocked"}


async def test_finishing_sends_the_outbox_and_nothing_later(pair):
    connection, reader = pair
    connection.write(LARGE)
    connection.finish("done")
    assert connection.write(b"too late")
    assert await reader.read() == LARGE
    assert connection.states[:3] == ["open", "blocked", "flushing"]
    assert connection.states[-2:] == ["closing", "lingering"]


async def test_only_the_last_deadline_counts_whether_it_is_earlier_or_later(pair):
    connection, fired, began = pair[0], [], time.monotonic()
    connection.arm(1000, fired.append, "replaced by an earlier one")
    connection.arm(0.001, fired.append, "cleared")
    connection.arm(None)
    connection.arm(0.002, fired.append, "replaced by a later one")
    connection.arm(0.05, lambda: fired.append(time.monotonic()))
    await until(lambda: fired)
    assert len(fired) == 1 and fired[0] > began + 0.04


async def test_cutting_off_drops_the_outbox_and_keeps_the_first_reason(pair):
    connection, reader = pair
    connection.write(LARGE)
    connection.cut_off("first")
    connection.finish("second")
    assert len(await reader.read()) < len(LARGE)
    assert connection.states == ["open", "blocked", "closed"] and connection.lost == "cut off: first"


async def test_no_frame_overtakes_an_outbox_that_a_closing_transport_will_not_send():
    class Eager(Traced):
        def resume_writing(self):
            super().resume_writing()
            self.write(b"a later event")

    (ours, theirs), loop = socket.socketpair(), asyncio.get_running_loop()
    transport, connection = await loop.connect_accepted_socket(lambda: Eager(ours, BufferTotals()), ours)
    reader, writer = await asyncio.open_connection(sock=theirs)
    connection.write(LARGE)
    writer.write_eof()
    await until(transport.is_closing)
    with contextlib.closing(writer):
        assert LARGE.startswith(await reader.read())
