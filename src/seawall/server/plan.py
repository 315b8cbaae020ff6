"""The record that a request of any protocol is parsed to."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar, final

from seawall.engine.contract import Op

R = TypeVar("R", covariant=True)


@final
class Plan(Generic[R]):
    """The operations that carry out a request, and the function that encodes their results as its reply.

    `encode` gets one argument for each operation. It is not called if any of them failed: the protocol then encodes the
    first error instead. `requests` is above 1 when one plan stands for a run of pipelined commands, each of which is
    owed that error.
    """

    __slots__ = ("encode", "ops", "requests")

    def __init__(self, ops: Sequence[Op], encode: Callable[..., R], requests: int = 1) -> None:
        self.ops = ops
        self.encode = encode
        self.requests = requests
