import re

import pytest
from playwright.sync_api import expect
from support.viewer_runs import launch_chromium

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """A browser page that fails the test on an exception, a CSP violation or a request to any other URL."""
    with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        page = context.new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", lambda message: "ERR_CONNECTION" in message.text or errors.append(message.text))
        allowed_urls = re.compile(r"http://127\.0\.0\.1:\d+/\w{32}/(api/|$)|file:.*\.html")
        page.on("request", lambda request: allowed_urls.match(request.url) or errors.append(request.url))
        yield page
    assert errors == []
