"""Removing and restoring entries in other tools' caches."""

import json
import os
import shutil
import sqlite3
import sys
from contextlib import closing, suppress
from datetime import timedelta

import diskcache
import pytest

from cacheapp.core.errors import Cancelled, NotFound, ReadOnly, Unavailable
from cacheapp.core.limits import MAX_BYTES
from cacheapp.formats import sqlite_writer
from cacheapp.stores import trash
from cacheapp.stores.opener import open_source, open_store
from cacheapp.stores.removal import Purge
from tests.support import peers
from tests.support.samples import SECRET, key, snapshot

DISKCACHES = ["dspy", "dspy-legacy", "litellm", "ag2"]


@pytest.fixture(params=peers.SAMPLES)
def sample(request, tmp_path):
    return peers.copy(request.param, tmp_path)


@pytest.fixture
def litellm(tmp_path):
    return peers.copy("litellm", tmp_path)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(sqlite_writer, "LOCK_SECONDS", 0.05)


def held(source):
    """What a store or a batch holds, by key."""
    with source.reader() as reader:
        return {record.key: (record.data, record.columns, record.time) for record in reader.read_all()}


def largest(store):
    """The entry that a diskcache keeps in a file of its own, and a piece of its text."""
    entry = max(store.entries(), key=lambda each: len(each.reply.text))
    return entry.key, entry.reply.text[1000:1060].encode()


def files_with(folder, text):
    return [path for path in folder.rglob("*") if path.is_file() and text in path.read_bytes()]


def typed_rows(database, table, columns):
    listed = ", ".join(f"typeof({name}), CAST({name} AS BLOB)" for name in columns.split())
    return peers.sql(database, f"SELECT _rowid_, {listed} FROM {table} ORDER BY 1")


def test_a_removed_entry_is_in_the_trash_as_it_was_and_comes_back(sample):
    store = open_store(sample, "remove")
    before, (chosen, _) = held(store), largest(store)
    removal = store.remove([chosen, key("absent")])
    assert (removal.count, removal.keys) == (1, [chosen])
    assert held(store) == {each: value for each, value in before.items() if each != chosen}
    (batch,) = store.trash.batches()
    assert (batch.name, batch.reason, batch.entries, store.trash.count()) == (removal.batch, "removed", 1, 1)
    assert held(batch) == {chosen: before[chosen]}

    assert store.restore(removal.batch) == trash.Restored(1, [chosen[:2]], 0)
    assert (held(store), store.trash.batches()) == (before, [])
    with pytest.raises(NotFound, match="The trash is empty"):
        store.restore()


def test_a_cleared_cache_is_still_its_tools_and_is_restored_whole(sample):
    store = open_store(sample, "remove")
    before, findings = held(store), set(peers.audit(sample).findings)
    assert store.clear().count == len(before)
    again = open_store(sample, "remove")
    assert (again.format, held(again), again.restore().count) == (store.format, {}, len(before))
    assert (held(again), set(peers.audit(sample).findings)) == (before, findings)


@pytest.mark.parametrize(
    ("name", "inside", "new_name"),
    [("ag2", "41", "trial"), ("litellm", "", "7"), ("inspect", "generate/openai/gpt-4o-mini", "sent")],
)
def test_so_is_one_that_only_its_entries_gave_away(tmp_path, name, inside, new_name):
    path = (peers.copy(name, tmp_path) / inside).rename(tmp_path / new_name)
    count = open_store(path, "remove").clear().count
    store = open_store(path, "remove")
    assert (store.format.name, store.size().entries, store.restore().count) == (name, 0, count)


@pytest.mark.parametrize("name", DISKCACHES)
def test_diskcache_finds_its_count_its_size_and_its_files_right(tmp_path, name):
    path = peers.copy(name, tmp_path)
    store = open_store(path, "remove")
    folders, total = [each.parent for each in path.rglob("cache.db")], store.size().entries

    def checked():
        count = 0
        for folder in folders:
            with diskcache.Cache(folder) as cache:
                assert [each.message for each in cache.check() if ".cacheapp" not in str(each.message)] == []
                count += len(cache)
        return count

    store.remove([largest(store)[0]])
    assert checked() == total - 1
    store.restore()
    assert checked() == total


