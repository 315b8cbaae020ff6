"""The other nodes of a fabric: who is there, and the messages and questions that pass between them.

A message may be lost, so whatever matters is either said again or is stored in the engine as well.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from itertools import count
from typing import Any

import msgspec
from msgspec import Raw, Struct

from seawall.base.futures import resolve
from seawall.base.throttled_log import ThrottledLog
from seawall.engine import contract as ops

BEAT_EVERY_US = 1_000_000
SILENT_AFTER_US = 3_000_000
GONE_AFTER_US = 60_000_000
ANSWER_SECONDS = 1.0
JOIN_SECONDS = 2.0


class _Message(Struct, array_like=True):
    sender: str
    subject: str
    question: int
    """Above 0 if it wants an answer, or is one."""
    body: Raw


class Peer(Struct):
    address: str
    lag: float = 0.0
    reason: str = ""
    heard: int = 0


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Message).decode


class Peers:
    def __init__(self, engine: ops.Engine) -> None:
        self.known: dict[str, Peer] = {}
        """With this node itself, once it has heard its own heartbeat."""
        self.address = ""
        self.engine_health = ops.EngineHealth()
        self.on_newcomer: Callable[[], None] = lambda: None
        self._engine, self._me = engine, engine.node
        self._handlers: dict[str, tuple[Callable[[Raw], Any], Callable[[str, Any], object]]] = {}
        self._questions: dict[int, asyncio.Future[Raw]] = {}
        self._ids = count(1)
        self._beat_at = 0
        self._faults = ThrottledLog(logging.getLogger("seawall"))
        self.handle("beat", Peer | None, self._heard_beat)

    def handle(self, subject: str, kind: Any, handler: Callable[[str, Any], object]) -> None:
        """The handler gets the sender and the body. To a question, what it returns is the answer."""
        self._handlers[subject] = msgspec.msgpack.Decoder(kind).decode, handler

    def silence(self, node: str) -> float:
        """Measured against this node's own heartbeats, so that its own trouble does not look like another's."""
        me = self.known.get(self._me)
        gap = me.heard - self.known[node].heard if me else 0
        return gap / 1e6 if gap > SILENT_AFTER_US else 0.0

    def live(self) -> list[str]:
        """In order, this node among them."""
        return sorted({self._me, *(node for node in self.known if not self.silence(node))})

    def tell(self, subject: str, body: object, node: str = "", question: int = 0) -> None:
        if self._me:
            self._engine.tell(_encode(_Message(self._me, subject, question, Raw(_encode(body)))), node)

    async def ask(self, node: str, subject: str, body: object, kind: Any) -> Any:
        """The answer, or `None` if none comes in time."""
        question = next(self._ids)
        answer = self._questions[question] = asyncio.get_running_loop().create_future()
        self.tell(subject, body, node, question)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(ANSWER_SECONDS):
                    return msgspec.msgpack.decode(await answer, type=kind)
        finally:
            del self._questions[question]

    async def ask_others(self, subject: str, body: object, kind: Any) -> list[Any]:
        answers = await asyncio.gather(*[self.ask(n, subject, body, kind) for n in self.live() if n != self._me])
        return [answer for answer in answers if answer is not None]

    async def join(self) -> None:
        """Returns once the others have had time to say that they are there."""
        deadline = self._engine.now() + JOIN_SECONDS * 1e6
        while self._me and self._me not in self.known and self._engine.now() < deadline:
            self._beat()
            await asyncio.sleep(0.05)

    def leave(self) -> None:
        self.tell("beat", None)

    def told(self, data: bytes) -> None:
        """Never raises, since the engine calls it while it reads a connection that also carries feeds."""
        try:
            self._dispatch(_decode(data))
        except Exception:
            self._faults.exception("a message from another node could not be handled")

    def _dispatch(self, message: _Message) -> None:
        if message.subject == "answer":
            if answer := self._questions.get(message.question):
                resolve(answer, message.body)
        elif message.subject in self._handlers:
            decode, handler = self._handlers[message.subject]
            result = handler(message.sender, decode(message.body))
            if message.question:
                self.tell("answer", result, message.sender, message.question)

    def tick(self) -> None:
        if self._me:
            self.engine_health = self._engine.health()
            if self._engine.now() >= self._beat_at:
                self._beat()
                self.known = {
                    node: peer for node, peer in self.known.items() if self.silence(node) < GONE_AFTER_US / 1e6
                }

    def _beat(self) -> None:
        self._beat_at = self._engine.now() + BEAT_EVERY_US
        self._send_beat()

    def _send_beat(self, node: str = "") -> None:
        self.tell("beat", Peer(self.address, self.engine_health.lag, self.engine_health.reason), node)

    def _heard_beat(self, node: str, peer: Peer | None) -> None:
        if peer is None:
            self.known.pop(node, None)
            return
        peer.heard, is_new = self._engine.now(), node not in self.known
        if node == self._me and not is_new and (deaf := peer.heard - self.known[node].heard) > 2 * BEAT_EVERY_US:
            for other in self.known.values():
                other.heard = min(peer.heard, other.heard + deaf)
        self.known[node] = peer
        if is_new and node != self._me:
            self._send_beat(node)
            self.on_newcomer()
