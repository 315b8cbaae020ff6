"""Tracks which cached functions are running around a call. A context variable holds them, so new tasks inherit them."""

import contextlib
from contextvars import ContextVar

from seawall.base.names import CACHED_PREFIX
from seawall.client.connection.session import Session
from seawall.errors import Invalid

_inside: ContextVar[tuple["Computation", ...]] = ContextVar("seawall.computations", default=())


class Computation:
    """One run of a cached function. Enter it with `with`, on the thread or task that runs the function."""

    __slots__ = ("_outer", "_restore", "key", "running", "session", "token")

    def __init__(self, session: Session, key: bytes, token: int | None, outer: tuple["Computation", ...]) -> None:
        """`token` is the lease's fencing token, or `None` while the fabric is down."""
        self.session, self.key, self.token = session, key, token
        self.running = False
        self._outer = outer

    def __enter__(self) -> None:
        self.running = True
        self._restore = _inside.set((*self._outer, self))

    def __exit__(self, *exception: object) -> None:
        self.running = False  # tasks that it started may outlive it, and still have it in their context
        with contextlib.suppress(ValueError):  # the collector closes an abandoned coroutine in any context
            _inside.reset(self._restore)
        del self._restore


def around(session: Session, key: bytes) -> tuple[Computation, ...]:
    """The running computations that enclose this call, outermost first. Raises `Invalid` if one is for `key` itself."""
    if not (inherited := _inside.get()):
        return ()
    outer = tuple(each for each in inherited if each.running)
    for index, each in enumerate(outer):
        if each.key == key and each.session is session:
            path = [spelt(step.key) for step in outer[index:][:10]]
            raise Invalid(
                f"the cached call {spelt(key)} needs its own result ({' -> '.join(path)} -> {spelt(key)}): "
                "break the cycle in the code or in its data"
            )
    return outer


def spelt(key: bytes) -> str:
    """The call that a key stands for, such as `shop.deals(region='eu')`."""
    return key.removeprefix(CACHED_PREFIX).decode(errors="replace")
