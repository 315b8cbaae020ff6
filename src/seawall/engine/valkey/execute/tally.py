"""Counts what a node asks of one partition."""

import math

from seawall.engine.contract import Work
from seawall.engine.valkey.execute.jobs import Call


class Tally:
    """Running totals of one partition's steps and bytes, from which the node reports where the load is."""

    __slots__ = ("_reads", "_replica_reads", "_size", "_writes")

    def __init__(self) -> None:
        self._reads = self._replica_reads = self._writes = self._size = 0

    def add(self, call: Call, room_left: int, wrote: bool, on_replica: bool = False) -> None:
        """Counts a call that was answered.

        It leaves out the engine's own jobs, which are urgent or have no deadline.
        """
        steps, self._size = len(call.steps), self._size + call.room - room_left
        for group in call.groups:
            if group.job.deadline == math.inf or group.job.urgent:
                steps -= len(group.places)
            elif wrote:
                self._size += group.payload
        if wrote:
            self._writes += steps
        elif on_replica:
            self._replica_reads += steps
        elif steps > 0:
            self._reads += steps

    def work(self, primary: str) -> Work:
        return Work(primary, self._reads, self._replica_reads, self._writes, self._size)
