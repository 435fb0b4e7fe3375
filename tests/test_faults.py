"""Real processes that are killed, that race, or that lose their database."""

import itertools
import json
import os
import signal
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import filelock
import httpx
import psutil
import pytest

from cacheapp import Cache
from cacheapp.system import disks
from cacheapp.transfer.zipstream import ZipStream
from tests.support import peers, samples, services
from tests.support.programs import eventually, run
from tests.support.samples import key, plant

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")]

ENTRIES = 300
# Runs the command, and kills it after the Nth call of a function.
INTERRUPTED = """
import importlib, itertools, os, signal, sys
from cacheapp.cli.main import main
from cacheapp.server import boot
module, name, nth = sys.argv[1:4]
del sys.argv[1:4]
boot.setup()
module, calls = importlib.import_module(module), itertools.count(1)
real = getattr(module, name)
def dying(*arguments, **options):
    result = real(*arguments, **options)
    if next(calls) == int(nth):
        os.kill(os.getpid(), signal.SIGKILL)
    return result
setattr(module, name, dying)
main()
"""
RACER = """
import sys
from cacheapp import Cache
cache = Cache(sys.argv[1], token=sys.argv[2])
print("ready", flush=True)
sys.stdin.read()
print(*(cache.fetch(f"{n:02x}" * 32, lambda: sys.argv[3]).text for n in range(60)), cache.stats().writes)
"""


@pytest.fixture
def root(tmp_path):
    for number in range(ENTRIES):
        plant(tmp_path / "cache", key(number), f"Reply number{number}.")
    return tmp_path / "cache"


@pytest.fixture
def killed(tmp_path):
    def call(module, name, nth, *arguments):
        command = [sys.executable, "-c", INTERRUPTED, module, name, nth, *arguments]
        run(command, env=services.settings_for(tmp_path / "home"), status=-signal.SIGKILL)

    return call


def write_until_refused(api, name, acknowledged, prefix):
    with suppress(httpx.TransportError):
        for number in itertools.count():
            entry = key((prefix, number))
            status = api.put(f"/caches/{name}/entries/{entry}", json={"text": entry * 50}).status_code
            if status != 201:
                return status
            acknowledged.append(entry)
    return None


def test_a_server_killed_during_writes_loses_no_acknowledged_entry(start_server, root):
    server, acknowledged = start_server(root), []
    api = server.api(token := server.token())
    with ThreadPoolExecutor(8) as pool:
        for prefix in range(8):
            pool.submit(write_until_refused, api, "cache", acknowledged, prefix)
        eventually(lambda: len(acknowledged) > 200)
        server.kill()
    cache, report = Cache(root, offline=True), peers.audit(root)
    assert all(cache.get(entry).text == entry * 50 for entry in acknowledged)
    assert report.verdict == "clean"
    api = start_server().api(token)
    eventually(lambda: api.get("/caches/cache").json()["entries"] == report.contents.entries)


def test_a_clear_and_a_restore_that_are_killed_lose_nothing_and_can_be_run_again(cli, killed, root):
    before = samples.entry_files(root)
    killed("os", "rename", 100, "clear", root, "--yes")
    assert len(samples.entry_files(root)) == ENTRIES - 100
    assert f"Moved {ENTRIES - 100} entries" in cli("clear", root, "--yes").stdout
    killed("os", "link", 50, "restore", root)
    assert "Left" not in cli("restore", root).stdout + cli("restore", root).stdout
    assert samples.entry_files(root) == before
    assert not list(root.glob(".cacheapp/trash/*"))


def test_a_purge_that_is_killed_is_in_the_log_and_a_second_run_finishes_it(cli, killed, start_server, root):
    plant(root, key("secret"), "zyxpassword")
    cli("add", root)
    cli("index")
    killed("cacheapp.server.index.indexer", "refresh", 1, "delete", "cache", key("secret"), "--purge")
    cli("delete", "cache", key("secret"), "--purge", status=2)
    killed("os", "rename", 100, "clear", "cache", "--yes")
    cli("restore", "cache")
    cli("restore", "cache", status=2)
    server = start_server()
    assert b"zyxpassword" not in server.database_contents()
    logged = [action for (action,) in server.sql("SELECT action FROM cacheapp_event ORDER BY id")]
    assert logged == ["added", "began to purge entries", "began to clear", "restored"]


