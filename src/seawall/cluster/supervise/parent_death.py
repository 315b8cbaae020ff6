"""Runs a command that gets SIGTERM when the thread that started it ends, however that happens. Linux only.

This file is also the script that does it, in a fresh interpreter: `preexec_fn` is not safe in a process with threads.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def with_parent_death_signal(command: list[str]) -> list[str]:
    return [sys.executable, "-I", "-S", __file__, str(os.getpid()), *command] if sys.platform == "linux" else command


def _become(parent: int, command: list[str]) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))
    if os.getppid() == parent:  # or else it has ended already, and no signal will come
        os.execvp(command[0], command)


if __name__ == "__main__":
    _become(int(sys.argv[1]), sys.argv[2:])
