import errno
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from cacheapp.core.errors import NotFound, Unavailable
from cacheapp.stores.directory import DirectoryStore
from cacheapp.stores.opener import open_store
from cacheapp.stores.removal import Purge
from tests.support import samples
from tests.support.programs import require, run
from tests.support.samples import key, plant, put, text_of

A, B, LEGACY = key("a"), key("b"), "0123456789abcdef"
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links and pipes")

RACER = """
import errno, os, sys
from cacheapp import Cache
root, me, links = sys.argv[1:]
if links == "no":
    def refuse(*args, **kwargs):
        raise OSError(errno.EPERM, "this file system has no hard links")
    os.link = refuse
cache = Cache(root)
print("ready", flush=True)
sys.stdin.read()
print(*(cache.put(f"{n:064x}", me).text for n in range(40)), cache.stats().writes)
"""


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(str(tmp_path / "cache"))


@pytest.mark.parametrize("links", ["yes", "no"])
@pytest.mark.slow
def test_the_first_writer_wins_across_processes_also_over_unusable_files(tmp_path, links):
    for number in range(0, 40, 2):
        samples.plant_bytes(tmp_path, f"{number:064x}", b"damaged")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    racers = [subprocess.Popen([sys.executable, "-c", RACER, tmp_path, me, links], **pipes) for me in "wxyz"]
    assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 4
    for racer in racers:
        racer.stdin.close()
    answers = [racer.stdout.read().split() for racer in racers]
    assert [racer.wait() for racer in racers] == [0] * 4
    on_disk = [text_of(DirectoryStore(str(tmp_path)), f"{number:064x}") for number in range(40)]
    assert [answer[:-1] for answer in answers] == [on_disk] * 4
    assert sum(int(answer[-1]) for answer in answers) == 40
    assert not list(tmp_path.glob("*/*.rds.tmp*"))


@posix
def test_the_file_is_synced_before_it_is_visible_and_its_folder_after(store, monkeypatch):
    put(store, A[:2] + B[2:])
    synced, fsync = [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda fd: (synced.append((os.fstat(fd).st_ino, store.reader().holds(A))), fsync(fd))
    )
    put(store, A)
    path = samples.path_of(store.location, A)
    assert synced == [(path.stat().st_ino, False), (path.parent.stat().st_ino, True)]


def test_a_failed_replacement_keeps_the_old_entry_and_leaves_no_file(store, monkeypatch):
    put(store, A, "old")
    before = samples.snapshot(store.location)

    def full(fd):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(Unavailable, match="disk is full"):
        put(store, A, "new", replace=True)
    assert samples.snapshot(store.location) == before


def test_look_up_order_is_key_then_fallback_then_legacy_key(tmp_path):
    main, fallback = tmp_path / "main", tmp_path / "fallback"
    store = DirectoryStore(str(main), str(fallback))
    assert text_of(store, A, LEGACY) is None
    for number, (root, name) in enumerate([(fallback, LEGACY), (main, LEGACY), (fallback, A), (main, A)]):
        plant(root, name, f"place {number}")
        assert text_of(store, A, LEGACY) == f"place {number}"
    samples.plant_bytes(main, A, b"damaged")
    assert text_of(store, A, LEGACY) is None


def test_only_the_usual_location_has_readgpt_as_its_fallback(tmp_path, monkeypatch):
    monkeypatch.setenv("R_USER_CACHE_DIR", str(tmp_path))
    plant(tmp_path / "R/readgpt", A, "old")
    assert text_of(open_store(tmp_path / "R/harnessr", "look_up"), A) == "old"
    assert text_of(open_store(tmp_path / "R/other", "look_up"), A) is None


def test_a_look_up_sees_a_file_rewritten_with_the_same_size_and_time(store):
    path = samples.path_of(store.location, plant(store.location, A, "one"))
    assert text_of(store, A) == "one"
    before = path.stat()
    plant(store.location, A, "two")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert text_of(store, A) == "two"


def test_clear_takes_entry_files_and_nothing_else_and_restore_brings_them_back(suspect):
    before, store = samples.snapshot(suspect), DirectoryStore(str(suspect))
    assert store.clear().count == 25
    others = {each["path"] for each in samples.expected("suspect") if "key" not in each}
    assert {Path(name).as_posix() for name in samples.entry_files(suspect)} == others
    assert store.restore().count == 25
    assert samples.entry_files(suspect) == before
    with pytest.raises(NotFound, match="trash is empty"):
        store.restore()


def test_freezing_writes_what_sha256sum_checks(clean):
    digest = DirectoryStore(str(clean)).freeze()
    listing = (clean / ".cacheapp/SHA256SUMS").read_bytes()
    assert digest == hashlib.sha256(listing).hexdigest()
    assert [line[66:] for line in listing.decode().splitlines()] == sorted(e["path"] for e in samples.expected("clean"))
    assert run([require("sha256sum"), "-c", ".cacheapp/SHA256SUMS"], cwd=clean).stdout.count(": OK") == 25


@posix
def test_no_link_below_the_root_is_followed(store, tmp_path):
    outside, root = tmp_path / "outside", Path(store.location)
    plant(outside, A)
    plant(outside, B)
    before = samples.snapshot(outside)
    (root / B[:2]).mkdir(parents=True)
    (root / A[:2]).symlink_to(outside / A[:2])
    samples.path_of(root, B).symlink_to(samples.path_of(outside, B))
    assert (text_of(store, A), text_of(store, B), store.remove([A]).count) == (None, None, False)
    with pytest.raises(Unavailable, match="is a link"):
        put(store, A)
    assert put(store, B, "ours").stored
    store.clear(purge=Purge())
    assert samples.snapshot(outside) == before


@posix
def test_our_own_folder_is_not_followed_either(store, tmp_path):
    plant(store.location, A)
    (tmp_path / "outside").mkdir()
    Path(store.location, ".cacheapp").symlink_to(tmp_path / "outside")
    for change in (store.clear, store.freeze, lambda: put(store, B)):
        with pytest.raises(Unavailable, match="is a link"):
            change()
    assert not list((tmp_path / "outside").iterdir())


@posix
def test_a_pipe_is_a_miss_and_does_not_hang(store):
    samples.path_of(store.location, A).parent.mkdir(parents=True)
    os.mkfifo(samples.path_of(store.location, A))
    assert text_of(store, A) is None
