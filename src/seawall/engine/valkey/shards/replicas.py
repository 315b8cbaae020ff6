"""Works out from a primary's INFO which of its replicas are behind. It does no I/O, and is given the time."""

import re
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from seawall.base.quantities import format_size
from seawall.engine.contract import Replica
from seawall.engine.valkey.net.address import Endpoint
from seawall.engine.valkey.net.info import number

SLOW_AFTER_S = 2.0
"""A replica that lags by more than this is slow. Even a healthy one may report its offset only once a second."""
FORGET_AFTER_S = 60.0

_LINK_FIELD = re.compile(r"(?:slave|replica)\d+")


class Link(NamedTuple):
    """A replica's connection, as its primary describes it."""

    endpoint: Endpoint
    online: bool
    """Whether it has finished its first full sync."""
    offset: int
    """How many bytes of the replication stream it has acknowledged."""


def links_of(info: Mapping[str, str]) -> list[Link]:
    links = []
    for name in filter(_LINK_FIELD.fullmatch, info):
        fields = dict(field.split("=", 1) for field in info[name].split(",") if "=" in field)
        endpoint = Endpoint(fields.get("ip", "?"), number(fields, "port"))
        links.append(Link(endpoint, fields.get("state", "online") == "online", number(fields, "offset")))
    return links


class Replicas:
    """The replicas that one primary has, or had in the last minute."""

    def __init__(self, primary: str) -> None:
        self.by_address: dict[str, Replica] = {}
        self.links: list[Link] = []
        self.online: list[Endpoint] = []
        self._primary = primary
        self._offsets: deque[tuple[float, int]] = deque(maxlen=2400)  # a time, and the primary's offset then
        self._seen: dict[str, tuple[float, int]] = {}  # when each was last connected, and its offset then

    def judge(self, info: Mapping[str, str], now: float) -> None:
        """Updates each replica's lag, which is the age of the oldest write that it has not acknowledged."""
        head = number(info, "master_repl_offset")
        if not self._offsets or self._offsets[-1][1] != head:
            self._offsets.append((now, head))
        self.links = links_of(info)
        self.online = [link.endpoint for link in self.links if link.online]
        is_online = {}
        for link in self.links:
            address = f"{link.endpoint.host}:{link.endpoint.port}"
            is_online[address], self._seen[address] = link.online, (now, link.offset)
        self._seen = {address: seen for address, seen in self._seen.items() if now - seen[0] < FORGET_AFTER_S}
        lowest = min((offset for _, offset in self._seen.values()), default=head)
        while len(self._offsets) > 1 and self._offsets[0][1] <= lowest:
            self._offsets.popleft()

        was_behind = {address for address, replica in self.by_address.items() if replica.reason}
        self.by_address = {}
        for address, (_, offset) in self._seen.items():
            lag = now - next((time for time, reached in self._offsets if reached > offset), now)
            if address not in is_online:
                reason = "it has lost its link to its primary"
            elif not is_online[address]:
                reason = "it is copying all of its primary's data"
            else:
                reason = f"it is {lag:.1f} s and {format_size(head - offset)} behind its primary"
            is_behind = lag > (0.6 if address in was_behind else 1) * SLOW_AFTER_S
            self.by_address[address] = Replica(self._primary, reason if is_behind else "", max(0, head - offset), lag)
