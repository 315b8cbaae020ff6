"""What has become of events, over all of a node's receivers, past and present."""

BUCKETS = 32


class Totals:
    __slots__ = ("conflated", "delays", "lost", "sent")

    def __init__(self) -> None:
        self.sent = self.conflated = self.lost = 0
        self.delays = [0] * BUCKETS
        """Of events sent to live receivers, by the bits in the microseconds that their write's oldest had waited."""


def bucket(microseconds: int) -> int:
    return min(microseconds.bit_length(), BUCKETS - 1) if microseconds > 0 else 0
