"""An audit can be acted on, and is never stale."""

import io
import json
import re
import zipfile
from pathlib import Path

import pytest

from tests.support import samples
from tests.support.samples import RECORDING, SECRET, key, plant
from tests.support.server import words


def verdict(served):
    return served.api.get(f"{served.url}/audit").json()["verdict"]


def archive_of(tmp_path, extra):
    for name in ("one", "two"):
        plant(tmp_path / "packed" / name, key(name))
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for path, data in (samples.snapshot(tmp_path / "packed") | extra).items():
            archive.writestr(path, data)
    return packed.getvalue()


@pytest.mark.slow
def test_a_flagged_file_is_set_aside_for_every_cache_of_its_archive_and_can_come_back(server, tmp_path):
    web, api = server.session(), server.api()
    web.submit("/upload", files={"archive": ("study.zip", archive_of(tmp_path, {".Rprofile": b"quit()"}))})

    def verdicts():
        return [api.get(f"/caches/study-{name}/audit").json()["verdict"] for name in ("one", "two")]

    assert verdicts() == ["unsafe", "unsafe"]
    path = re.search(r'name="file" value="([^"]+)"', web.get("/caches/study-one/audit").text)[1]
    page = web.submit("/caches/study-one/findings", {"file": path})
    assert verdicts() == ["clean", "clean"]
    web.submit("/caches/study-one/findings", {"put_back": re.search(r'name="put_back" value="(\d+)"', page.text)[1]})
    assert verdicts() == ["unsafe", "unsafe"]


def test_unregistering_says_where_a_file_was_set_aside(serve, clean):
    (clean / ".Rprofile").write_text("quit()")
    served = serve(clean)
    served.web.get(f"{served.url}/audit")
    served.web.submit(f"{served.url}/findings", {"file": "startup-file .Rprofile"})
    told = words(served.web.submit(f"{served.url}/unregister"))
    assert Path(re.search(r"\.Rprofile was set aside, as (\S+)", told)[1]).read_text() == "quit()"


def test_only_a_flagged_file_can_be_set_aside(served, tmp_path):
    (tmp_path / "other").write_text("Not the cache's.")
    served.web.get(f"{served.url}/audit")
    assert served.web.submit(f"{served.url}/findings", {"file": "startup-file ../other"}).status_code == 409
    assert (tmp_path / "other").exists()


@pytest.mark.slow
def test_a_double_click_uploads_once_and_a_japanese_name_is_kept(server, tmp_path):
    web, packed = server.session(), archive_of(tmp_path, {})
    for _ in range(2):
        web.submit("/upload", files={"archive": ("実験1.zip", packed)})
    names = [each["name"] for each in server.api().get("/caches").json()["items"]]
    assert sorted(names) == ["実験1-one", "実験1-two"]


@pytest.mark.slow
def test_an_accepted_finding_is_logged_and_listed_until_its_entry_changes(empty):
    plant(empty.root, key(1), f"Example key: {SECRET}")
    assert "Audited at" in empty.web.words(f"{empty.url}/audit")
    empty.web.submit(f"{empty.url}/findings", {"key": f"secret {key(1)}", "accept": "1"})
    report = empty.api.get(f"{empty.url}/audit").json()
    assert (report["verdict"], [each["code"] for each in report["accepted"]]) == ("clean", ["secret"])
    assert "accepted a finding" in empty.web.words("/log", params={"cache": empty.name})
    plant(empty.root, key(1), f"Another: {SECRET}")
    assert verdict(empty) != "clean"


def test_the_command_ignores_a_code_and_lists_what_it_ignored(cli, tmp_path):
    plant(tmp_path / "cache", key(1), f"Example key: {SECRET}")
    report = json.loads(cli("audit", "cache", "--ignore", "secret", "--json").stdout)
    assert (report["findings"], [each["code"] for each in report["accepted"]]) == ([], ["secret"])
    assert "secrte" in cli("audit", "cache", "--ignore", "secrte", status=2).stderr


