"""What is particular to a directory, a server, the environment or another process."""

import json
import socket
import sys
import threading
import time
from pathlib import Path
from wsgiref.simple_server import make_server

import filelock
import pytest

import cacheapp
from cacheapp import AccessDenied, BadInput, Cache, CacheWarning, Frozen, LegacyKeyWarning, NotFound, Request
from cacheapp.stores import remote
from cacheapp.stores.directory import DirectoryStore
from cacheapp.system import locks
from tests.support import samples
from tests.support.programs import eventually, resource_limit, run, run_python, without_root_powers
from tests.support.samples import key, plant

A, B = key("a"), key("b")
FIELDS = {"api": "chat", "base_url": "u", "model": "m", "max_output": 9, "messages": [{"role": "user", "content": "?"}]}


def ours(warned):
    """The garbage collector may add warnings of its own."""
    return sum(issubclass(each.category, CacheWarning) for each in warned)


def reports(root):
    return [json.loads(path.read_text()) for path in Path(root).glob(".cacheapp/usage/*.json")]


@pytest.fixture(params=["directory", "server"])
def cache_on(request):
    """A `Cache` for a directory: opened directly, or through a server."""
    if request.param == "directory":
        return Cache
    server = request.getfixturevalue("server")
    return lambda root, **form: Cache(f"{server.url}/{server.add(root, **form)}", token=server.admin_token)


def test_the_public_names():
    values = {"Cache", "Reply", "Request", "Stats", "Usage", "canonical_key", "CacheTransport", "AsyncCacheTransport"}
    errors = {"CacheappError", "AccessDenied", "BadInput", "CacheMiss", "Frozen", "NotFound", "Unavailable", "Pinned"}
    assert set(cacheapp.__all__) == values | errors | {"CacheWarning", "LegacyKeyWarning", "Run"}


def test_import_loads_no_django_and_writes_nothing(tmp_path):
    env = {name: str(tmp_path) for name in ("HOME", "TMPDIR", "XDG_DATA_HOME")} | {"CACHEAPP_HOME": str(tmp_path / "h")}
    assert run_python("import cacheapp, sys; print('django' in sys.modules)", env=env, cwd=tmp_path).stdout == "False\n"
    assert not list(tmp_path.iterdir())


def test_only_draw_0_falls_back_to_the_legacy_key_which_warns_once_and_is_never_rewritten(cache_on, tmp_path):
    plant(tmp_path / "c", Request(**FIELDS).legacy_key, "old")
    before, cache = samples.entry_files(tmp_path / "c"), cache_on(tmp_path / "c")
    with pytest.warns(LegacyKeyWarning) as warned:
        assert [cache.fetch(Request(**FIELDS), lambda: "new").text for _ in range(2)] == ["old", "old"]
    assert [each.filename for each in warned if each.category is LegacyKeyWarning] == [__file__]
    assert cache.get(Request(**FIELDS, draw_index=1)) is None
    assert (cache.stats().hits, cache.stats().legacy_hits, samples.entry_files(tmp_path / "c")) == (2, 2, before)


def test_the_fallback_is_read_second_and_never_changed(cache_on, tmp_path):
    plant(tmp_path / "old", A, "old")
    before, cache = samples.snapshot(tmp_path / "old"), cache_on(tmp_path / "c", fallback=str(tmp_path / "old"))
    assert cache.get(A).text == "old"
    cache.put(A, "new")
    assert (cache.get(A).text, cache.clear(), cache.get(A).text, cache.delete(A)) == ("new", 1, "old", False)
    assert samples.snapshot(tmp_path / "old") == before


def test_a_frozen_cache_says_once_that_it_stores_nothing(cache_on, clean):
    DirectoryStore(str(clean)).freeze()
    before, cache = samples.snapshot(clean), cache_on(clean)
    with pytest.warns(CacheWarning, match="frozen") as warned:
        assert [cache.fetch(name, lambda: "paid").text for name in (A, B)] == ["paid", "paid"]
    with pytest.raises(Frozen):
        cache.clear()
    cache.close()
    assert (sum(each.category is CacheWarning for each in warned), samples.snapshot(clean)) == (1, before)


@pytest.mark.parametrize("keep", [False, True])
def test_prompts_are_stored_only_when_asked_for(cache_on, tmp_path, keep):
    cache, request = cache_on(tmp_path / "c", **({"keep_prompts": True} if keep else {})), Request(**FIELDS)
    cache.fetch(request, lambda: "x")
    assert DirectoryStore(str(tmp_path / "c")).lookup(request.key).question() == (FIELDS["messages"] if keep else None)


