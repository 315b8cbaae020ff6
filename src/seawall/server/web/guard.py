"""Protects the HTTP port from other sites' pages, and authenticates its callers."""

from collections.abc import Collection
from functools import lru_cache

from seawall.base.names import shown
from seawall.errors import Denied, Invalid
from seawall.server.access import Access
from seawall.server.config.settings import is_loopback
from seawall.server.rights import Rights
from seawall.server.web.messages import Refused, Request
from seawall.wire.web.requests import ORIGIN_HEADERS, checked_origin, host_name, why_foreign
from seawall.wire.web.responses import ANY_ORIGIN, Headers

PREFLIGHT = [
    (b"access-control-allow-methods", b"GET, HEAD, PUT, POST, DELETE"),
    (b"access-control-allow-headers", b"authorization, content-type, last-event-id"),
    (b"access-control-max-age", b"600"),
]
_CHALLENGE = b"www-authenticate", b"Bearer"


class Guard:
    """Checks a request's Host and Origin headers, and its token or ticket. Each check raises `Refused`."""

    def __init__(self, access: Access, origins: Collection[str]) -> None:
        self._access, self._origins = access, frozenset(origins)
        self._names = {host_name(origin.partition("://")[2].encode()) for origin in origins}

    def check_host(self, request: Request) -> None:
        """Stops DNS rebinding, in which a site points its own name at loopback to pass as the node's own origin.

        A node with tokens needs no such check, since the site has no token.
        """
        name = "" if self._access.needs_token else _outside_name(request.header(b"host"))
        if name and name not in self._names:
            advice = "use localhost, or set a token, or add the page's origin to allowed_origins"
            raise Refused(403, "denied", f"a node with no token is not reached as {shown(name)}: {advice}")

    def check_origin(self, request: Request) -> Headers:
        """Refuses a page from an origin that is not allowed. Otherwise returns the CORS headers for the response."""
        if request.headers.keys().isdisjoint(ORIGIN_HEADERS):
            return []
        if cause := why_foreign(request.header, self._origins):
            raise Refused(403, "denied", cause, ANY_ORIGIN)  # so that the page can read why, and stop trying
        try:
            allowed = checked_origin(request.header(b"origin").decode(errors="replace")).encode()
        except Invalid:
            return []
        return [(b"access-control-allow-origin", allowed), (b"access-control-expose-headers", b"retry-after")]

    def identify(self, request: Request, query: dict[str, str]) -> Rights:
        """Returns the caller's rights. A URL may hold a ticket but never a token, since URLs end up in logs."""
        if not self._access.needs_token:
            return self._access.unauthenticated
        scheme, _, credential = request.header(b"authorization").partition(b" ")
        try:
            if "ticket" in query:
                return self._access.identify_ticket(query["ticket"].encode(errors="surrogateescape"))
            if scheme.lower() == b"bearer":
                return self._access.identify(credential.strip())
        except Denied as error:
            raise Refused(401, "unauthorized", str(error), _CHALLENGE) from None
        raise Refused(401, "unauthorized", "send `Authorization: Bearer TOKEN`, or a ticket as ?ticket=", _CHALLENGE)


@lru_cache(16)
def _outside_name(host: bytes) -> str:
    """The name in a `Host` header, or the empty string if it has none or names this machine."""
    name = host_name(host)
    return "" if is_loopback(name) else name
