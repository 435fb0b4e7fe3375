"""What a release stored opens whole. Each sample was made by its release, with `tests/support/release_sample.py`."""

import gzip
import json
import shutil

import pytest

from tests.support import release_sample, samples
from tests.support.programs import eventually, run_python


def holds(now, then):
    """Whether an answer has all that the release's had. It may have gained fields."""
    if isinstance(then, dict):
        return all(name in now and holds(now[name], value) for name, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


@pytest.fixture(params=sorted((samples.DATA / "releases").iterdir()), ids=lambda path: path.name)
def expected(request, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    (tmp_path / "home").mkdir()
    database = tmp_path / "home/cacheapp.sqlite3"
    database.write_bytes(gzip.decompress((tmp_path / "cacheapp.sqlite3.gz").read_bytes()))
    release_sample.move_paths(database, release_sample.PLACE, str(tmp_path))
    return json.loads((tmp_path / "expected.json").read_text("utf-8"))


def test_its_program_replays_from_its_caches(expected, tmp_path):
    assert run_python(release_sample.PROGRAM, "replay", "team", "paper", cwd=tmp_path).stdout == expected["printed"]


def test_its_database_gives_the_same_answers(expected, start_server):
    server = start_server(env={"CACHEAPP_DATABASE_URL": ""})
    api = server.api(expected["token"])
    eventually(lambda: not any(each["indexing"] for each in api.get("/caches").json()["items"]))
    for path, then in expected["answers"].items():
        assert holds(api.get(path).json(), then), path
    report = api.get("/caches/paper/audit").json()
    assert (report["digest"], report["frozen"], report["findings"]) == (expected["digest"], True, [])
    assert api.post("/caches/team/restore", json={}).json()["restored"] == 1
    assert api.get(f"/caches/team/entries/{samples.key('trashed')}").json()["text"] == "Was trashed."
    assert "froze" in server.session().words("/log")
    assert "127.0.0.1:9" in server.cli("upstream", "list").stdout