@pytest.mark.parametrize("way", ["purge", "purge a removed entry", "empty the trash", "clear"])
def test_no_file_keeps_the_text_of_what_is_deleted_for_good(sample, way):
    store = open_store(sample, "remove")
    (chosen, text), other = largest(store), min(store.entries(), key=lambda each: len(each.reply.text)).key
    assert files_with(sample, text)
    if way == "clear":
        store.clear(purge=Purge())
    if way in ("purge a removed entry", "empty the trash"):
        store.remove([chosen, other])
    if way == "empty the trash":
        assert store.empty_trash() == 2
    if way.startswith("purge"):
        removal = store.remove([chosen], purge=Purge())
        assert (removal.keys, removal.batch, removal.purged) == ([chosen], None, True)
    assert (files_with(sample, text), store.trash.count()) == ([], way == "purge a removed entry")


def test_a_purge_reaches_the_log_and_the_free_pages_of_a_running_tool(litellm):
    with diskcache.Cache(litellm, sqlite_secure_delete=0) as tool:
        for attempt in range(3):
            tool.set(key("live"), peers.litellm_value(f"{attempt} " + "Zebra stripes. " * 500))
        assert files_with(litellm, b"Zebra")
        assert open_store(litellm).remove([key("live")], purge=Purge()).notes == []
        assert (files_with(litellm, b"Zebra"), tool.get(key("live")), len(tool)) == ([], None, 20)


def test_a_purge_that_a_reader_holds_up_says_so_and_can_be_finished(litellm, impatient):
    planted, store = peers.plant_row(litellm / "cache.db", peers.litellm_value("Zebra.")), open_store(litellm)
    with closing(sqlite3.connect(litellm / "cache.db")) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM Cache").fetchall()
        assert "Deleted text may remain" in store.remove([planted], purge=Purge()).describe()
        reader.rollback()
        assert (store.remove([planted], purge=Purge()).count, files_with(litellm, b"Zebra")) == (0, [])


def answer_again(sample, original):
    """Put every entry back as its tool would after a miss: under the same key, with other contents."""
    for path in filter(os.path.isfile, original.rglob("*")):
        target = sample / path.relative_to(original)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(path.read_bytes())
        if path.name == "cache.db":
            peers.sql(target, "UPDATE Cache SET store_time = store_time + 1")
        elif path.name == ".langchain.db":
            peers.sql(target, "UPDATE full_llm_cache SET response = response || ' '")
        elif path.name == "cache.json":
            target.write_bytes(path.read_bytes().replace(b'"expire":1', b'"expire":2'))
        elif path.suffix != ".val":
            target.write_bytes(path.read_bytes() + b"\n")


def test_a_restore_overwrites_nothing_and_keeps_what_it_left(sample, tmp_path):
    store = open_store(sample, "remove")
    before = held(store)
    store.clear()
    answer_again(sample, peers.copy(sample.name, tmp_path / "original"))
    newer, restored = held(store), store.restore()
    assert (restored.count, restored.skipped, held(store)) == (0, len(before), newer)
    assert [(batch.reason, held(batch)) for batch in store.trash.batches()] == [("replaced", before)]


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("name", ["litellm", "langchain", "inspect", "promptfoo"])
@pytest.mark.slow
def test_a_kill_at_any_step_loses_nothing(tmp_path, name):
    def die_at(step, work):
        """Run `work` in a child that ends at once before its nth change to a file. Says whether it got that far."""
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
        steps = iter(range(step, -1, -1))

        def counting(function, counts=lambda *arguments: True):
            def call(*arguments, **options):
                if counts(*arguments) and next(steps) == 0:
                    os._exit(9)
                return function(*arguments, **options)

            return call

        try:
            for each in ("link", "rename", "replace", "unlink", "mkdir"):
                setattr(os, each, counting(getattr(os, each)))
            writer = sqlite_writer.Writer
            writer._run = counting(writer._run, lambda _, statement, *values: statement == "COMMIT")
            work()
        finally:
            os._exit(0)

    for step in range(100):
        store = open_store(peers.copy(name, tmp_path / str(step)), "remove")
        before, (chosen, _) = held(store), largest(store)
        was_killed = die_at(step, lambda: (store.remove([chosen]), store.restore()))  # noqa: B023
        with suppress(NotFound):
            assert store.restore().skipped == 0
        assert (held(store), store.trash.batches()) == (before, []), step
        if not was_killed:
            break
    assert 5 < step < 99


