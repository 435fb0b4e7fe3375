import pytest
from playwright.sync_api import Error, expect, sync_playwright

from tests.support.programs import missing, require

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    program = require("chromium", "chromium-browser", "google-chrome")
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        try:
            launched = playwright.chromium.launch(executable_path=program, args=_QUIET)
        except Error as error:
            missing(f"{program} does not start: {error.message:.200}")
        yield launched


@pytest.fixture
def open_page(browser, server):
    """Signed-in pages. The test fails if one breaks the policy, throws, or asks another host for anything."""
    contexts, faults = [], []

    def open_one(path="/", **options):
        contexts.append(browser.new_context(base_url=server.url, **options))
        page = contexts[-1].new_page()
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on(
            "request",
            lambda request: request.url.startswith((server.url, "data:", "file:")) or faults.append(request.url),
        )
        page.goto(server.link)
        page.goto(path)
        return page

    yield open_one
    for context in contexts:
        context.close()
    assert faults == []
