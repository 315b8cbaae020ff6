"""Small applications behind a gate, for a server to run."""

import os

from starlette.applications import Starlette
from starlette.responses import HTMLResponse, PlainTextResponse
from starlette.routing import Route

from seawall.admission import balancer
from seawall.asgi import Gate

SCRIPTS = 5


def worker():
    """Answers with its process id. Its weight is up at once, so that tests need not wait for that."""
    balancer.RAMP_SECONDS = 0.001
    app = Starlette(routes=[Route("/", lambda request: PlainTextResponse(str(os.getpid())))])
    return Gate(app, agent_port=int(os.environ["AGENT_PORT"]))


def limited():
    """A page that counts its scripts as they run."""
    page = '<link rel="icon" href="data:,"><script>ran = 0</script>'
    page += "".join(f'<script src="/{number}.js"></script>' for number in range(SCRIPTS))
    routes = [
        Route("/", lambda request: HTMLResponse(page)),
        Route("/{number}.js", lambda request: PlainTextResponse("ran++", media_type="text/javascript")),
    ]
    own_page = {"page": os.environ["PAGE"]} if os.environ.get("PAGE") else {}
    return Gate(Starlette(routes=routes), rate=os.environ["RATE"], **own_page)
