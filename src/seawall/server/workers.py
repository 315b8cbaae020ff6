"""`--workers`: several nodes behind one port, each in its own process. The kernel shares out the connections."""

import contextlib
import dataclasses
import logging
import multiprocessing
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

from seawall.admission.readiness import SHARED_TIMES, Readiness
from seawall.errors import Error
from seawall.server import logs, running
from seawall.server.listener import bind
from seawall.server.settings import Settings

log = logging.getLogger("seawall")

MAX_PAUSE = 10.0
STOP_SECONDS = 25.0

_context = multiprocessing.get_context("spawn")


class _Stopped(BaseException):
    """A signal came."""


class Worker:
    def __init__(self, settings: Settings, checks: Any, number: int) -> None:
        settings = dataclasses.replace(settings, worker=number)
        self._news, theirs = _context.Pipe(duplex=False)
        self.process = _context.Process(target=_work, args=(settings, checks, theirs))
        self.process.start()
        self.started = time.monotonic()
        theirs.close()

    def url(self) -> str:
        """Waits until it listens, or raises why it does not."""
        with self._news:
            try:
                news = self._news.recv()
            except EOFError:
                news = Error("a worker ended as it started")
        if isinstance(news, Error):
            raise news
        return str(news)


def run(settings: Settings, on_listening: Callable[[str], None]) -> None:
    """Replaces a worker that dies. Returns once a signal has stopped them all."""
    workers: list[Worker] = []
    checks = _context.RawArray("d", SHARED_TIMES)
    for stop_signal in running.STOP_SIGNALS:
        signal.signal(stop_signal, _stop)
    with contextlib.ExitStack() as held, contextlib.suppress(_Stopped):
        settings = _reserve(settings, held)
        try:
            workers.append(Worker(settings, checks, 0))
            url = workers[0].url()  # alone, since it may have to make the fabric
            for number in range(1, settings.workers):
                workers.append(Worker(settings, checks, number))
            for worker in workers[1:]:
                worker.url()
            on_listening(url)
            _supervise(settings, checks, workers)
        finally:
            _stop_all(workers)


def _supervise(settings: Settings, checks: Any, workers: list[Worker]) -> None:
    pause = 0.0
    while True:
        wait([worker.process.sentinel for worker in workers])
        for place, worker in enumerate(workers):
            if not worker.process.is_alive():
                log.warning(
                    "worker %s ended with status %s; starting another", worker.process.pid, worker.process.exitcode
                )
                pause = min(2 * pause + 0.1, MAX_PAUSE) if time.monotonic() - worker.started < MAX_PAUSE else 0
                time.sleep(pause)
                workers[place] = Worker(settings, checks, place)
                try:
                    workers[place].url()
                except Error as error:
                    log.error("%s", error)


def _stop(number: int, frame: object) -> None:
    raise _Stopped


def _stop_all(workers: list[Worker]) -> None:
    def pass_on(*signalled: object) -> None:
        for worker in workers:
            worker.process.terminate()

    for number in running.STOP_SIGNALS:
        signal.signal(number, pass_on)
    pass_on()
    deadline = time.monotonic() + STOP_SECONDS
    for worker in workers:
        worker.process.join(max(0, deadline - time.monotonic()))
        worker.process.kill()


def _reserve(settings: Settings, held: contextlib.ExitStack) -> Settings:
    """Holds the ports for the workers. Each is first bound unshared, so that one in use is not joined by mistake."""
    numbers: dict[str, Any] = {}
    for name, number in settings.ports.items():
        for probe in bind(settings.host, number, name, shared=False):
            with probe:
                numbers[name] = probe.getsockname()[1]
        for sock in bind(settings.host, numbers[name], name, shared=True):
            held.enter_context(sock)
    return dataclasses.replace(settings, **numbers)


def _work(settings: Settings, checks: Any, news: Connection) -> None:
    logs.start(settings.log_level, settings.log_format)
    supervisor = multiprocessing.parent_process()
    assert supervisor
    try:
        running.run(settings, news.send, supervisor.sentinel, Readiness(checks))
    except Error as error:
        news.send(error)
