"""How a feed's events and notices look on the wire, for Redis subscribers and for Seawall's own clients."""

from collections.abc import Iterator, Sequence
from typing import Protocol, cast

from seawall.errors import Error
from seawall.wire import resp
from seawall.wire.resp import failures

LATE_AFTER_S = 0.5
"""A watcher that lags by this much gets a `state` notice while it is still live, and treats its copy as stale."""


class Framing(Protocol):
    """Encodes a feed's events for one protocol."""

    format: bytes
    """The key for caching encoded events. Framings with equal formats must encode an event to the same bytes."""

    def encode(
        self, numbers: Sequence[int], stamps: list[int], keys: list[bytes | None], values: list[bytes | None]
    ) -> list[bytes]:
        """Returns pieces to be joined. Every event has as many pieces, so the list can be sliced by event."""


class Notices(Protocol):
    """Encodes what a receiver is told besides events. Redis's pub/sub has no such messages. Each call returns bytes."""

    def header(self, now: int, numbers: int | Sequence[int], count: int) -> bytes:
        """What goes before `count` encoded events. `numbers` is the first event's number, or else all of them."""

    def loss(self, count: int | None, after: int, reason: str) -> bytes:
        """`count` events were skipped, or an unknown number if it is `None`. The feed goes on after event `after`."""

    def reset(self, after: int, reason: str) -> bytes:
        """The watcher must discard its copy of the map, since a snapshot follows."""

    def encode_entries(self, keys: list[bytes], values: list[bytes]) -> list[bytes]:
        """One piece for each entry of a snapshot. Watchers whose framings have the same format share them."""

    def entries_header(self, count: int) -> bytes:
        """What goes before `count` encoded entries."""

    def synced(self, number: int) -> bytes:
        """The snapshot is complete, and the watcher's copy is the map as of event `number`."""

    def state(self, state: str, reason: str, events: int, size: int, seconds: float) -> bytes:
        """The receiver's state, and its lag in events, bytes and seconds."""

    def epoch(self, epoch: bytes) -> bytes:
        """Later event numbers belong to this epoch of the log."""

    def end(self, error: Error) -> bytes:
        """The feed has ended, because of this error."""


class RedisFraming:
    """Events as Redis's `message` or `pmessage`. Its `format` is also the bytes that start each message."""

    __slots__ = ("format",)

    def __init__(self, version: int, topic: bytes, pattern: bytes | None = None) -> None:
        words = (b"message", topic) if pattern is None else (b"pmessage", pattern, topic)
        self.format = resp.push(*words, None, version=version).removesuffix(resp.NULL[version])

    def encode(
        self, numbers: Sequence[int], stamps: list[int], keys: list[bytes | None], values: list[bytes | None]
    ) -> list[bytes]:
        messages = cast(list[bytes], values)  # a topic has no deletes
        if len(messages) == 1:
            return [b"%b$%d\r\n%b\r\n" % (self.format, len(messages[0]), messages[0])]
        pieces = [b"\r\n"] * (3 * len(messages))
        pieces[::3] = _each(list(map(len, messages)), b"$%d\r\n", self.format)
        pieces[1::3] = messages
        return pieces


class NativeFraming:
    """The `Framing` and the `Notices` of the native protocol, as docs/protocol.md describes them."""

    __slots__ = ("_feed", "_header")
    format = b""

    def __init__(self, feed: int) -> None:
        self._feed = feed
        self._header = b">5\r\n+events\r\n:%d\r\n" % feed

    def encode(
        self, numbers: Sequence[int], stamps: list[int], keys: list[bytes | None], values: list[bytes | None]
    ) -> list[bytes]:
        if len(values) > 8 and all(values):
            messages = cast(list[bytes], values)
            if all(keys):
                names = cast(list[bytes], keys)
                pieces = [b"\r\n"] * (6 * len(messages))
                pieces[::6] = _each(stamps, b":%d\r\n")
                pieces[1::6] = _each(list(map(len, names)), b"$%d\r\n")
                pieces[2::6] = names
                pieces[3::6] = _each(list(map(len, messages)), b"\r\n$%d\r\n")
                pieces[4::6] = messages
                return pieces
            if keys.count(None) == len(keys):
                pieces = [b"\r\n"] * (4 * len(messages))
                pieces[::4] = _each(stamps, b":%d\r\n_\r\n")
                pieces[1::4] = _each(list(map(len, messages)), b"$%d\r\n")
                pieces[2::4] = messages
                return pieces
        return [
            b":%d\r\n_\r\n$%d\r\n%b\r\n" % (stamp, len(value), value)
            if key is None and value is not None
            else b":%d\r\n%b%b" % (stamp, resp.encode(key), resp.encode(value))
            for stamp, key, value in zip(stamps, keys, values, strict=True)
        ]

    def header(self, now: int, numbers: int | Sequence[int], count: int) -> bytes:
        if isinstance(numbers, int):
            return b"%b:%d\r\n:%d\r\n*%d\r\n" % (self._header, now, numbers, 3 * count)
        return b"%b:%d\r\n%b*%d\r\n" % (self._header, now, resp.encode(numbers), 3 * count)

    def loss(self, count: int | None, after: int, reason: str) -> bytes:
        return resp.push("loss", self._feed, count, after, reason)

    def reset(self, after: int, reason: str) -> bytes:
        return resp.push("reset", self._feed, after, reason)

    def encode_entries(self, keys: list[bytes], values: list[bytes]) -> list[bytes]:
        entries = zip(map(len, keys), keys, map(len, values), values, strict=True)
        return [b"$%d\r\n%b\r\n$%d\r\n%b\r\n" % entry for entry in entries]

    def entries_header(self, count: int) -> bytes:
        return b">3\r\n+entries\r\n:%d\r\n*%d\r\n" % (self._feed, 2 * count)

    def synced(self, number: int) -> bytes:
        return resp.push("synced", self._feed, number)

    def state(self, state: str, reason: str, events: int, size: int, seconds: float) -> bytes:
        return resp.push("state", self._feed, state, reason, events, size, int(seconds * 1000))

    def epoch(self, epoch: bytes) -> bytes:
        return resp.push("epoch", self._feed, epoch)

    def end(self, error: Error) -> bytes:
        return resp.push("end", self._feed, failures.to_text(error))

    def path(self, path: resp.Value) -> bytes:
        return resp.push("path", self._feed, path)

    def key(self, id: bytes, key: bytes) -> bytes:
        return resp.push("key", self._feed, id, key)

    def muted(self, seconds: float) -> bytes:
        return resp.push("muted", self._feed, round(seconds * 1000))


def _each(numbers: list[int], template: bytes, before: bytes = b"") -> Iterator[bytes]:
    """Yields `before` plus the template for each number. A batch repeats its numbers, so each is formatted once."""
    return map({number: before + template % number for number in set(numbers)}.__getitem__, numbers)