def test_a_write_that_was_killed_is_rolled_back_first(tmp_path):
    original, path = (peers.copy("langchain", tmp_path / each) / ".langchain.db" for each in "ab")
    with closing(sqlite3.connect(original)) as writer:
        writer.execute("PRAGMA cache_size=1")
        writer.execute("UPDATE full_llm_cache SET response = zeroblob(20000)")
        for suffix in ("", "-journal"):
            shutil.copy(f"{original}{suffix}", f"{path}{suffix}")
    store = open_store(path, "remove")
    assert (store.clear().count, store.restore().count, held(store)) == (21, 21, held(open_store(original)))


def test_a_cancelled_clear_keeps_the_rest_and_can_be_undone(tmp_path):
    def progress(done, total):
        assert total == 19
        if done:
            raise Cancelled("Stop.")

    store = open_store(peers.copy("dspy", tmp_path))
    removal = store.clear(progress=progress)
    assert (removal.cancelled, 0 < removal.count < 19, store.size().entries) == (True, True, 19 - removal.count)
    assert (store.restore(removal.batch).count, store.size().entries) == (removal.count, 19)


def test_the_choices_of_one_langchain_reply_go_and_stay_together(tmp_path):
    path = peers.copy("langchain", tmp_path) / ".langchain.db"
    add = "INSERT INTO full_llm_cache VALUES ('Twice?', 'l', ?, ?)"
    for row in enumerate(["One.", "Two."]):
        peers.sql(path, add, *row)
    store = open_store(path)
    removal = store.remove([entry.key for entry in store.entries() if entry.reply.text == "Two."])
    assert (len(removal.keys), store.size().entries, "includes 1 entry" in removal.describe()) == (2, 21, True)
    peers.sql(path, add, 0, "New.")
    assert (store.restore().skipped, store.size().entries) == (2, 22)


def test_no_earlier_pair_answers_for_a_removed_one_and_the_rest_of_the_file_stays(tmp_path):
    path = peers.copy("promptfoo", tmp_path) / "cache.json"
    stored = json.loads(path.read_text("utf-8"))
    first, *rest = stored["cache"]
    twice = [[first[0], rest[0][1]], first]
    path.write_text(json.dumps({**stored, "cache": [twice[0], *rest, twice[1]]}, indent=1), "utf-8-sig")
    path.chmod(0o640)
    mode, store = path.stat().st_mode, open_store(path)
    assert store.remove([first[0][-64:]]).count == 2
    assert json.loads(path.read_text("utf-8-sig")) == {**stored, "cache": rest}
    store.restore()
    assert (json.loads(path.read_text("utf-8-sig"))["cache"], path.stat().st_mode) == ([*rest, *twice], mode)


@pytest.mark.slow
def test_a_row_is_moved_as_it_is_and_never_unpickled(litellm, tmp_path):
    database = litellm / "cache.db"
    peers.plant_row(database, peers.Touch(tmp_path / "ran"), "code")
    peers.plant_row(database, bytes(MAX_BYTES + 1), "too large")
    peers.sql(database, "UPDATE Cache SET tag = CAST(x'ff0041' AS TEXT) WHERE rowid = 1")
    columns = "key raw store_time expire_time access_time access_count tag size mode filename value"
    before, store = typed_rows(database, "Cache", columns), open_store(litellm)
    assert (store.clear().count, store.restore().count) == (22, 22)
    assert (typed_rows(database, "Cache", columns) == before, (tmp_path / "ran").exists()) == (True, False)


def test_an_entry_that_its_tool_has_just_replaced_stays(litellm):
    def replace(done, total):
        peers.sql(litellm / "cache.db", "DELETE FROM Cache WHERE key = ?", planted)
        with diskcache.Cache(litellm) as tool:
            tool.set(key("next"), peers.litellm_value("It has the row id of the deleted one."))

    planted, store = peers.plant_row(litellm / "cache.db", peers.litellm_value("Old.")), open_store(litellm)
    with pytest.raises(Unavailable, match="changed meanwhile"):
        store.remove([planted], progress=replace)
    assert (key("next") in held(store), store.trash.batches()) == (True, [])


def test_the_tools_own_lock_is_waited_for(litellm, impatient):
    store = open_store(litellm)
    with diskcache.Cache(litellm) as tool, tool.transact(), pytest.raises(Unavailable, match="locked"):
        store.clear()
    assert (store.size().entries, store.trash.batches()) == (20, [])


