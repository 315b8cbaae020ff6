"""What went wrong. A fault is noted and the run goes on, so that one run can show several."""

import contextlib
import logging
import traceback

ENOUGH = 20


class Findings(logging.Handler):
    """As a handler, it takes each error that the client or asyncio logs for a fault."""

    def __init__(self):
        super().__init__(logging.ERROR)
        self.faults = []

    @property
    def enough(self):
        return len(self.faults) >= ENOUGH

    def add(self, fault, detail=""):
        self.faults.append(f"FAULT {fault}")
        print(self.faults[-1], detail, sep="\n", flush=True)

    @contextlib.contextmanager
    def about(self, subject):
        try:
            yield
        except Exception as error:
            self.add(f"{subject}: {error!r}", traceback.format_exc(-3))

    def emit(self, record):
        self.add(f"the client logged: {record.getMessage()}", self.format(record))
