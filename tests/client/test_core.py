"""The session's core, with no event loop and no socket."""

import math
from concurrent.futures import Future
from time import monotonic

import hiredis
import pytest

from seawall import OutcomeUnknown, Unavailable
from seawall.client.connection.core import Driver, SessionCore
from seawall.client.connection.packer import parsed


@pytest.fixture
def core():
    core = SessionCore(Driver(), Future, 10)
    core.connected = True
    return core


def written(core, blocked=False):
    """The name and first argument of each command that the core has to write."""
    data = b"".join(piece for pieces in iter(lambda: core.outgoing(monotonic(), blocked), []) for piece in pieces)
    return [(command[0], int(command[1])) for command in parsed(hiredis.Reader(), data)]


def test_only_unanswered_requests_are_sent_again_and_they_keep_their_ids(core):
    first, second, cancelled = [core.call(b"SW.DEL", [b"k"], True, None).answer for _ in range(3)]
    cancelled.cancel()
    assert written(core) == [(b"SW.DONE", 1), (b"SW.DEL", 1), (b"SW.DEL", 2)]
    core.received([[1, 7]])
    core.signal(b"SW.CANCEL", [9])
    core.connection_lost("it broke")
    assert written(core) == []
    core.connected = True
    assert written(core) == [(b"SW.DONE", 2), (b"SW.DEL", 2)]
    core.received([[2, 8]])
    assert (first.result(0), second.result(0)) == (7, 8)


def test_a_request_that_waits_does_not_make_the_node_keep_the_results_of_later_writes(core):
    core.request(b"SW.CHANGES", [], False, math.inf, monotonic(), False)
    core.call(b"SW.DEL", [b"k"], True, None)
    assert written(core) == [(b"SW.CHANGES", 1), (b"SW.DONE", 2), (b"SW.DEL", 2)]
    core.received([[2, 0]])
    core.heartbeat()
    assert written(core) == [(b"SW.DONE", 3)]


def test_signals_go_ahead_of_requests_and_pass_a_full_socket(core):
    core.call(b"SW.GET", [b"k"], False, None)
    core.signal(b"SW.CANCEL", [8])
    assert written(core, blocked=True) == [(b"SW.CANCEL", 8)]
    core.signal(b"SW.CANCEL", [9])
    assert written(core) == [(b"SW.CANCEL", 9), (b"SW.GET", 1)]


def test_at_its_deadline_only_a_write_that_was_sent_has_an_unknown_outcome(core):
    requests = [core.call(b"SW.DEL", [b"k"], True, 100), core.call(b"SW.GET", [b"k"], False, 100)]
    written(core)
    requests += core.call(b"SW.DEL", [b"k"], True, 100), core.call(b"SW.GET", [b"k"], False, 300)
    core.expire(monotonic() + 200, "it is late")
    assert [type(request.answer.exception(0)) for request in requests[:3]] == [OutcomeUnknown, Unavailable, Unavailable]
    assert written(core) == [(b"SW.GET", 4)]
