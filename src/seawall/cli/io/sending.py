"""Sends a file or a pipe to a node, for `publish` and `load`.

One batch is under way at a time, and a batch is stored whole or not at all. So the records stay in order, memory holds
one read and one record, and whatever stops it can say exactly which records were stored.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from seawall.base.limits import MAX_VALUE_BYTES
from seawall.cli.display.terminal import counted, progress_bar, say
from seawall.cli.io import layout
from seawall.cli.io.files import Source
from seawall.cli.io.records import Parser, Record
from seawall.cli.io.splitters import ItemSplitter, Splitter
from seawall.cli.options import Format
from seawall.cli.pacing import TICK_S, Pacer
from seawall.cli.running import STOP_WITHIN_S, saying_how_far
from seawall.errors import Invalid, OutcomeUnknown

BATCH_RECORDS = 4096
LAST_ANSWER_S = STOP_WITHIN_S / 2
"""How long a command that is told to stop waits for the answer to the batch under way."""

Store = Callable[[list[Record]], Awaitable[object]]


class Sender:
    """Reads the source through the parser, stores the records in batches, and says what became of them."""

    def __init__(self, source: Source, parser: Parser, verb: str, rate: float | None = None) -> None:
        """`verb` says what became of a record: "published" or "loaded"."""
        self._source, self._parser, self._verb, self._rate = source, parser, verb, rate
        self._batch_records = min(BATCH_RECORDS, max(1, int(rate * TICK_S))) if rate else BATCH_RECORDS
        self._pacer = Pacer()
        self._stored = self._last_number = 0
        self._unanswered: tuple[int, int] | None = None  # the first and last records of a write with no known outcome

    async def send(self, store: Store, where: str) -> None:
        parser = self._parser
        if self._source.is_terminal:
            say("Reading lines from the terminal. End with Ctrl-D.")
        with saying_how_far(self._so_far):
            if await layout.is_array(self._source, parser.asked_format, parser.keyed):
                parser.format = Format.ARRAY
            await self._send_all(store)
        kind = {"json": " of JSON", "text": " of text", "array": " of a JSON array"}.get(parser.format, "")
        skipped = f", and skipped {counted(parser.blank, 'blank line')}" if parser.blank else ""
        say(f"{self._verb.capitalize()} {counted(self._stored, parser.unit)}{kind} {where}{skipped}")
        if remark := parser.remark():
            say(f"seawall: {remark}")

    async def _send_all(self, store: Store) -> None:
        source, done = self._source, 0
        splitter = (ItemSplitter if self._parser.format is Format.ARRAY else Splitter)(MAX_VALUE_BYTES)
        with progress_bar(source.size, wanted=not source.is_terminal) as show:
            async for chunk in source.chunks():
                records, fault = self._parser.parse(splitter.feed(chunk), splitter.fault)
                for start in range(0, len(records), self._batch_records):
                    batch = records[start : start + self._batch_records]
                    await self._send_batch(store, batch)
                    show(done + len(chunk) * (start + len(batch)) / len(records), self._stored)
                if fault:
                    raise Invalid(f"{source.name}: {fault}")
                done += len(chunk)

    async def _send_batch(self, store: Store, batch: list[Record]) -> None:
        async def stored() -> None:
            self._unanswered = batch[0].number, batch[-1].number
            try:
                await store(batch)
            except OutcomeUnknown:
                raise
            except Exception:
                self._unanswered = None
                raise
            self._unanswered = None
            self._stored += len(batch)
            self._last_number = batch[-1].number

        if self._rate:
            await self._pacer.wait(len(batch) / self._rate)
        storing = asyncio.create_task(stored())
        try:
            await asyncio.shield(storing)
        except asyncio.CancelledError:
            # The node has the batch already, and only its answer makes the count exact.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(storing, LAST_ANSWER_S)
            raise

    def _so_far(self) -> str:
        unit, doubt = self._parser.unit, ""
        if self._unanswered:
            first, last = self._unanswered
            doubt = f"{unit}s {first} to {last} may or may not have been {self._verb}; "
        if not self._stored:
            return f"{doubt}no {unit} was {self._verb} before that"
        return f"{doubt}everything up to {unit} {self._last_number} was {self._verb} ({counted(self._stored, unit)})"
