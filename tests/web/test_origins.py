"""The header with which seawall.js asks why its WebSocket was refused lets nobody in."""

import pytest


@pytest.mark.parametrize("foreign", [{"origin": "http://other.test"}, {"sec_fetch_site": "cross-site"}], ids=str)
def test_a_page_of_another_site_is_refused_whatever_origin_it_claims(door, foreign):
    own = f"http://127.0.0.1:{door.port}"
    with door.get("/watch/prices", seawall_origin=own) as response:
        assert response.status == 200
    with door.get("/watch/prices", seawall_origin=own, **foreign) as response:
        assert response.status == 403
