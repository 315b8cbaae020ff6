"""Writes each transaction to the commit log as one frame, and replays the frames at start.

A frame is a header, the blocks of the transaction's events, and its *changes*: those to maps, receipts, topics and
cursors, and the entries of its runs. The header's checksum covers the changes, and each block has its own. So a frame
with a damaged block can still be replayed, and that damage costs only the block's events.
"""

# mypyc: compile

from typing import Final, final

from librt.strings import BytesWriter, read_i64_le, write_i64_le
from mypy_extensions import i64

from seawall.engine.clock import Clock
from seawall.engine.embedded.cursors import Cursors
from seawall.engine.embedded.logs import Logs
from seawall.engine.embedded.maps.stored import StoredMaps
from seawall.engine.embedded.segments.commit_log import CommitLog
from seawall.engine.embedded.segments.runs import (
    CRC_BYTES,
    ENTRY_BYTES,
    BlockWriter,
    checked,
    checksum,
    emptied,
    unpack,
)
from seawall.engine.embedded.stored_topics import StoredTopics

_HEADER_BYTES: Final = 16 + CRC_BYTES  # the sizes of the blocks and of the changes, and the checksum
_TRAILER_BYTES: Final = 40  # the end of the changes: where their first three parts end, and the stamp and version


@final
class Journal:
    """Call `prepare` for the open transaction, and then `append` if that gave a size."""

    def __init__(
        self, clock: Clock, commit_log: CommitLog, logs: Logs, maps: StoredMaps, cursors: Cursors, durable: bool
    ) -> None:
        """Unless it is `durable`, nothing will be replayed, and frames hold only events."""
        self.maps, self.topics, self.cursors = maps, StoredTopics(logs), cursors
        self.map_bytes: i64 = 0
        """The size of all changes to maps that were replayed or appended. Checkpoints need about as much room."""
        self.new_map_bytes: i64 = 0
        """The size of those in the prepared frame."""
        self._clock, self._commit_log, self._logs, self._durable = clock, commit_log, logs, durable
        self._blocks, self._changes, self._header = BlockWriter(), BytesWriter(), BytesWriter()
        self._entries = b""

    def prepare(self) -> i64:
        """Encodes the open transaction. Returns the size of its frame, or 0 if there is nothing to store."""
        active, blocks, out = self._commit_log.active, self._blocks, self._changes
        blocks.begin(active.start, active.size + _HEADER_BYTES)
        self._logs.write(blocks)
        self._entries = blocks.finish()
        out.truncate(0)
        if self._durable:
            self.maps.write_changes(out)
        maps_end = topics_end = self.new_map_bytes = len(out)
        if self._durable:
            self.topics.write_changes(out)
            topics_end = len(out)
            if self.cursors.before:
                out.write(self.cursors.changes())
        cursors_end = len(out)
        out.write(self._entries)
        if not len(out):
            return 0
        write_i64_le(out, maps_end)
        write_i64_le(out, topics_end)
        write_i64_le(out, cursors_end)
        write_i64_le(out, self._clock.stamp)
        write_i64_le(out, self._clock.version)
        return blocks.end - active.size + len(out)

    def append(self) -> None:
        active, header = self._commit_log.active, self._header
        changes = self._changes.getvalue()
        self._changes = emptied(self._changes)
        header.truncate(0)
        write_i64_le(header, self._blocks.end - active.size - _HEADER_BYTES)
        write_i64_le(header, len(changes))
        header.write(checksum(changes, active.start + self._blocks.end))
        parts = self._blocks.take_parts()
        parts.insert(0, header.getvalue())
        parts.append(changes)
        self._commit_log.append(parts, self._entries)
        self.map_bytes += self.new_map_bytes

    def replay(self, data: bytes, synced: i64) -> None:
        """Applies the frames in `data`, which is the active segment's content, up to the first that is not whole.

        After position `synced`, a power cut may have taken any of a frame's bytes, so its blocks are checked too.
        """
        log, active, now = self._commit_log, self._commit_log.active, self._clock.now()
        while active.size + _HEADER_BYTES <= len(data):
            blocks_at = active.size + _HEADER_BYTES
            blocks_bytes, size = read_i64_le(data, active.size), read_i64_le(data, active.size + 8)
            if not (0 <= blocks_bytes < len(data) and _TRAILER_BYTES <= size <= len(data) - blocks_at - blocks_bytes):
                return
            at = blocks_at + blocks_bytes
            changes = data[at : at + size]
            if checksum(changes, active.start + at) != data[blocks_at - CRC_BYTES : blocks_at]:
                return
            trailer = size - _TRAILER_BYTES
            entries = changes[read_i64_le(changes, trailer + 16) : trailer]
            if active.start + at + size > synced and not _blocks_are_whole(data, active.start, entries):
                return
            self._apply(changes, trailer, now)
            self.topics.replay_runs(entries)
            active.took(at + size - active.size, entries)
            log.end = active.start + active.size

    def _apply(self, changes: bytes, trailer: i64, now: int) -> None:
        maps_end, topics_end = read_i64_le(changes, trailer), read_i64_le(changes, trailer + 8)
        cursors_end, stamp = read_i64_le(changes, trailer + 16), read_i64_le(changes, trailer + 24)
        self._clock.saw(stamp, read_i64_le(changes, trailer + 32))
        if maps_end:
            # If the wall clock was set back, the node's is about to jump to the last stamp.
            self.maps.replay(changes[:maps_end], max(now, self._clock.stamp))
            self.map_bytes += maps_end
        if topics_end > maps_end:
            self.topics.replay_changes(changes[maps_end:topics_end])
        if cursors_end > topics_end:
            self.cursors.replay(changes[topics_end:cursors_end])


def _blocks_are_whole(data: bytes, segment_start: i64, entries: bytes) -> bool:
    at: i64 = 0
    while at < len(entries):
        run = unpack(entries, at)
        at += ENTRY_BYTES
        is_first_of_block = run.at == 0
        if is_first_of_block:
            stored = data[run.block_at : run.block_at + run.block_bytes]
            if checked(stored, segment_start + run.block_at) is None:
                return False
    return True
