"""Who a caller is, and what it may do. Every protocol asks here, about the engine's own operations."""

import hmac
import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from msgspec.structs import replace

from seawall.base import glob, variables
from seawall.base.names import CACHED_PREFIX, SYSTEM_PREFIX, map_of, shown
from seawall.engine.contract import Op
from seawall.engine.contract import Right as Right
from seawall.errors import Denied, Invalid
from seawall.events import ALERTS
from seawall.node.subscriptions.rules import RequestedOptions
from seawall.wire.web import tickets
from seawall.wire.web.requests import BROWSER, own_durable

EVERYTHING = "*"
DEFAULT_TOKEN = "default"
_REMEMBERED = 1024
_ALERTS, _CACHED = ALERTS.encode(), CACHED_PREFIX


@dataclass(frozen=True, kw_only=True)
class Token:
    """A secret, and for each right the globs of the maps, topics and limiters it covers. `admin` implies the others."""

    name: str
    secret: str = field(repr=False)
    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    admin: tuple[str, ...] = ()


class Rights:
    """What one token or ticket may do. A ticket's rights never exceed those of the token that signed it."""

    def __init__(self, token: str, allowed: dict[Right, Sequence[str]], exact: bool = False) -> None:
        self.token = token
        """The name of the token that these rights come from. Empty if there is none."""
        self.subject: str | None = None
        """The user that a ticket was issued to. `None` if these rights are not a ticket's."""
        self.expires = math.inf
        self._texts = {right: set(map(_bytes, allowed.get(right, ()))) for right in ("read", "write", "admin")}
        self._texts["read"] |= self._texts["admin"]
        self._texts["write"] |= self._texts["admin"]
        self._matchers: dict[str, list[tuple[bool, Callable[[bytes], object]]]] = {
            right: [(True, texts.__contains__)] if exact else [(_reaches_system(t), glob.matcher(t)) for t in texts]
            for right, texts in self._texts.items()
        }
        self._exact = exact
        self._within: Rights | None = None
        self._known: set[tuple[Right, bytes]] = set()
        self.unlimited = self.covers("admin", _bytes(EVERYTHING))

    def for_ticket(self, claims: tickets.Claims) -> "Rights":
        rights = Rights(self.token, {"read": claims.read, "write": claims.write}, exact=not claims.patterns)
        rights.subject, rights.expires, rights._within = claims.sub, claims.exp, self
        return rights

    def own(self, client: bytes) -> bytes:
        """Scopes a client's id to its token, so that another token cannot take over its connection or its results."""
        return sha256(b"%b\0%b" % (_bytes(self.token), client)).digest()[:16] if self.token else client

    def durable(self, id: bytes) -> bytes:
        """Scopes a durable receiver's id to the ticket's user. Under a token, the id is unchanged."""
        return id if self.subject is None else _bytes(own_durable(self.subject, id.decode(errors="surrogateescape")))

    def requested(self, own: RequestedOptions) -> RequestedOptions:
        """A receiver's options, with the fields that it may not choose: its token, and a ticket's role and name."""
        if self.subject is None:
            return replace(own, token=self.token)
        return replace(own, token=self.token, role=BROWSER, name=self.subject or own.name)

    def has(self, right: Right, name: bytes) -> bool:
        if self.unlimited or (right, name) in self._known:
            return True
        # Alerts describe other callers. So they need `admin`, unless the right names their topic exactly.
        needed = "admin" if name == _ALERTS and name not in self._texts[right] else right
        ordinary = not name.startswith(SYSTEM_PREFIX)
        if not any((ordinary or reaches) and matches(name) for reaches, matches in self._matchers[needed]):
            return False
        if self._within and not self._within.has(right, name):
            return False
        if len(self._known) < _REMEMBERED and len(name) < 256:
            self._known.add((right, name))
        return True

    def covers(self, right: Right, pattern: bytes) -> bool:
        """Whether the caller has the right on every name that the glob matches.

        Only `*` and the identical glob count. There is no test of whether one glob contains another.
        """
        if pattern.startswith(SYSTEM_PREFIX):  # only such a pattern can match the alerts topic
            right = "admin"
        own = not self._exact and not self._texts[right].isdisjoint((b"*", pattern))
        return own and (not self._within or self._within.covers(right, pattern))

    def require(self, right: Right, name: bytes) -> None:
        if not self.has(right, name):
            raise Denied(f"{self._who} has no {right} right on {shown(name)}")

    def require_all(self, right: Right, pattern: bytes = b"*") -> None:
        if not self.covers(right, pattern):
            raise Denied(f"{self._who} needs the {right} right on the pattern {shown(pattern)} for this")

    def check(self, op: Op) -> None:
        """Raises `Denied` unless the caller has the right that the operation declares, on all that it acts on."""
        traits = op.traits
        if traits.on == "keys":
            self.require_on_keys(traits.right, op.keys)
        elif traits.on == "fabric" or op.subject is None:
            self.require_all(traits.right)
        else:
            self.require(traits.right, op.subject)

    def require_on_keys(self, right: Right, keys: Iterable[bytes]) -> None:
        """Requires the right on each key's map.

        Cached functions and jobs all share the system map, so a right on the function's or job's own name also serves.
        """
        for key in keys:
            if not self.has(right, name := map_of(key)):
                own = key.partition(b"(")[0] if key.startswith(_CACHED) else key
                self.require(right, own if key.startswith(SYSTEM_PREFIX) else name)

    @property
    def _who(self) -> str:
        return f"the token {shown(self.token)}" if self.subject is None else "the ticket"


