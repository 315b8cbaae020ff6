"""How long the node keeps an HTTP connection between requests."""

from seawall.server.config.settings import Settings
from tests.support.raw import Raw


def test_by_default_the_node_outlasts_a_balancer_that_idles_for_a_minute():
    assert Settings().http_idle > 60


def test_an_idle_connection_is_closed_after_http_idle(start_node):
    with Raw(start_node("--http-idle", "100ms").http_port) as raw:
        raw.socket.sendall(b"GET /ready HTTP/1.1\r\nhost: localhost\r\n\r\n")
        assert b"connection: keep-alive" in raw.rest()
