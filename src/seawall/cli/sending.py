"""Sends a file or a pipe to a node, for `publish` and `load`.

One batch is under way at a time, and a batch is stored whole or not at all. So the lines stay in order, memory holds
one read and one line, and whatever stops it can say exactly which lines were stored.
"""

import asyncio
from collections.abc import Awaitable, Callable

from seawall.cli.pacing import TICK, Pacer
from seawall.cli.progress import progress_bar
from seawall.cli.records import Parser, Record
from seawall.cli.running import saying_how_far
from seawall.cli.source import Source
from seawall.cli.terminal import counted, say
from seawall.errors import Invalid, OutcomeUnknown
from seawall.wire.limits import MAX_VALUE

BATCH_LINES = 4096

Store = Callable[[list[Record]], Awaitable[object]]


class Sender:
    def __init__(self, source: Source, parser: Parser, verb: str, rate: float | None = None) -> None:
        """`verb` says what became of a line: "published" or "loaded"."""
        self._source, self._parser, self._verb, self._rate = source, parser, verb, rate
        self._batch_lines = min(BATCH_LINES, max(1, int(rate * TICK))) if rate else BATCH_LINES
        self._pacer = Pacer()
        self._stored = self._last_line = 0

    async def send(self, store: Store, where: str) -> None:
        if self._source.is_terminal:
            say("Reading lines from the terminal. End with Ctrl-D.")
        with saying_how_far(self._so_far):
            await self._send_all(store)
        kind = {"json": " of JSON", "text": " of text"}.get(self._parser.format, "")
        skipped = f", and skipped {counted(self._parser.blank, 'blank line')}" if self._parser.blank else ""
        say(f"{self._verb.capitalize()} {counted(self._stored, 'line')}{kind} {where}{skipped}")

    async def _send_all(self, store: Store) -> None:
        source, done = self._source, 0
        with progress_bar(source.size, wanted=not source.is_terminal) as show:
            async for lines, size in source.read(MAX_VALUE):
                records, fault = self._parser.parse(lines)
                for start in range(0, len(records), self._batch_lines):
                    batch = records[start : start + self._batch_lines]
                    await self._send_batch(store, batch)
                    show(done + size * (start + len(batch)) / len(records), self._stored)
                if fault:
                    raise Invalid(f"{source.name}: {fault}")
                done += size

    async def _send_batch(self, store: Store, batch: list[Record]) -> None:
        async def stored() -> None:
            try:
                await store(batch)
            except OutcomeUnknown as error:
                error.add_note(f"that write held lines {batch[0].line} to {batch[-1].line}")
                raise
            self._stored += len(batch)
            self._last_line = batch[-1].line

        if self._rate:
            await self._pacer.wait(len(batch) / self._rate)
        storing = asyncio.create_task(stored())
        try:
            await asyncio.shield(storing)
        except asyncio.CancelledError:
            await storing  # the node has it already, and only its answer makes the count exact
            raise

    def _so_far(self) -> str:
        if not self._stored:
            return f"no line was {self._verb} before that"
        return f"everything up to line {self._last_line} was {self._verb} ({counted(self._stored, 'line')})"