def test_a_small_change_is_reported_with_its_undo_although_it_has_to_wait(served):
    (served.root / ".cacheapp").mkdir()
    with ThreadPoolExecutor(1) as pool:
        with filelock.FileLock(served.root / ".cacheapp/lock"):
            answer = pool.submit(served.web.submit, f"{served.url}/clear")
            assert not wait([answer], 2).done
        page = answer.result().text
    assert (page.count("Moved 25 entries"), "Undo" in page) == (1, True)


def test_an_index_an_import_and_a_freeze_that_are_killed_can_be_run_again(cli, killed, start_server, root, tmp_path):
    (tmp_path / "copy").mkdir()
    cli("add", "copy")
    killed("os", "link", 100, "import", root, "copy")
    assert peers.audit(tmp_path / "copy").verdict == "clean"
    killed("cacheapp.server.index.search", "insert", 1, "index")
    merged = json.loads(cli("import", root, "copy", "--json").stdout)
    assert (merged["copied"] + merged["already_there"], 90 < merged["already_there"] < 150) == (ENTRIES, True)
    killed("os", "fsync", 1, "freeze", "copy")

    server = start_server()
    server.sql("UPDATE cacheapp_job SET heartbeat = heartbeat - 60")
    browser, api = server.session(), server.api()
    assert "The freeze was interrupted" in browser.words("/caches/copy")
    assert [
        len(api.get("/caches/copy/entries", params={"q": q, "limit": 999}).json()["items"])
        for q in ("reply", "number299")
    ] == [ENTRIES, 1]
    browser.submit("/caches/copy/freeze")
    page = eventually(lambda: "Frozen with" in (words := browser.words("/caches/copy")) and words)
    assert (peers.audit(root).digest in page, "interrupted" in page) == (True, False)
    assert set(os.listdir(tmp_path / "copy/.cacheapp")) == {"SHA256SUMS", "lock", ".gitignore", ".gitattributes"}


@pytest.mark.parametrize(
    ("action", "running", "ended"),
    [("freeze", "Freezing", "Froze"), ("clear", "Clearing", "Moved"), ("import", "Importing", "Imported 1 entry")],
)
def test_a_long_change_runs_in_the_background_with_progress_on_the_page(serve, root, action, running, ended):
    cache = serve(root)
    (root / ".cacheapp").mkdir()
    upload = {"file": ("more.jsonl", json.dumps({"key": key("new"), "text": "New."}))}
    with filelock.FileLock(root / ".cacheapp/lock"):
        page = cache.web.submit(f"{cache.url}/{action}", files=upload).text
        assert (running in page, "<progress" in page) == (True, True)
        assert cache.api.get(cache.entry(key(1))).status_code == 200
    eventually(lambda: ended in cache.web.words(cache.url))


