"""Stop signals that work even when the main thread does not.

An event loop handles a signal only on its next turn, and Python only between two bytecodes. Neither comes while the
main thread loads a large file or waits on a stuck disk. So a thread of its own hears the signals, and a `Deadline`
ends the process if the orderly stop never finishes.
"""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

LAST_WORDS_S = 0.5


def end_on(numbers: Iterable[int]) -> None:
    """Makes these signals end the process at once and in silence, for as long as it has nothing to clean up.

    Left alone, Ctrl-C would print a traceback, and a container's first process would ignore SIGTERM.
    """

    def end(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        os._exit(128 + number)

    for number in numbers:
        if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
            signal.signal(number, end)


@contextmanager
def handled_on_a_thread(numbers: Iterable[int], handle: Callable[[int], None]) -> Iterator[None]:
    """Calls `handle` with each signal's number, on another thread. It must not block.

    This takes the process's one wakeup descriptor, as an event loop does. So enter it after the loop has started, and
    do not call `add_signal_handler` within it. Once a signal has come, later ones are ignored after the block too, so
    that a repeat cannot cut the process's exit short.
    """
    ours, theirs = socket.socketpair()
    theirs.setblocking(False)
    signalled = False

    def listen() -> None:
        nonlocal signalled
        with ours:
            while received := ours.recv(1):
                if received[0] in handlers:
                    signalled = True
                    handle(received[0])

    wakeup = signal.set_wakeup_fd(theirs.fileno(), warn_on_full_buffer=False)
    handlers = {number: signal.signal(number, lambda number, frame: None) for number in numbers}
    listener = threading.Thread(target=listen, name="signals", daemon=True)
    listener.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(wakeup)
        theirs.shutdown(socket.SHUT_WR)
        listener.join()
        theirs.close()
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_IGN if signalled else handler)


class Deadline:
    """Ends the process, with no clean-up, if it is still there at a set time. Any thread may set it."""

    def __init__(self) -> None:
        self._timer: threading.Timer | None = None
        self._lock = threading.Lock()

    @property
    def is_set(self) -> bool:
        return self._timer is not None

    def set(self, after_s: float, status: int, last_words: Callable[[], None]) -> None:
        """Exits with `status` after `after_s`, replacing any earlier deadline.

        `last_words` is called first. It may block, as on a full pipe, so the exit waits only `LAST_WORDS_S` for it.
        """

        def expire() -> None:
            speaker = threading.Thread(target=last_words, daemon=True)
            try:
                speaker.start()
                speaker.join(LAST_WORDS_S)
            finally:
                os._exit(status)

        with self._lock:
            if self._timer:
                self._timer.cancel()
            self._timer = threading.Timer(after_s, expire)
            self._timer.daemon = True
            self._timer.start()
