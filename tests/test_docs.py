"""The manual's examples run as they are printed, and its links lead somewhere."""

import re
import sys

import pytest

from cacheapp.audit.findings import KINDS
from cacheapp.cli.main import cacheapp
from cacheapp.verify.questions import SKIPS
from tests.support import experiment
from tests.support.programs import require, require_r, require_ruby, run, run_python
from tests.support.samples import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)


INTERPRETERS = {
    "bash": lambda: require("curl") and require("bash"),
    "python": lambda: sys.executable,
    "r": lambda: require_r("httr", "jsonlite"),
    "ruby": lambda: require_ruby("json", "net/http"),
}


@pytest.mark.parametrize("language", INTERPRETERS)
@pytest.mark.slow
def test_a_rest_example_stores_a_reply_that_python_then_finds(server, tmp_path, language):
    program = INTERPRETERS[language]()
    api = server.api(server.admin_token)
    assert api.post("/caches", json={"name": f"docs-{language}"}).status_code == 201
    env = {"CACHEAPP_URL": server.url, "CACHEAPP_TOKEN": server.token("write", [f"docs-{language}"])}

    for each, runner in ((language, program), ("python", sys.executable)):
        (code,) = examples("docs/rest.md", each)
        (tmp_path / "example").write_text(code.replace("/team", f"/docs-{language}"))
        assert "Seven." in run([runner, tmp_path / "example"], env=env).stdout

    described = api.get(f"/caches/docs-{language}").json()
    reported = (40, 2, 2) if language == "r" else (0, 0, 0)
    assert [described[name] for name in ("hits", "misses", "writes")] == [1 + count for count in reported]


@pytest.mark.parametrize("page", ["README.md", "docs/client.md"])
@pytest.mark.slow
def test_a_local_example_prints_what_its_comment_says(page, tmp_path):
    code = examples(page, "python")[0]
    assert run_python(code, cwd=tmp_path).stdout == code.rpartition("# ")[2]


@pytest.mark.parametrize(
    ("page", "place", "wanted"), [("docs/client.md", 1, "Reply 1.\nReply 2.\nReply 1.\n"), ("docs/runs.md", 0, "2 0\n")]
)
@pytest.mark.slow
def test_an_sdk_example_pays_for_two_draws_and_replays_the_rest(provider, tmp_path, page, place, wanted):
    env = {"OPENAI_BASE_URL": f"{provider.url}/v1", "OPENAI_API_KEY": "stand-in"}
    printed = run_python(examples(page, "python")[place], cwd=tmp_path, env=env).stdout
    assert (printed, len(provider.calls)) == (wanted, 2)


def test_ci_runs_the_test_command_of_the_readme():
    assert examples("README.md", "sh")[1].strip() in (ROOT / ".ci" / "run").read_text()


def test_every_reason_to_skip_is_explained():
    text = (ROOT / "docs" / "verify.md").read_text("utf-8")
    assert [reason for reason in SKIPS if f"`{reason}`" not in text] == []


def test_help_lists_every_command_under_a_task():
    listed = re.findall(r"^  ([a-z]+)  ", experiment.command("--help").partition("Run a program:")[2], re.MULTILINE)
    assert sorted(listed) == cacheapp.list_commands(None)


def test_every_finding_is_explained():
    text = (ROOT / "docs" / "auditing.md").read_text("utf-8")
    assert [code for code in KINDS if f"`{code}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", text := page.read_text("utf-8"))
    assert len(links) == text.count("](") - text.count("](http")
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
