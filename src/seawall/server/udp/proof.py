"""Address validation, so that a node cannot be made to flood a third party.

A receiver proves that it listens at an address by echoing a cookie that was sent only there.
"""

import hmac
import secrets
from typing import Any

from seawall.wire.udp import packets
from seawall.wire.udp.packets import COOKIE_BYTES, Hello

MAX_HELLOS = 100


class Proof:
    """One receiver's progress in proving its own address and, for multicast, that it hears the group."""

    def __init__(self, needs_group: bool) -> None:
        self.hellos = 0
        self.has_address = False
        """Whether the receiver has shown that it hears what is sent to its own address."""
        self._secret = secrets.token_bytes(32)
        self._group_cookie = secrets.token_bytes(COOKIE_BYTES) if needs_group else packets.NO_COOKIE

    def challenges(self, hello: Hello, address: Any) -> tuple[bytes | None, bytes | None]:
        """The challenges to send to the address and to the group. Both are `None` once the proof is complete."""
        self.hellos += 1
        cookie = hmac.digest(self._secret, repr(address).encode(), "sha256")[:COOKIE_BYTES]
        self.has_address = hmac.compare_digest(hello.cookie, cookie)
        if not self.has_address:
            return packets.challenge(False, cookie), None
        if not hmac.compare_digest(hello.group_cookie, self._group_cookie):
            return None, packets.challenge(True, self._group_cookie)
        return None, None
