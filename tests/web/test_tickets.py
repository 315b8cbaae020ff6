"""Tickets as other languages' JWT libraries write them."""

import json
import math
import time
from hashlib import sha256

import jwt
import pytest

from tests.support.http import get, websocket
from tests.support.processes import NodeProcess
from tests.web.conftest import RULES, SECRET

KID = sha256(SECRET.encode()).hexdigest()[:16]


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    node = NodeProcess(tmp_path_factory.mktemp("node"), "--token", SECRET, config=RULES)
    try:
        yield node.start().http_port
    finally:
        node.kill()
    assert "Traceback" not in node.log, node.log


def signed(claims, kid=KID):
    """A time is given in seconds from now."""
    claims = {"aud": "seawall", "exp": 600, "read": ["prices"]} | claims
    times = {name: time.time() + claims[name] for name in ("exp", "nbf", "iat") if claims.get(name) is not None}
    return jwt.api_jws.encode(json.dumps(claims | times).encode(), SECRET, "HS256", {"kid": kid} if kid else None)


@pytest.mark.parametrize(
    "claims",
    [
        {"iat": 2},
        {"iat": 30, "nbf": 30},
        {"write": None},
        dict.fromkeys(["sub", "patterns", "nbf", "iat", "jti", "iss"]),
        {"sub": 42, "jti": 7},
        {"read": "prices"},
        {"aud": ["shop", "seawall"]},
    ],
    ids=str,
)
def test_a_ticket_is_accepted_and_gives_only_its_rights(port, claims):
    ticket = signed(claims)
    assert get(port, f"/maps/prices/absent?ticket={ticket}")[0] == 404
    assert get(port, f"/maps/p/absent?ticket={ticket}")[0] == 403
    assert get(port, f"/maps/prices/k?ticket={ticket}", "PUT", b"1")[0] == 403


def test_empty_text_gives_no_right_on_the_default_map(port):
    assert get(port, f"/maps//k?ticket={signed({'write': ''})}", "PUT", b"1")[0] == 403
    assert get(port, f"/maps//k?ticket={signed({'write': ['']})}", "PUT", b"1")[0] == 204


def test_a_subject_of_zero_is_a_user(port):
    with websocket(port, f"/subscribe/orders.0?durable=tab&ticket={signed({'sub': 0, 'read': 'orders.0'})}") as socket:
        assert socket.opening["type"] == "open"


@pytest.mark.parametrize(
    ("claims", "cause"),
    [
        ({"exp": -1}, "expired"),
        ({"exp": None}, "exp"),
        ({"exp": math.nan}, "expired"),
        ({"exp": math.inf}, "a day at most"),
        ({"exp": 2e12}, "in seconds"),
        ({"nbf": 300}, "not valid yet"),
        ({"nbf": math.nan}, "not valid yet"),
        ({"aud": None}, "aud"),
        ({"patterns": "false"}, "patterns"),
        ({"sub": True}, "sub"),
        ({"write": True}, "write"),
    ],
    ids=str,
)
def test_a_ticket_that_is_not_safe_to_take_is_refused_with_the_cause(port, claims, cause):
    status, body = get(port, f"/maps/prices/k?ticket={signed(claims)}")
    assert status == 401 and cause in json.loads(body)["message"]


def test_a_ticket_with_no_key_id_is_told_how_to_make_one(port):
    status, body = get(port, f"/maps/prices/k?ticket={signed({}, kid=None)}")
    assert status == 401 and "SHA-256" in json.loads(body)["message"]
