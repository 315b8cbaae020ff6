"""Calls end when they are cancelled, or at their timeout, whatever step they have reached."""

import asyncio

import pytest
import uvloop

import seawall


async def cancelled_after(steps, work):
    """Whether the task was still running, and how it ended."""
    task = asyncio.ensure_future(work)
    for _ in range(steps):
        await asyncio.sleep(0)
    return task.cancel(), (await asyncio.gather(task, return_exceptions=True))[0]


async def test_an_update_can_be_cancelled_at_any_step(fabric):
    for steps in range(1, 20):
        running, outcome = await cancelled_after(steps, fabric.map("m").update("k", lambda n: n + 1, default=0))
        assert isinstance(outcome, asyncio.CancelledError) == running


async def test_an_update_whose_function_hangs_times_out_and_says_why(fabric):
    with pytest.raises(seawall.Overloaded, match="the function was still running"):
        await fabric.map("m").update("k", lambda _: asyncio.Event().wait(), timeout=0.5)
    assert await fabric.map("m").update("k", lambda old: [old]) == [None]


async def test_a_timeout_of_the_functions_own_is_raised_as_it_is(fabric):
    with pytest.raises(TimeoutError):
        await fabric.map("m").update("k", lambda _: asyncio.wait_for(asyncio.Event().wait(), 0))


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_connecting_to_a_private_node_can_be_cancelled_at_any_step(run):
    async def cancel_at_each_step():
        for steps in range(20):
            _, outcome = await cancelled_after(steps, seawall.connect("memory://"))
            assert isinstance(outcome, seawall.Fabric | asyncio.CancelledError)
            if isinstance(outcome, seawall.Fabric):
                await outcome.close()

    run(cancel_at_each_step())