class Access:
    """A node's tokens. It turns a caller's credential into its `Rights`."""

    def __init__(self, token: str | None, tokens: Sequence[Token]) -> None:
        every = [*tokens, Token(name=DEFAULT_TOKEN, secret=token, admin=(EVERYTHING,))] if token else tokens
        self.needs_token = bool(every)
        self.unauthenticated = Rights("", {} if every else {"admin": [EVERYTHING]})
        """The rights of whoever has given no token."""
        self._salt = os.urandom(16)
        self._by_digest = {
            self._digest(_bytes(each.secret)): Rights(
                each.name, {"read": each.read, "write": each.write, "admin": each.admin}
            )
            for each in every
        }
        secrets = (_bytes(each.secret) for each in every)
        self._signers = {
            tickets.key_id(secret): secret for secret in secrets if len(secret) >= tickets.LEAST_SECRET_BYTES
        }

    def identify(self, credential: bytes) -> Rights:
        """Returns the rights of a token's secret or of a ticket. A node with no tokens accepts any credential."""
        if not self.needs_token:
            return self.unauthenticated
        credential = _bytes(variables.cleaned(credential.decode(errors="surrogateescape")))
        if rights := self._by_digest.get(self._digest(credential)):
            return rights
        if not tickets.looks_like_one(credential):
            raise Denied("the token is wrong")
        return self.identify_ticket(credential)

    def identify_ticket(self, ticket: bytes) -> Rights:
        if not self.needs_token:
            return self.unauthenticated
        secret, claims = tickets.read(ticket, self._signers)
        try:
            return self._by_digest[self._digest(secret)].for_ticket(claims)
        except (UnicodeError, Invalid):
            raise Denied("the ticket is malformed: one of its names is not valid") from None

    def _digest(self, secret: bytes) -> bytes:
        """Tokens are looked up by this salted hash, so that the look-up's timing reveals nothing of a secret."""
        return hmac.digest(self._salt, secret, sha256)


def _reaches_system(pattern: bytes) -> bool:
    """Whether a glob may match system names. `*.prices` must not grant the cached function `billing.prices`."""
    return pattern == b"*" or pattern.startswith(SYSTEM_PREFIX)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
