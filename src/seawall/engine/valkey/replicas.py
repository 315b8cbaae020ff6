"""Judges from a primary's INFO which of its replicas are behind. It does no I/O, and is handed the time."""

from collections import deque

from seawall.engine.contract import Replica
from seawall.engine.valkey.address import Endpoint
from seawall.wire.quantities import format_size

SLOW_AFTER = 2.0
"""A replica reports once a second when nothing asks it to."""
FORGET_AFTER = 60.0


class Replicas:
    def __init__(self, primary: str) -> None:
        self.by_address: dict[str, Replica] = {}
        self.online: list[Endpoint] = []
        self._primary = primary
        self._offsets: deque[tuple[float, int]] = deque(maxlen=2400)  # the primary's, and when
        self._seen: dict[str, tuple[float, int]] = {}  # when each was last connected, and its offset then

    def judge(self, info: dict[str, str], now: float) -> None:
        head = int(info["master_repl_offset"])
        if not self._offsets or self._offsets[-1][1] != head:
            self._offsets.append((now, head))
        states, self.online = {}, []
        for number in range(int(info["connected_slaves"])):
            replica = dict(field.split("=", 1) for field in info.get(f"slave{number}", "").split(",") if "=" in field)
            if replica:
                address = f"{replica['ip']}:{replica['port']}"
                states[address], self._seen[address] = replica["state"], (now, int(replica["offset"]))
                if replica["state"] == "online":
                    self.online.append(Endpoint(replica["ip"], int(replica["port"])))
        self._seen = {address: seen for address, seen in self._seen.items() if now - seen[0] < FORGET_AFTER}
        lowest = min((offset for _, offset in self._seen.values()), default=head)
        while len(self._offsets) > 1 and self._offsets[0][1] <= lowest:
            self._offsets.popleft()

        was_behind = {address for address, replica in self.by_address.items() if replica.reason}
        self.by_address = {}
        for address, (_, offset) in self._seen.items():
            lag = now - next((time for time, reached in self._offsets if reached > offset), now)
            if address not in states:
                reason = "it has lost its link to its primary"
            elif states[address] != "online":
                reason = "it is copying all of its primary's data"
            else:
                reason = f"it is {lag:.1f} s and {format_size(head - offset)} behind its primary"
            is_behind = lag > (0.6 if address in was_behind else 1) * SLOW_AFTER
            self.by_address[address] = Replica(self._primary, reason if is_behind else "", max(0, head - offset), lag)
