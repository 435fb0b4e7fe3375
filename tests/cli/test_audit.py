import json
import re
import sys

import pytest

from tests.support import samples
from tests.support.programs import refusal, resource_limit, without_root_powers
from tests.support.samples import RECORDING, SECRET, key, plant


@pytest.mark.slow
def test_the_report_needs_no_set_up_and_says_what_to_do(cli, suspect, tmp_path):
    printed = cli("audit", suspect, status=1).stdout
    assert printed.startswith("Verdict: unsafe")
    for part in ("Digest", "gpt-4o-mini (10)", "2099-01-01", "120 input", "danger: code (4)", "What to do:", "Git LFS"):
        assert part in printed
    assert not (tmp_path / "home").exists()


@pytest.mark.slow
def test_the_exit_status_follows_fail_on(cli, clean):
    cli("audit", clean)
    cli("audit", clean, "--fail-on", "note", status=1)
    cli("audit", clean, "--recording", RECORDING, "--fail-on", "danger")
    assert "vouches for 6 entries" in cli("audit", clean, "--recording", RECORDING, status=1).stdout


@pytest.mark.slow
def test_expect_checks_a_published_digest(cli, clean):
    report = json.loads(cli("audit", clean, "--json").stdout)
    assert (report["verdict"], report["format"], report["entries"]) == ("clean", "harnessr", 25)
    assert list(report["findings"][0]) == ["code", "severity", "path", "key", "message"]
    cli("audit", clean, "--expect", report["digest"].upper())
    assert "danger: drift" in cli("audit", clean, "--expect", "0" * 64, status=1).stdout
    assert "not a digest" in refusal(cli("audit", clean, "--expect", "abc", status=2))


@pytest.mark.skipif(sys.platform == "win32", reason="needs odd file names")
@pytest.mark.slow
def test_no_output_holds_a_secret_a_control_character_or_markup(cli, tmp_path):
    root, nasty = tmp_path / "c", "\x1b]0;x\x07\x9b\u202e<script>"
    plant(root, key(1), f"{nasty} {SECRET}", model=f"{nasty} {SECRET}", raw=samples.chat_raw({"content": SECRET}))
    (root / f"{key(2)}.rds.{nasty} {SECRET}").touch()
    plant(tmp_path / "d", key(1), f"other {nasty}")
    outputs = [cli("audit", root, *flags, status=1).stdout for flags in (["--html", "r.html"], ["--json"])]
    outputs += [cli("diff", root, "d", status=1).stdout, cli("import", root, "d").stdout]
    page = (tmp_path / "r.html").read_text("utf-8")
    for output in (*outputs, page):
        assert SECRET[8:20] not in output
        assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", output)
    assert "&lt;script&gt;" in page
    assert not re.search(r"<script|<link|src=|href=|url\(", page)


@pytest.mark.slow
def test_hostile_samples_are_refused_under_a_memory_cap(cli, suspect):
    done = cli("audit", suspect, "--json", status=1, preexec_fn=resource_limit("RLIMIT_AS", 1 << 30))
    assert sum(each["code"] == "too-large" for each in json.loads(done.stdout)["findings"]) == 3


def test_what_may_not_be_read_is_never_clean(cli, clean):
    (clean / samples.about("xz")["path"]).chmod(0)
    (clean / "8a").chmod(0)
    done = cli("audit", clean, "--json", status=1, prefix=without_root_powers())
    (clean / "8a").chmod(0o755)
    paths = [each["path"] for each in json.loads(done.stdout)["findings"] if each["code"] == "uninspectable"]
    assert paths == ["8a", samples.about("xz")["path"]]
