"""Builds a copy of a map from a watch's events."""

# mypyc: compile

from typing import Any, final

from seawall.client.feeds.reader import Reader
from seawall.events import Deleted, Put, Reset, Synced, Undecodable


@final
class LocalCopy:
    """A map's entries, each a value or an `Undecodable`."""

    __slots__ = ("draft", "entries")

    def __init__(self) -> None:
        self.entries: dict[str, Any] = {}
        self.draft: dict[str, Any] | None = {}
        """A snapshot that is arriving. It replaces `entries` once it is complete."""

    def catch_up(self, reader: Reader) -> None:
        """Applies the events that are at hand."""
        while (event := reader.poll()) is not None:
            self._apply(event)

    def _apply(self, event: object) -> None:
        entries = self.entries if self.draft is None else self.draft
        if isinstance(event, Put):
            entries[event.key] = event.value
        elif isinstance(event, Deleted):
            entries.pop(event.key, None)
        elif isinstance(event, Undecodable):
            entries[event.key or ""] = event
        elif isinstance(event, Reset):
            self.draft = {}
        elif isinstance(event, Synced):
            self.entries, self.draft = entries, None
