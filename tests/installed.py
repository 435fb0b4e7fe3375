"""Checks that an installed `cacheapp` serves the demo with its templates and styles. `.ci/run` calls it."""

import re
import sys
import tempfile
from pathlib import Path

from tests.support.server import Server


def check(program, folder):
    server = Server(folder / "home", command=[program, "serve", "--demo", "--no-browser", "--port", "0"], cwd=folder)
    try:
        browser = server.session()
        page = browser.get("/").raise_for_status().text
        assert "demo-reports" in page
        assets = re.findall(r'"(/static/[^"]+)"', page)
        assert any(".css" in asset for asset in assets)
        for url in [*assets, "/caches/demo-reports", "/caches/demo-reports/entries", "/api/v1/docs"]:
            browser.get(url).raise_for_status()
    finally:
        server.stop()
    print(f"{program} serves the demo and {len(assets)} assets.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        check(sys.argv[1], Path(scratch))
