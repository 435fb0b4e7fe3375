"""One suite for a cache's files, in a folder and in a bucket."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from cacheapp.core.errors import Frozen
from cacheapp.core.reply import Entry, Reply
from cacheapp.formats import harnessr, layout
from cacheapp.stores import locations, trash
from cacheapp.stores.directory import DirectoryStore
from cacheapp.stores.opener import open_store
from cacheapp.stores.removal import Purge
from tests.support import peers, samples
from tests.support.samples import SECRET, key, put, text_of
from tests.support.services import new_prefix

A, B = key("a"), key("b")


@pytest.fixture(params=["folder", "bucket"])
def store(request, tmp_path):
    return DirectoryStore(new_prefix() if request.param == "bucket" else str(tmp_path / "cache"))


def write(root, path, data):
    """As another program would: with no check."""
    with locations.medium_at(root).staged(path, [data]) as staged:
        staged.replace()


def plant(root, entry_key, folder=""):
    write(root, folder + layout.relative_path(entry_key), harnessr.encode(Entry(entry_key, Reply("Planted."), 1.7e9)))


def test_the_first_of_racing_writers_wins(store):
    with ThreadPoolExecutor(3) as pool:
        written = list(pool.map(lambda text: put(DirectoryStore(store.location), A, text), "xyz"))
    assert (sum(each.stored for each in written), {each.entry.reply.text for each in written}) == (
        1,
        {text_of(store, A)},
    )


def test_an_unusable_file_is_a_miss_and_is_replaced_into_the_trash(store):
    write(store.location, layout.relative_path(A), b"damaged")
    assert (text_of(store, A), store.size().entries) == (None, 1)
    assert (put(store, A, "new").replaced, text_of(store, A), store.trash.count()) == (True, "new", 1)


def test_clear_leaves_other_files_and_restore_brings_the_entries_back(store):
    keys = sorted(put(store, key(number)).entry.key for number in range(12))
    write(store.location, f"{keys[0][:2]}/notes.txt", b"mine")
    assert (
        store.clear().count,
        store.size().entries,
        locations.medium_at(store.location).read(f"{keys[0][:2]}/notes.txt"),
    ) == (
        12,
        0,
        b"mine",
    )
    assert (store.restore().count, list(open_store(store.location).reader().all_keys()), store.trash.batches()) == (
        12,
        keys,
        [],
    )
    store.clear()
    assert (store.empty_trash(), store.trash.batches()) == (12, [])


@pytest.mark.slow
def test_the_audit_gives_the_same_report_and_digest_and_sees_drift(store, suspect):
    for path, data in samples.snapshot(suspect).items():
        if "/" in path:
            write(store.location, path, data)
        else:
            (suspect / path).unlink()
    report, on_disk = peers.audit(store.location), peers.audit(suspect)
    assert (list(report.findings), report.digest) == (list(on_disk.findings), on_disk.digest)

    put(store, B, f"Use {SECRET}")
    store.remove([B])
    assert (
        store.freeze()
        == report.digest
        == hashlib.sha256(locations.medium_at(store.location).read(layout.CHECKSUMS)).hexdigest()
    )
    plant(store.location, A)
    added = set(peers.audit(store.location).findings) - set(report.findings)
    assert sorted(finding.code for finding in added) == ["drift", "secret", "trash"]


def test_restore_overwrites_nothing_and_then_moves_on_to_the_batch_before(store):
    put(store, A, "first")
    put(store, B, "old")
    store.remove([A])
    store.remove([B])
    put(store, B, "new")
    assert (store.restore().skipped, text_of(store, B)) == (1, "new")
    assert (store.restore().count, store.reader().holds(A)) == (1, True)


def test_every_replaced_version_is_kept_until_a_purge(store):
    for text in ("one", "two", "three"):
        put(store, A, text, replace=True)
    assert store.trash.count() == 2
    store.remove([A], purge=Purge())
    assert (store.size().entries, store.trash.batches()) == (0, [])


def test_a_removal_stops_at_a_freeze_that_no_lock_held_back():
    store = DirectoryStore(new_prefix())
    for each in ("a" * 64, "b" * 64):
        put(store, each, "Kept.")
    with pytest.raises(Frozen):
        store.clear(progress=lambda done, total: done and store.freeze())
    assert store.size().entries == 1


def test_the_replacements_of_one_process_share_a_batch(store):
    for each in (A, A, B, B):
        DirectoryStore(store.location).put(Entry(each, Reply("Again.")), replace=True)
    assert [batch.entries for batch in store.trash.batches()] == [2]


def test_the_trash_is_kept_for_30_days(store):
    put(store, A)
    store.remove([A])
    plant(store.location, B, f"{trash.FOLDER}/20200101T000000000000Z-removed/")
    store.expire_trash()
    assert [list(batch.reader().all_keys()) for batch in store.trash.batches()] == [[A]]


def test_a_frozen_cache_refuses_every_change_and_keeps_its_list(store):
    put(store, A)
    digest = store.freeze()
    plant(store.location, B)
    before = open_store(store.location).reader().digest()
    for change in (
        lambda: put(store, A),
        lambda: store.remove([A]).count,
        store.clear,
        store.restore,
        store.empty_trash,
    ):
        with pytest.raises(Frozen):
            change()
    assert store.freeze() == digest
    assert open_store(store.location).reader().digest() == before
    store.unfreeze()
    assert store.remove([A]).count