def test_a_directory_is_made_on_the_first_write(tmp_path):
    cache = Cache(tmp_path / "a/b")
    assert (cache.get(A), cache.clear(), cache.stats().entries, list(tmp_path.iterdir())) == (None, 0, 0, [])
    cache.put(A, "x")
    assert samples.path_of(tmp_path / "a/b", A).is_file()


def test_a_blank_path_a_file_and_a_shard_are_errors(clean, monkeypatch):
    for place, cause in (
        ("", "blank"),
        (" ", "blank"),
        (next(clean.rglob("*.rds")), "is a file"),
        (clean / "8a", "shard"),
    ):
        with pytest.raises(BadInput, match=cause):
            Cache(place)
    monkeypatch.setenv("CACHEAPP_LOCATION", "")
    with pytest.raises(BadInput, match="blank"):
        Cache()


def test_a_cache_with_no_location_goes_with_its_process(tmp_path):
    code = f"import cacheapp, os; c = cacheapp.Cache(); c.put('{A}', 'x'); print(os.listdir(c.location), c.location)"
    printed = run_python(code, env={"TMPDIR": str(tmp_path)}).stdout
    assert (A[:2] in printed, tmp_path.name in printed, list(tmp_path.iterdir())) == (True, True, [])


@pytest.mark.parametrize(("enabled", "calls"), [(None, 2), ("0", 2), ("enabled", 2), (" Yes ", 1), ("1", 1), ("ON", 1)])
def test_from_env_is_off_by_default(monkeypatch, enabled, calls):
    if enabled:
        monkeypatch.setenv("CACHEAPP_ENABLED", enabled)
    cache, made = Cache.from_env(), []
    for _ in range(2):
        assert cache.fetch(A, lambda: made.append(1) or "x").text == "x"
    assert (len(made), cache.location) == (calls, "memory" if calls == 1 else "off")


def test_from_env_uses_the_location_and_the_token(empty, monkeypatch):
    for name, value in {
        "ENABLED": "true",
        "LOCATION": empty.server.url + empty.url,
        "TOKEN": empty.server.admin_token,
    }.items():
        monkeypatch.setenv(f"CACHEAPP_{name}", value)
    cache = Cache.from_env()
    cache.put(A, "x")
    assert empty.stats("entries") == 1
    assert empty.server.admin_token not in repr(cache)


THREE_CALLS = """
import os, sys, warnings, cacheapp
warnings.simplefilter("always")
cache = cacheapp.Cache(sys.argv[1])
print([len(cache.fetch(f"{n:064x}", lambda: os.urandom(4000).hex()).text) for n in range(3)])
"""


def test_a_full_disk_costs_one_warning(tmp_path):
    done = run_python(THREE_CALLS, tmp_path, preexec_fn=resource_limit("RLIMIT_FSIZE", 1000))
    assert (done.stdout, done.stderr.count("the disk is full")) == ("[8000, 8000, 8000]\n", 1)
    assert not list(tmp_path.rglob("*.rds*"))


def test_a_read_only_folder_costs_one_warning(tmp_path):
    (tmp_path / "c").mkdir(mode=0o555)
    done = run([*without_root_powers(), sys.executable, "-c", THREE_CALLS, tmp_path / "c"])
    assert (done.stdout, done.stderr.count("no permission")) == ("[8000, 8000, 8000]\n", 1)


def test_a_dead_server_costs_one_warning_and_is_not_tried_on_every_call():
    connections = []
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def hang_up():
            while True:
                try:
                    connections.append(listener.accept()[0])
                except OSError:
                    return
                connections[-1].close()

        threading.Thread(target=hang_up, daemon=True).start()
        cache = Cache(f"http://127.0.0.1:{listener.getsockname()[1]}/team", token="t")
        with pytest.warns(CacheWarning, match="not answering") as warned:
            assert [cache.fetch(key(n), lambda: "paid").text for n in range(20)] == ["paid"] * 20
        assert (ours(warned), len(connections), cache.stats().entries) == (1, 1, None)


