"""A visitor whom the gate refuses ends up with a working page, and need do nothing."""

import pytest
from playwright.async_api import Error

from tests.asgi.gated_site import SCRIPTS
from tests.support.http import get
from tests.support.uvicorn import uvicorn
from tests.support.waiting import until, wait_until


async def refused_visit(page, server, fragment=""):
    """Returns once the real page has loaded, with how many of its scripts ran.

    The browser sends no `Sec-Fetch-Dest` to this host, so the gate cannot tell its scripts from other requests.
    """

    async def refused():
        await page.goto("about:blank")
        wait_until(lambda: 429 in [get(server.port, "/0.js")[0] for _ in range(10)])
        return (await page.goto(f"http://site.test:{server.port}/{fragment}")).status == 429

    async def loaded():
        try:
            return await page.evaluate("document.readyState === 'complete' && 'ran' in window")
        except Error:  # it is navigating
            return False

    await until(refused)
    await until(loaded)
    return await page.evaluate("ran")


@pytest.mark.parametrize("own_page", ["", "<p>Busy: {message}"], ids=["the gate's page", "the site's page"])
async def test_the_page_tries_again_at_an_address_with_a_fragment(page, own_page):
    with uvicorn("tests.asgi.gated_site:limited", "--factory", RATE="1/s", PAGE=own_page) as server:
        await refused_visit(page, server, "#/basket")
        assert page.url.endswith("/#/basket")


async def test_the_retry_waits_until_the_pages_scripts_can_come_too(page):
    with uvicorn("tests.asgi.gated_site:limited", "--factory", RATE=f"{SCRIPTS + 1}/5s") as server:
        assert await refused_visit(page, server) == SCRIPTS


async def test_a_page_that_gets_in_with_the_last_of_the_burst_still_gets_its_scripts(page):
    with uvicorn("tests.asgi.gated_site:limited", "--factory", RATE="2/s") as server:
        await page.goto(f"http://127.0.0.1:{server.port}/")
        assert await page.evaluate("ran") == SCRIPTS
