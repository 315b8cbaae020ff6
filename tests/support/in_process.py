"""A listening node in the test's own loop, for tests that look inside it. Talk to it from a thread, or with asyncio."""

import contextlib

from seawall.admission.balancer import Readiness
from seawall.server.config.settings import Settings
from seawall.server.engines import open_engine
from seawall.server.server import Server, tls_context
from tests.support.processes import free_port


class Patchable:
    """Passes everything on to an engine. A test can replace its methods, which a compiled engine does not allow."""

    def __init__(self, engine):
        self._real = engine

    def __getattr__(self, name):
        return getattr(self._real, name)


@contextlib.asynccontextmanager
async def serving(folder, engine=None, *, patchable=False, **settings):
    """Yields the `Server`. `engine` is the URL of a Valkey, or `None` for the embedded engine."""
    where = {"engine": engine} if engine else {"data": folder / "data"}
    chosen = Settings(**{"port": free_port(), "http_port": free_port(), **where, **settings})
    opened = await open_engine(chosen)
    server = Server(chosen, Patchable(opened) if patchable else opened, tls_context(chosen))
    try:
        await server.listen(Readiness())
        yield server
    finally:
        await server.close()