@pytest.mark.parametrize("body", ["DELETE FROM Cache", "UPDATE Settings SET value = OLD.value"])
def test_a_strangers_trigger_is_not_run_and_the_other_shards_are_cleared(tmp_path, body):
    path = peers.copy("dspy", tmp_path)
    ((kept,),) = peers.sql(path / "013/cache.db", "SELECT count(*) FROM Cache")
    peers.sql(path / "013/cache.db", f"CREATE TRIGGER planted AFTER DELETE ON Cache BEGIN {body}; END")
    store = open_store(path)
    removal = store.clear()
    assert (removal.count, store.trash.count(), store.size().entries) == (19 - kept, 19 - kept, kept)
    assert "the trigger 'planted'" in removal.describe()


def test_a_shard_that_cannot_be_read_is_named(tmp_path):
    path = peers.copy("dspy", tmp_path)
    (path / "000/cache.db").write_text("No database.")
    assert "cache.db' cannot be read in full" in open_store(path).clear().describe()


@pytest.mark.parametrize("filename", ["../outside.val", f"aa/bb/{'c' * 28}.val"])
def test_no_file_outside_the_cache_is_deleted(litellm, tmp_path, filename):
    outside = [tmp_path / "outside.val", tmp_path / "bb" / f"{'c' * 28}.val"]
    (tmp_path / "bb").mkdir()
    for path in outside:
        path.write_text("Mine.")
    (litellm / "aa").symlink_to(tmp_path)
    planted = peers.plant_row(litellm / "cache.db", None, filename=filename)
    assert open_store(litellm).remove([planted], purge=Purge()).count == 1
    assert [path.read_text() for path in outside] == ["Mine."] * 2


@pytest.mark.parametrize("link", [".cacheapp", ".cacheapp/tool-trash", "cache.db-shm"])
def test_nothing_is_written_through_a_link(litellm, tmp_path, link):
    (tmp_path / "outside").mkdir()
    (litellm / link).parent.mkdir(exist_ok=True)
    (litellm / link).symlink_to(tmp_path / "outside")
    with pytest.raises(Unavailable, match="a link"):
        open_store(litellm).clear()
    assert (list((tmp_path / "outside").iterdir()), open_store(litellm).size().entries) == ([], 20)


def test_a_journal_that_names_another_file_is_not_played_back(tmp_path):
    path = peers.copy("langchain", tmp_path) / ".langchain.db"
    magic = bytes.fromhex("d9d505f920a163d7")
    (journal := path.with_name(".langchain.db-journal")).write_bytes(magic + bytes(600) + magic)
    with pytest.raises(Unavailable, match="names another file"):
        open_store(path).clear(purge=Purge())
    assert journal.exists()


def test_the_audit_finds_a_secret_in_the_trash_and_changes_no_byte(sample):
    store = open_store(sample)
    secrets = len(peers.messages(sample, "secret"))
    store.remove([next(entry.key for entry in store.entries() if "sk-proj-" in entry.reply.text)])
    before = snapshot(sample)
    for path in {sample, sample / peers.SAMPLES[sample.name][1]}:
        found = peers.audit(path).findings
        assert sum(each.message.endswith("It is in the trash.") for each in found) == 1
        assert sum(each.code == "secret" for each in found) == secrets
        assert [each.message for each in found if each.code == "trash"] == ["The trash holds 1 entry."]
    store.expire_trash()
    assert snapshot(sample) == before


def test_a_planted_pickle_in_the_trash_is_no_danger(litellm, tmp_path):
    planted = peers.plant_row(litellm / "cache.db", [SECRET, peers.Touch(tmp_path / "ran")])
    assert peers.audit(litellm).verdict == "unsafe"
    open_store(litellm).remove([planted])
    assert peers.audit(litellm).verdict == "review"
    assert sum("in the trash" in message for message in peers.messages(litellm, "secret")) == 1


def test_old_batches_expire(litellm, monkeypatch):
    store = open_store(litellm)
    store.clear()
    monkeypatch.setattr(trash, "KEEP", timedelta(0))
    store.expire_trash()
    assert store.trash.batches() == []


def test_two_files_in_one_folder_have_a_trash_each(tmp_path):
    one = peers.copy("langchain", tmp_path) / ".langchain.db"
    first, second = open_store(one), open_store(shutil.copy(one, one.with_name("other.db")))
    first.clear()
    assert (second.empty_trash(), first.trash.count()) == (0, 21)


def test_an_archive_stays_read_only(litellm, tmp_path):
    with open_source(shutil.make_archive(tmp_path / "sent", "zip", litellm)) as source:
        store = source.only_cache()
        for change in (store.clear, store.restore, store.empty_trash, lambda: store.remove([key(1)])):
            with pytest.raises(ReadOnly, match="an archive"):
                change()
