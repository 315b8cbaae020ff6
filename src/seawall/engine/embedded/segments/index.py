"""Finds a log's runs in one segment.

While a segment is written, its entries stay in memory, and each is linked to the one before it of the same slot. That
costs a commit two stores for each run. When the segment is closed, the chains are walked in the order of the slots,
which sorts the entries with no comparison. They are then stored at the segment's end, in pages. After the pages come
the *fences*: a copy of each page's last entry, by which a search reads only one page.
"""

# mypyc: compile

from typing import Final, final

from librt.strings import BytesWriter, read_i64_le, write_i64_le
from librt.vecs import append, extend, vec
from mypy_extensions import i64

from seawall.engine.embedded.segments.files import Files
from seawall.engine.embedded.segments.runs import (
    CRC_BYTES,
    ENTRY_BYTES,
    Run,
    checked,
    checksum,
    precedes,
    slot_at,
    unpack,
)

PAGE_ENTRIES: Final = 128
_PAGE_BYTES: Final = PAGE_ENTRIES * ENTRY_BYTES + CRC_BYTES
_NONE: Final = -1


@final
class MemoryIndex:
    """The entries of a segment that is still written, or whose index is not yet stored."""

    __slots__ = ("_chunks", "_last", "_links", "count")

    def __init__(self) -> None:
        self.count: i64 = 0
        self._chunks: list[bytes] = []  # the entries of each write
        # Two items for each entry: its address, which is a chunk and a place in it, and the link before it.
        self._links = vec[i64]()
        self._last = vec[i64]()  # by slot, the link of its newest entry

    def add(self, entries: bytes) -> None:
        chunk: i64 = len(self._chunks)
        self._chunks.append(entries)
        links, last = self._links, self._last
        at: i64 = 0
        while at < len(entries):
            slot = slot_at(entries, at)
            if slot >= len(last):
                last = extend(last, vec[i64]([_NONE] * (slot + 1 - len(last) + slot // 8)))
            previous, last[slot] = last[slot], len(links)
            links = append(append(links, chunk << 32 | at), previous)
            at += ENTRY_BYTES
        self._links, self._last, self.count = links, last, len(links) // 2

    def has_run(self, slot: i64, created: i64, after: i64) -> bool:
        if slot >= len(self._last) or self._last[slot] == _NONE:
            return False
        address = self._links[self._last[slot]]
        return not precedes(self._chunks[address >> 32], address & 0xFFFFFFFF, slot, created, after)

    def runs(self, slot: i64, created: i64, after: i64, most: i64) -> list[Run]:
        found: list[Run] = []
        if slot >= len(self._last):
            return found
        chain = self.chain(slot, created, after)
        left: i64 = len(chain)
        while left and len(found) < most:
            left -= 1
            found.append(unpack(self._chunks[chain[left] >> 32], chain[left] & 0xFFFFFFFF))
        return found

    def chain(self, slot: i64, created: i64, after: i64) -> vec[i64]:
        """The addresses of a log's entries after `after`, the newest first. For `created` 0, of all in the slot."""
        addresses = vec[i64]()
        link = self._last[slot]
        while link != _NONE:
            address = self._links[link]
            if created and precedes(self._chunks[address >> 32], address & 0xFFFFFFFF, slot, created, after):
                break
            addresses = append(addresses, address)
            link = self._links[link + 1]
        return addresses

    def next_slot(self, slot: i64) -> i64:
        """The first slot after this one that has entries. There must be one."""
        slot += 1
        while self._last[slot] == _NONE:
            slot += 1
        return slot

    def copy_entry(self, address: i64, out: BytesWriter) -> None:
        chunk, at = self._chunks[address >> 32], address & 0xFFFFFFFF
        end = at + ENTRY_BYTES
        while at < end:
            write_i64_le(out, read_i64_le(chunk, at))
            at += 8


@final
class IndexWriter:
    """Turns a `MemoryIndex` into the bytes of a `StoredIndex`, a few pages at a time."""

    __slots__ = ("_chain", "_chain_left", "_fences", "_index", "_left", "_place", "_slot", "written")

    def __init__(self, index: MemoryIndex, place: i64) -> None:
        """`place` is the segment's start plus where the index will begin in it."""
        self.written: i64 = 0
        """How many bytes `take` has given."""
        self._index, self._place, self._left = index, place, index.count
        self._slot: i64 = -1
        self._chain = vec[i64]()
        self._chain_left: i64 = 0
        self._fences = BytesWriter()

    @property
    def done(self) -> bool:
        return self._left == 0

    def take(self, pages: i64) -> bytes:
        out = BytesWriter()
        while pages and self._left:
            pages -= 1
            page = self._next_page()
            self._fences.write(page[-ENTRY_BYTES:])
            self._put(page, out)
            if not self._left:
                self._put(self._fences.getvalue(), out)
        return out.getvalue()

    def _next_page(self) -> bytes:
        """Copies the entries in a loop of their own, so that the processor overlaps their cache misses."""
        addresses = vec[i64](capacity=PAGE_ENTRIES)
        while self._left and len(addresses) < PAGE_ENTRIES:
            if not self._chain_left:
                self._slot = self._index.next_slot(self._slot)
                self._chain = self._index.chain(self._slot, 0, 0)
                self._chain_left = len(self._chain)
            self._chain_left -= 1
            self._left -= 1
            addresses = append(addresses, self._chain[self._chain_left])
        page = BytesWriter()
        for address in addresses:
            self._index.copy_entry(address, page)
        return page.getvalue()

    def _put(self, data: bytes, out: BytesWriter) -> None:
        out.write(data)
        out.write(checksum(data, self._place + self.written))
        self.written += len(data) + CRC_BYTES


@final
class StoredIndex:
    """The index at the end of a segment. It keeps the fences, and the last page read. A damaged page has no entries."""

    __slots__ = ("_fences", "_files", "_name", "_page", "_page_number", "_start", "at", "count", "pages")

    def __init__(self, files: Files, name: str, segment_start: i64, at: i64, count: i64) -> None:
        self.at, self.count = at, count
        self.pages: i64 = (count + PAGE_ENTRIES - 1) // PAGE_ENTRIES
        self._files, self._name, self._start = files, name, segment_start
        self._fences: bytes | None = None
        self._page = b""
        self._page_number: i64 = -1

    def runs(self, slot: i64, created: i64, after: i64, most: i64) -> list[Run]:
        found: list[Run] = []
        fences = self._read_fences()
        number = _first_at(fences, slot, created, after) // ENTRY_BYTES
        while number * ENTRY_BYTES < len(fences):
            page = self.page(number)
            at = _first_at(page, slot, created, after)
            while at < len(page) and slot_at(page, at) == slot:
                found.append(unpack(page, at))
                if len(found) >= most:
                    return found
                at += ENTRY_BYTES
            if slot_at(fences, number * ENTRY_BYTES) != slot:
                break
            number += 1
        return found

    def page(self, number: i64) -> bytes:
        if number != self._page_number:
            entries = min(self.count - number * PAGE_ENTRIES, PAGE_ENTRIES)
            self._page, self._page_number = self._read(number * _PAGE_BYTES, entries), number
        return self._page

    def _read_fences(self) -> bytes:
        fences = self._fences
        if fences is None:
            fences = self._fences = self._read(self.count * ENTRY_BYTES + self.pages * CRC_BYTES, self.pages)
        return fences

    def _read(self, at: i64, entries: i64) -> bytes:
        stored = self._files.read(self._name, self.at + at, entries * ENTRY_BYTES + CRC_BYTES)
        return checked(stored, self._start + self.at + at) or b""


def _first_at(entries: bytes, slot: i64, created: i64, after: i64) -> i64:
    """Where the first of these sorted entries lies that does not precede the run sought, or their end."""
    low: i64 = 0
    size: i64 = len(entries)
    high = size // ENTRY_BYTES
    while low < high:
        middle = (low + high) >> 1
        if precedes(entries, middle * ENTRY_BYTES, slot, created, after):
            low = middle + 1
        else:
            high = middle
    return low * ENTRY_BYTES
