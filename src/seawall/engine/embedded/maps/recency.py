"""Keeps the evictable entries in the order of their last use, as a doubly linked list of slots."""

# mypyc: compile

from typing import Final, final

from librt.vecs import extend, vec
from mypy_extensions import i32, i64

END: Final = -1


@final
class Recency:
    """`count` slots, from `oldest` to the most recently used. Its columns grow only when it is used."""

    __slots__ = ("_newer", "_newest", "_older", "_used", "count", "oldest")

    def __init__(self) -> None:
        self.count: i64 = 0
        self.oldest: i64 = END
        self._newest: i64 = END
        self._older = vec[i32]()
        self._newer = vec[i32]()
        self._used = vec[i64]()

    def used(self, slot: i64) -> i64:
        """The stamp of the slot's last use, or 0 if it is not in the list."""
        if slot < len(self._used):
            return self._used[slot]
        return 0

    def after(self, slot: i64) -> i64:
        """The slot that was used next after this one, or `END`."""
        return int(self._newer[slot])

    def touch(self, slot: i64, stamp: i64) -> None:
        """Adds or moves a slot to the recent end."""
        if self.used(slot):
            self.remove(slot)
        if slot >= len(self._used):
            more = slot + 1024 - len(self._used)
            self._older = extend(self._older, vec[i32]([END] * more))
            self._newer = extend(self._newer, vec[i32]([END] * more))
            self._used = extend(self._used, vec[i64]([0] * more))
        self._link(self._newest, slot)
        self._link(slot, END)
        self._used[slot] = max(stamp, 1)
        self.count += 1

    def remove(self, slot: i64) -> None:
        self._link(int(self._older[slot]), int(self._newer[slot]))
        self._used[slot] = 0
        self.count -= 1

    def _link(self, older: i64, newer: i64) -> None:
        if older == END:
            self.oldest = newer
        else:
            self._newer[older] = int(newer)
        if newer == END:
            self._newest = older
        else:
            self._older[newer] = int(older)
