"""The handler that logs what an event loop's callbacks raise."""

import gc
import weakref

from seawall.server.process.logs import LoopFailures


class Payload:
    """Stands for a user's value that a failed callback was given."""


def test_a_failed_callbacks_values_are_freed_without_the_cyclic_collector():
    handler, payload = LoopFailures(), Payload()
    alive = weakref.ref(payload)
    handler(None, {"message": "failed", "exception": RuntimeError()})  # pytest keeps the one record that is logged
    gc.disable()
    try:
        handler(None, {"message": "failed", "exception": RuntimeError(payload)})
        del payload
        assert alive() is None
    finally:
        gc.enable()