def test_eight_racing_processes_get_one_winner_for_each_key(start_server, tmp_path):
    (tmp_path / "team").mkdir()
    server = start_server(tmp_path / "team", "--workers", "2")
    token, pipes = server.token(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    places = [f"{server.url}/team", str(tmp_path / "team")] * 4
    racers = [
        subprocess.Popen([sys.executable, "-W", "error", "-c", RACER, place, token, f"racer{me}"], **pipes)
        for me, place in enumerate(places)
    ]
    for racer in racers:
        racer.stdout.readline()
    with ThreadPoolExecutor(9) as pool:
        indexer = pool.submit(server.cli, "index")
        lines = [out.split() for out, _ in pool.map(lambda racer: racer.communicate(""), racers)]
    assert (len({tuple(line[:-1]) for line in lines}), sum(int(line[-1]) for line in lines)) == (1, 60)
    api = server.api(token)
    eventually(lambda: [api.get("/caches/team").json()[name] for name in ("entries", "writes")] == [60, 60])
    assert "locked" not in server.output + indexer.result().stderr


def test_a_write_that_races_a_freeze_is_listed_or_refused(serve, root):
    cache, acknowledged = serve(root), []
    with ThreadPoolExecutor(8) as pool:
        writers = [pool.submit(write_until_refused, cache.api, cache.name, acknowledged, prefix) for prefix in range(8)]
        eventually(lambda: len(acknowledged) > 50)
        cache.server.cli("freeze", cache.name)
    listed = (root / ".cacheapp/SHA256SUMS").read_text()
    assert ({writer.result() for writer in writers}, listed.count("\n")) == ({423}, ENTRIES + len(acknowledged))
    assert all(entry in listed for entry in acknowledged)
    assert list(peers.audit(root).findings) == []


def test_with_the_database_gone_adding_the_directory_restores_every_entry(cli, root, tmp_path):
    cli("add", root)
    cli("freeze", "cache")
    if services.POSTGRES:
        services.sql(
            services.settings_for(tmp_path / "home")["CACHEAPP_DATABASE_URL"],
            "DROP SCHEMA public CASCADE; CREATE SCHEMA public",
        )
    for path in tmp_path.glob("home/cacheapp.sqlite3*"):
        path.unlink()
    cli("add", root)
    assert f"{ENTRIES} entries, {ENTRIES} updated" in cli("index").stdout
    assert json.loads(cli("stats", "cache", "--json").stdout)["frozen"] is True


def test_distinct_requests_do_not_grow_the_database(empty):
    def rows():
        empty.stats("misses")
        tables = ("activity", "traffic", "indexedentry", "shelveduse")
        where = f"cache_id = (SELECT id FROM cacheapp_cache WHERE name = '{empty.name}')"
        return [empty.server.sql(f"SELECT count(*) FROM cacheapp_{table} WHERE {where}")[0][0] for table in tables]

    for batch in range(12):
        empty.api.post(f"{empty.url}/lookup", json={"items": [{"key": key((batch, n))} for n in range(1000)]})
        activity, hours, *per_key = rows()
    assert (empty.stats("misses"), activity, hours <= 2, per_key) == (12_000, 200, True, [0, 0])


def test_the_log_keeps_only_its_newest_lines(admin, monkeypatch):
    from cacheapp.server import database
    from cacheapp.server.auth import log

    monkeypatch.setattr(log, "KEPT", 3)
    with database.write_transaction():
        lines = [log.record(admin, "first")]
        while lines[-1].pk % 1000 or len(lines) < 4:
            lines.append(log.record(admin, "later"))
    assert list(log.events(admin)) == lines[:-4:-1]


def test_a_zip_of_more_files_than_the_old_format_can_count_reads_back(tmp_path):
    archive = ZipStream()
    with open(tmp_path / "many.zip", "wb") as file:
        for number in range(66_000):
            file.writelines(archive.add(str(number), [b"%d" % number], compress=False))
        file.writelines(archive.finish())
    archive.close()
    with zipfile.ZipFile(tmp_path / "many.zip") as read:
        assert (len(read.namelist()), read.read("65999")) == (66_000, b"65999")


@pytest.mark.skipif(sys.platform != "linux", reason="aims a signal at one thread")
def test_sigterm_stops_the_server_whichever_thread_receives_it(start_server):
    server = start_server()
    threads = [thread.id for thread in psutil.Process(server.process.pid).threads()]
    os.kill(min(set(threads) - {server.process.pid}), signal.SIGTERM)
    assert server.process.wait(20) == 0


def test_no_disk_counts_as_local_when_the_drives_cannot_be_listed(monkeypatch, tmp_path):
    def fail(**options):
        raise OSError("Insufficient buffer")

    monkeypatch.setattr(psutil, "disk_partitions", fail)
    disks._mounts_at.cache_clear()
    assert not disks.is_on_local_disk(str(tmp_path))
    disks._mounts_at.cache_clear()
