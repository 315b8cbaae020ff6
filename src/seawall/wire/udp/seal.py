"""Encrypts and authenticates datagrams with ChaCha20-Poly1305.

A key is made for one subscription or one group, and is never stored. The nonce is the direction and the sender's count
of the datagrams that it has sealed.
"""

import secrets
from struct import Struct

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

VERSION = b"\x01"
ID = slice(0, 9)
"""Where a datagram names its key."""

_HEADER = Struct("!9sQ")
_FROM_NODE, _FROM_CLIENT = b"node", b"clnt"
SEAL_SIZE = _HEADER.size + 16


class Seal:
    """One end's use of a key: `close` encrypts a packet, and `open` decrypts a datagram."""

    __slots__ = ("_cipher", "_mine", "_newest", "_sealed", "_theirs", "fresh", "id", "key")

    def __init__(self, id: bytes, key: bytes, at_node: bool = False) -> None:
        self.id, self.key = id, key
        self.fresh = False
        """Whether the datagram last opened was sealed after all those opened before it, and so is no replay."""
        self._cipher = ChaCha20Poly1305(key)
        self._mine, self._theirs = (_FROM_NODE, _FROM_CLIENT) if at_node else (_FROM_CLIENT, _FROM_NODE)
        self._sealed, self._newest = 0, b""

    @classmethod
    def new(cls) -> "Seal":
        return cls(VERSION + secrets.token_bytes(8), ChaCha20Poly1305.generate_key(), at_node=True)

    def close(self, packet: bytes) -> bytes:
        self._sealed += 1
        header = _HEADER.pack(self.id, self._sealed)
        return header + self._cipher.encrypt(self._mine + header[ID.stop :], packet, header)

    def open(self, datagram: bytes) -> bytes | None:
        """The packet in a datagram, or `None` if the other end did not seal exactly these bytes with this key."""
        if len(datagram) < SEAL_SIZE:
            return None
        header, count = datagram[: _HEADER.size], datagram[ID.stop : _HEADER.size]
        try:
            packet = self._cipher.decrypt(self._theirs + count, datagram[_HEADER.size :], header)
        except InvalidTag:
            return None
        self.fresh = count > self._newest
        if self.fresh:
            self._newest = count
        return packet
