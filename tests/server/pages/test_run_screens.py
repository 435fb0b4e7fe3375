"""The demo's runs in Chromium: light and dark, wide and at 400 px."""

import re
import zipfile

import pytest
from playwright.sync_api import expect

from cacheapp.server.demo.story import make
from tests.support import peers


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    root = tmp_path_factory.mktemp("story")
    make(str(root))
    return root


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "width"), [("light", 1200), ("dark", 400)])
def test_from_the_first_screen_to_a_published_run(open_page, serve, story, scheme, width):
    def fits():
        assert page.evaluate("document.documentElement.scrollWidth") <= width, page.url

    cache = serve(story)
    page = open_page("/", color_scheme=scheme, viewport={"width": width, "height": 800})
    expect(page.locator("#latest-runs")).to_contain_text("48 misses: messages[0].content gained 'Today is Monday.'")
    fits()
    page.get_by_role("link", name="eval, next day").click()
    expect(page.locator("#causes ins")).to_have_text("Today is Monday.")
    run_page = page.url
    page.click("#outcome-miss")
    expect(page.locator("#timeline tbody tr")).to_have_count(48)
    fits()

    page.goto(run_page)
    page.locator("#timeline a.preview").nth(1).click()
    expect(page.locator("#prompt")).to_contain_text(
        re.compile(r"Calls calculator.*Result of calculator call_1\s*312", re.DOTALL)
    )
    expect(page.locator("#used-by a")).to_have_count(3)
    fits()
    page.click("#draws")
    expect(page.locator(".draws section")).to_have_count(3)
    fits()

    page.goto(run_page)
    page.click("#run-compare")
    expect(page.locator(".pair").first).to_contain_text("A depot receives")
    expect(page.locator(".pair").first.locator("ins").first).to_be_visible()
    fits()

    page.goto(run_page)
    page.click("#publish")
    with page.expect_download() as download:
        page.click("#download")
    fits()
    assert peers.audit(download.value.path()).digest == page.inner_text("#digest")
    assert sum(name.endswith(".rds") for name in zipfile.ZipFile(download.value.path()).namelist()) == 144
    page.goto(f"{cache.url}/runs")
    expect(page.locator(".runs tbody tr")).to_have_count(3)
    fits()
