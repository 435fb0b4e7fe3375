"""Every kind of long work shows its progress, can be cancelled, and says how it ended."""

import html
import json
import re
from concurrent.futures import ThreadPoolExecutor

import filelock
import pytest

from cacheapp.core.errors import Cancelled
from tests.support import samples
from tests.support.programs import eventually
from tests.support.samples import key, plant

ENTRIES = 150


@pytest.fixture
def root(tmp_path):
    for number in range(ENTRIES):
        plant(tmp_path / "cache", key(number), f"Reply {number}.")
    (tmp_path / "cache/.cacheapp").mkdir()
    return tmp_path / "cache"


def field(page, pattern):
    return html.unescape(re.search(pattern, page)[1])


def job_form(page, kind):
    return field(page, rf'(?s)id="job-{kind}".*?action="([^"]*)"')


@pytest.mark.parametrize("kind", ["audit", "freeze", "clear", "prune", "restore", "import"])
@pytest.mark.slow
def test_a_cancelled_job_stops_says_so_and_can_be_run_again(admin, root, kind, monkeypatch):
    from cacheapp.server.background import audits, jobs
    from cacheapp.server.caches import registering
    from cacheapp.server.caches.registered import RegisteredHandle

    monkeypatch.setattr(jobs, "_BEAT_SECONDS", 0.01)
    (cache,) = registering.add_all(admin, str(root), name=f"job-{kind}")
    handle, lines = RegisteredHandle(admin, cache), root.with_name("more.jsonl")
    lines.write_text("".join(json.dumps({"key": key(-n), "text": "New."}) + "\n" for n in range(1, ENTRIES)))
    if kind == "restore":
        handle.clear()

    def import_lines(progress):
        return handle.import_from(str(lines), lines.name, progress)

    work = {
        "audit": lambda progress: audits.run(cache, progress),
        "freeze": handle.freeze,
        "clear": lambda progress: handle.clear(progress=progress),
        "prune": lambda progress: handle.remove(map(key, range(ENTRIES)), reason="pruned", progress=progress),
        "restore": lambda progress: handle.restore(None, progress),
        "import": import_lines,
    }[kind]

    def cancel_and_await_a_heartbeat(done, total):
        job = jobs.shown(cache)[kind].job
        jobs.cancel(cache, job.pk)
        for _ in range(3):
            job = eventually(lambda last=job: (now := jobs.shown(cache)[kind].job).heartbeat > last.heartbeat and now)

    with pytest.raises(Cancelled, match=f"The {kind} of job-{kind} was cancelled"):
        work(cancel_and_await_a_heartbeat)
    assert (jobs.state_of(cache, kind), cache.store.frozen) == ("cancelled", False)
    work(lambda done, total: None)
    left = {"clear": 0, "prune": 0, "import": 2 * ENTRIES - 1}.get(kind, ENTRIES)
    assert (cache.store.size().entries, cache.store.frozen) == (left, kind == "freeze")
    assert jobs.state_of(cache, kind) in (None, "done")


@pytest.mark.slow
def test_a_prune_and_a_restore_do_not_block_the_page_and_end_with_undo(serve, root):
    cache, before = serve(root), samples.entry_files(root)
    url = f"{cache.url}/prune?older_than=1d"
    confirmed = {"selection": field(cache.web.get(url).text, r'name="selection" value="(\w+)"')}
    with filelock.FileLock(root / ".cacheapp/lock"):
        assert "Pruning" in cache.web.submit(url, confirmed).text
    page = eventually(lambda: f"Moved {ENTRIES} entries" in (text := cache.web.get(cache.url).text) and text)
    with filelock.FileLock(root / ".cacheapp/lock"):
        undo = {"batch": field(page, r'name="batch" value="([^"]+)">Undo')}
        assert "Restoring" in cache.web.submit(f"{cache.url}/restore", undo).text
    page = eventually(lambda: f"Restored {ENTRIES} entries" in (text := cache.web.get(cache.url).text) and text)
    assert samples.entry_files(root) == before
    assert "job-restore" not in cache.web.submit(job_form(page, "restore")).text


def test_a_job_that_rest_waits_for_can_be_cancelled_from_the_page(serve, root):
    cache = serve(root)

    def heartbeat():
        return cache.server.sql("SELECT heartbeat FROM cacheapp_job WHERE kind = 'clear' AND cancelled")

    with ThreadPoolExecutor(1) as pool, filelock.FileLock(root / ".cacheapp/lock"):
        answer = pool.submit(cache.api.delete, f"{cache.url}/entries?all=true")
        page = eventually(lambda: "job-clear" in (text := cache.web.get(cache.url).text) and text)
        assert "It is stopping" in cache.web.submit(job_form(page, "clear"), {"cancel": "yes"}).text
        for _ in range(2):
            last = heartbeat()
            eventually(lambda last=last: heartbeat() != last)
    assert (answer.result().status_code, answer.result().json()["code"]) == (409, "cancelled")
    assert ("was cancelled" in cache.web.words(cache.url), len(samples.entry_files(root))) == (True, ENTRIES)
