"""The routes for operators, and the files that browsers load."""

from functools import cache

import msgspec

from seawall.server.web.call import Call
from seawall.wire.web.responses import ANY_ORIGIN, JSON, SCRIPT, Response, content, static

_POLICY = b"content-security-policy", b"default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'"

FILES = {
    b"/": ("dashboard.html", b"text/html; charset=utf-8", [_POLICY]),
    b"/dashboard.css": ("dashboard.css", b"text/css; charset=utf-8", []),
    b"/dashboard.js": ("dashboard.js", SCRIPT, []),
    b"/seawall.js": ("seawall.js", SCRIPT, [ANY_ORIGIN]),
}
"""By path: the file, its content type and its extra headers. They hold no data, so they need no token."""


@cache
def file(path: bytes) -> Response:
    name, kind, headers = FILES[path]
    return content(kind, static(name), 200, *headers)


async def status(call: Call) -> Response:
    return content(JSON, msgspec.json.encode(await call.port.node.overview.status()))


async def metrics(call: Call) -> Response:
    from seawall.server.web.metrics import CONTENT_TYPE, exposition  # its library is slow to import

    node = call.port.node
    return content(
        CONTENT_TYPE, exposition(await node.overview.workers(), node.engine.describe(), node.engine.shards())
    )
