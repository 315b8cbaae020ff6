import asyncio

import pytest

from seawall.base import backoff
from seawall.base.futures import checked, from_callback
from seawall.base.polling import Poll
from seawall.errors import Invalid


def test_backoff_doubles_up_to_its_cap():
    assert [backoff.doubled(attempt, 0.25, 3) for attempt in (0, 1, 2, 3, 4, 10_000)] == [0.25, 0.5, 1, 2, 3, 3]


async def test_a_poll_ends_at_its_limit():
    poll = Poll(0, pauses=2)
    assert [await poll.again() for _ in range(4)] == [True, True, False, False]
    assert not await Poll(60, timeout_s=0).again()


async def test_a_poll_ends_once_its_condition_is_true():
    answers = [False, False, True, False]
    await Poll(0).until(lambda: answers.pop(0))
    assert answers == [False]


async def test_a_callback_may_come_at_once_twice_or_after_a_cancel():
    assert await from_callback(lambda then: (then(1), then(2))) == 1
    callbacks = []
    future = from_callback(callbacks.append)
    future.cancel()
    callbacks[0](1)
    with pytest.raises(asyncio.CancelledError):
        await future


def test_the_first_error_of_a_batch_is_raised_as_a_copy():
    assert checked([1, None]) == [1, None]
    first = Invalid("first")
    with pytest.raises(Invalid, match="first"):
        checked([1, first, Invalid("second")])
    assert first.__traceback__ is None
