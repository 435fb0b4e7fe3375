"""What a release stored opens whole. Each sample was made by its release, with `tests/support/release_sample.py`."""

import gzip
import json
import shutil
import sys
from datetime import UTC, datetime, timedelta

import pytest

from tests.support import release_sample, samples
from tests.support.programs import eventually, run_python

# Sizes depend on the file system. A recording's steps are a few microseconds apart, and are priced when read.
MAY_DIFFER = ("disk_bytes", "trash_bytes", "ended", "updated", "spent")


def holds(now, then):
    """Whether an answer has all that the release's had. It may have gained fields."""
    if isinstance(then, dict):
        return all(name in now and holds(now[name], value) for name, value in then.items() if name not in MAY_DIFFER)
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


RELEASES = sorted(path.name for path in (samples.DATA / "releases").iterdir())
with_runs = pytest.mark.parametrize("expected", [name for name in RELEASES if name != "1f1380f"], indirect=True)


@pytest.fixture(params=RELEASES)
def expected(request, tmp_path):
    shutil.copytree(samples.DATA / "releases" / request.param, tmp_path, dirs_exist_ok=True)
    # A batch in the trash expires by the date in its name.
    for batch in list(tmp_path.glob("*/.cacheapp/trash/*")):
        batch.rename(batch.with_name(f"{datetime.now(UTC) - timedelta(days=1):%Y%m%d}{batch.name[8:]}"))
    (tmp_path / "home").mkdir()
    database = tmp_path / "home/cacheapp.sqlite3"
    database.write_bytes(gzip.decompress((tmp_path / "cacheapp.sqlite3.gz").read_bytes()))
    release_sample.move_paths(database, release_sample.PLACE, str(tmp_path))
    return json.loads((tmp_path / "expected.json").read_text("utf-8"))


def test_its_program_replays_from_its_caches(expected, tmp_path):
    assert run_python(release_sample.PROGRAM, "replay", "team", "paper", cwd=tmp_path).stdout == expected["printed"]


@pytest.mark.slow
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


@with_runs
@pytest.mark.slow
def test_its_runs_replay_and_its_published_digest_checks(expected, cli, tmp_path):
    (tmp_path / "eval.py").write_text(release_sample.EVAL)
    runs, sqlite = expected["runs"], {"CACHEAPP_DATABASE_URL": ""}

    def replayed(name, cache, *flags):
        return cli("run", "--cache", cache, *flags, sys.executable, "eval.py", *release_sample.RUNS[name], env=sqlite)

    assert "Verdict: clean" in cli("audit", "final.zip", "--expect", runs["digest"]).stdout
    cli("pull", "final.zip", "copy", "--expect", runs["digest"], env=sqlite)
    cli("export", "lab", "--run", "final", "-o", "again.zip", env=sqlite)
    cli("audit", "again.zip", "--expect", runs["digest"])
    for name, cache in [("final", "final.zip"), ("final", "copy"), ("final", "lab"), ("other", "lab")]:
        assert replayed(name, cache, "--offline").stdout == runs["printed"][name]
        exact = replayed(name, cache, "--replay", name)
        assert (exact.stdout, "cannot be checked" in exact.stderr) == (runs["printed"][name], True)


@with_runs
@pytest.mark.slow
def test_its_pin_moves_into_the_cache_and_holds(expected, cli, tmp_path):
    cli("remove", "lab", env={"CACHEAPP_DATABASE_URL": ""})
    assert "Moved 1 entry" in cli("prune", tmp_path / "lab", "--older-than", "1s").stdout
    assert "final" in cli("limit", tmp_path / "lab").stdout


@with_runs
@pytest.mark.slow
def test_its_seeded_runs_rerun_free_and_another_seed_pays(expected, cli, provider, tmp_path):
    (tmp_path / "eval.py").write_text(release_sample.EVAL)
    env = {"CACHEAPP_DATABASE_URL": "", "http_proxy": provider.url}

    def rerun(*arguments):
        return cli("run", "--cache", "lab", sys.executable, "eval.py", *arguments, env=env).stdout

    for _ in range(2):
        assert {name: rerun(*words) for name, words in release_sample.RUNS.items()} == expected["runs"]["printed"]
    assert provider.calls == []
    rerun("tea", "--seed", "2")
    assert len(provider.calls) == 3


@with_runs
@pytest.mark.slow
@pytest.mark.parametrize("has_records", [True, False])
def test_its_cache_replays_offline_under_pytest(expected, cli, tmp_path, has_records):
    if not has_records:
        shutil.rmtree(tmp_path / "lab/.cacheapp")
    (tmp_path / "eval.py").write_text(release_sample.EVAL)
    (tmp_path / "test_it.py").write_text(
        "import runpy, sys\ndef test_it():\n    sys.argv[1] = 'tea'\n    runpy.run_path('eval.py')"
    )
    line = ["--offline", "--cache", "lab", sys.executable, "-m", "pytest", "-qs", "test_it.py"]
    assert expected["runs"]["printed"]["final"] in cli("run", *line, env={"CACHEAPP_DATABASE_URL": ""}).stdout