@pytest.mark.slow
def test_audit_and_compare_see_a_file_that_was_edited_in_place(serve, tmp_path):
    for name in "ab":
        plant(tmp_path / name, key(1), "The same.")
    a, b = serve(tmp_path / "a"), serve(tmp_path / "b")
    compare = f"/compare?a={a.name}&b={b.name}"
    assert "Different replies 0" in a.web.words(compare)
    assert "secret" not in a.web.words(f"{a.url}/audit").lower()
    plant(tmp_path / "c", key(1), f"Now {SECRET}")
    samples.path_of(a.root, key(1)).write_bytes(samples.path_of(tmp_path / "c", key(1)).read_bytes())
    assert "secret" in a.web.words(f"{a.url}/audit")
    page = a.web.words(compare)
    assert "Different replies 1" in page
    assert SECRET not in page


def test_drift_shows_on_every_page_and_ends_with_a_new_freeze(served):
    served.api.patch(served.url, json={"frozen": True})
    plant(served.root, key("late"))
    for page in ("", "/entries", "/manage", "/audit", "/runs", "/keys", f"/entries/{key('late')}"):
        assert "Last checked" in served.web.words(served.url + page), page
    assert served.web.get(f"{served.url}/export?format=zip").status_code == 409
    served.api.patch(served.url, json={"frozen": False})
    served.api.patch(served.url, json={"frozen": True})
    assert "Files have changed" not in served.web.words(f"{served.url}/entries")


def test_json_lines_do_not_launder_a_key_mismatch(cli, tmp_path):
    plant(tmp_path / "cache", key(1))
    samples.plant_bytes(tmp_path / "cache", key(2), samples.path_of(tmp_path / "cache", key(1)).read_bytes())
    cli("export", "cache", "-o", "out.jsonl")
    imported = json.loads(cli("import", "out.jsonl", "./copy", "--json").stdout)
    assert (imported["copied"], [each["reason"] for each in imported["skipped"]]) == (1, ["key-mismatch"])


def attach(served, data, name="trace.json"):
    return served.web.submit(f"{served.url}/attach", files={"recording": (name, data)})


def recording_of(*steps):
    """The sample recording, with steps that have no key: each is a question and a reply."""
    recording = json.loads(RECORDING.read_text("utf-8"))
    recording["steps"] = [
        {"model": "m", "ok": True, "cached": True, "prompt": [{"role": "user", "content": asked}], "response": text}
        for asked, text in steps
    ]
    return json.dumps(recording)


def test_a_prompt_that_might_be_another_steps_is_not_shown(empty):
    for number, text in enumerate(["Yes.", "Yes.", "Seven."]):
        plant(empty.root, key(number), text, model="m")
    attach(empty, recording_of(("Is it red?", "Yes."), ("Is it round?", "Yes."), ("How many?", "Seven.")))
    assert "Is it r" not in empty.web.words(empty.entry(key(0))) + empty.web.words(empty.entry(key(1)))
    assert "How many?" in empty.web.words(empty.entry(key(2)))


def test_recordings_change_the_hit_rate_only_while_they_are_attached_and_trusted(empty):
    for text in ("One.", "Two."):
        plant(empty.root, key(text), text, model="m")
    assert "another cache's recording" in words(attach(empty, RECORDING.read_bytes()))
    attach(empty, recording_of(("First?", "One.")))
    page = attach(empty, recording_of(("Second?", "Two.")))
    assert re.findall(r'name="recording" value="([^"]+)"', page.text) == ["trace.json", "trace.json (2)"]
    assert empty.stats("hits") == 2
    empty.web.submit(f"{empty.url}/detach", {"recording": "trace.json"})
    empty.web.submit(f"{empty.url}/distrust")
    attach(empty, recording_of(("First?", "One.")))
    assert empty.stats("hits") == 1
