"""Tickets: short-lived JSON Web Tokens, signed with a token's secret, that give some of that token's rights."""

import math
import time
from collections.abc import Iterable
from hashlib import sha256

import msgspec

from seawall.errors import Denied, Invalid
from seawall.wire.limits import MAX_LABEL
from seawall.wire.quantities import Duration, seconds

LEAST_SECRET = 32
"""Whoever has a ticket can try secrets against it at leisure."""
LONGEST = 86400
MAX_TICKET = 4096
CLOCKS_DIFFER_BY = 60
AUDIENCE = "seawall"


class Claims(msgspec.Struct, frozen=True):
    exp: float
    sub: str = ""
    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    patterns: bool = False


def ticket(
    token: str,
    *,
    read: str | Iterable[str] = (),
    write: str | Iterable[str] = (),
    ttl: Duration = 300,
    subject: str = "",
    patterns: bool = False,
) -> str:
    """For a browser. It needs no node. Names are exact, so a user's text is safe in one, unless `patterns` is set."""
    import jwt

    if not isinstance(token, str) or len(secret := token.encode(errors="surrogateescape")) < LEAST_SECRET:
        raise Invalid(f"a token that signs tickets needs {LEAST_SECRET} characters, as secrets.token_urlsafe() gives")
    if (length := seconds(ttl, "ttl")) > LONGEST:
        raise Invalid("a ticket may last a day at most")
    rights = {
        right: [names] if isinstance(names, str) else list(names) for right, names in (("read", read), ("write", write))
    }
    if not all(isinstance(text, str) for text in (subject, *rights["read"], *rights["write"])):
        raise Invalid("a ticket's subject and names must be text")
    if len(subject.encode(errors="replace")) > MAX_LABEL:
        raise Invalid(f"a ticket's subject may have {MAX_LABEL} bytes")
    claims = {"aud": AUDIENCE, "exp": math.ceil(time.time() + length), "sub": subject, "patterns": patterns, **rights}
    signed = jwt.encode(
        {name: value for name, value in claims.items() if value}, secret, "HS256", {"kid": key_id(secret)}
    )
    if len(signed) > MAX_TICKET:
        raise Invalid(f"a ticket may have {MAX_TICKET:,} characters: name fewer maps and topics, or use patterns")
    return signed


def key_id(secret: bytes) -> str:
    return sha256(secret).hexdigest()[:16]


def looks_like_one(text: bytes) -> bool:
    return text.startswith(b"eyJ") and text.count(b".") == 2


def read(text: bytes, secrets: dict[str, bytes]) -> tuple[bytes, Claims]:
    """The secret that signed it, out of these by their ids, and what it says."""
    import jwt

    if len(text) > MAX_TICKET:
        raise Denied(f"a ticket may have {MAX_TICKET:,} characters")
    try:
        if (secret := secrets.get(str(jwt.get_unverified_header(text).get("kid")))) is None:
            raise Denied("the ticket was not signed with any of this node's tokens")
        payload = jwt.decode(text, secret, ["HS256"], {"require": ["exp"]}, audience=AUDIENCE)
        claims = msgspec.convert(payload, Claims)
    except jwt.ExpiredSignatureError:
        raise Denied("the ticket has expired") from None
    except jwt.InvalidSignatureError:
        raise Denied("the ticket's signature is wrong") from None
    except (jwt.InvalidTokenError, msgspec.ValidationError, RecursionError) as error:
        raise Denied(f"the ticket is malformed: {str(error)[:100]}") from None
    if claims.exp > time.time() + LONGEST + CLOCKS_DIFFER_BY:
        raise Denied("a ticket may last a day at most")
    return secret, claims