def test_a_server_that_is_slow_to_fail_is_not_tried_on_every_call(monkeypatch):
    asked = []

    def failing(environ, start_response):
        asked.append(environ["REQUEST_METHOD"])
        time.sleep(0.05)
        start_response("503 Service Unavailable", [("Content-Type", "application/problem+json")])
        return [b'{"code": "unavailable", "detail": "The database failed."}']

    monkeypatch.setattr(remote, "_SLOW_SECONDS", 0.01)
    with make_server("127.0.0.1", 0, failing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cache = Cache(f"http://127.0.0.1:{server.server_port}/team", token="t")
        with pytest.warns(CacheWarning, match="The database failed"):
            assert [cache.fetch(key(n), lambda: "paid").text for n in range(5)] == ["paid"] * 5
        server.shutdown()
    assert asked == ["GET"]


def test_a_wrong_token_or_an_unknown_cache_is_an_error(empty):
    url, token = f"{empty.server.url}/{empty.name}", empty.server.admin_token
    with pytest.raises(AccessDenied, match="token is wrong"):
        Cache(url, token="nope").fetch(A, pytest.fail)
    with pytest.raises(NotFound, match="no cache named"):
        Cache(url + "z", token=token).fetch(A, pytest.fail)
    with pytest.raises(NotFound, match="not a cacheapp server"):
        Cache(f"{empty.server.url}/elsewhere/team", token=token).get(A)
    with pytest.raises(AccessDenied, match="CACHEAPP_TOKEN"):
        Cache(url)


def test_a_refusal_after_the_model_was_paid_is_raised_on_the_next_call(empty):
    cache = Cache(f"{empty.server.url}/{empty.name}", token="nope", read=False)
    with pytest.warns(CacheWarning):
        assert cache.fetch(A, lambda: "paid").text == "paid"
    with pytest.raises(AccessDenied):
        cache.fetch(B, pytest.fail)


def test_a_read_token_gets_its_reply_and_one_warning(empty):
    cache = Cache(f"{empty.server.url}/{empty.name}", token=empty.server.token("read"))
    with pytest.warns(CacheWarning, match="write role") as warned:
        assert [cache.fetch(name, lambda: "paid").text for name in (A, B)] == ["paid", "paid"]
    assert ours(warned) == 1


WORKERS = """
import multiprocessing, sys, cacheapp

def model(number):
    return f"reply {number}"

if __name__ == "__main__":
    cache = cacheapp.Cache(sys.argv[1])
    ask = cache.wrap(model)
    ask(0)
    with multiprocessing.get_context(sys.argv[2]).Pool(2) as pool:
        print([(reply.text, reply.cached) for reply in pool.map(ask, range(3), chunksize=1)])
    print(ask(2).cached)
"""


@pytest.mark.parametrize("method", ["spawn"] if sys.platform == "win32" else ["fork", "spawn"])
@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.slow
def test_workers_use_the_cache_and_each_look_up_is_counted_once(empty, tmp_path, method, remote):
    (tmp_path / "workers.py").write_text(WORKERS)
    place = f"{empty.server.url}/{empty.name}" if remote else empty.root
    done = run(
        [sys.executable, tmp_path / "workers.py", place, method], env={"CACHEAPP_TOKEN": empty.server.admin_token}
    )
    assert done.stdout.splitlines() == ["[('reply 0', True), ('reply 1', False), ('reply 2', False)]", "True"]
    if remote:
        assert empty.stats("hits", "misses", "writes") == (2, 3, 3)
    else:
        assert [sum(each[name] for each in reports(empty.root)) for name in ("hits", "misses", "writes")] == [2, 3, 3]


@pytest.mark.parametrize("options", [{"write": False}, {"offline": True}])
def test_a_cache_that_does_not_write_leaves_no_usage_report(clean, options):
    with Cache(clean, **options) as cache:
        assert cache.get(samples.about("current shape")["key"]).cached
    assert not (clean / ".cacheapp").exists()


def test_an_address_without_a_scheme_is_not_taken_for_a_folder():
    with pytest.raises(BadInput, match="http://"):
        Cache("localhost:8000/team")


def test_a_lock_that_is_never_freed_is_waited_for_once(tmp_path, monkeypatch):
    cache, waits = Cache(tmp_path), []
    cache.put(key(0), "x")
    monkeypatch.setattr(locks, "WAIT_SECONDS", 0.2)
    with filelock.FileLock(tmp_path / ".cacheapp/lock"), pytest.warns(CacheWarning, match="locked"):  # noqa: PT031
        acquire = filelock.BaseFileLock.acquire
        monkeypatch.setattr(
            filelock.BaseFileLock,
            "acquire",
            lambda self, timeout, **more: (waits.append(timeout), acquire(self, timeout, **more)),
        )
        assert [cache.fetch(name, lambda: "paid").text for name in (A, B)] == ["paid", "paid"]
    assert [wait > 0 for wait in waits] == [True, False]
    cache.put(A, "x")
    assert cache.get(A).text == "x"


@pytest.mark.slow
def test_a_clear_by_a_client_resets_the_counters_on_the_server(served):
    served.api.get(served.entry(A))
    cache = Cache(served.root)
    cache.get(A)
    cache.close()
    eventually(lambda: served.stats("misses") == 2)
    cache.clear()
    cache.get(A)
    cache.close()
    eventually(lambda: served.stats("entries", "misses") == (0, 1))
