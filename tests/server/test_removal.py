"""What is removed stays removed, and what was promised a trash gets one."""

import gzip
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from cacheapp import Cache, CacheappError, CacheWarning, Reply
from cacheapp.core.reply import Entry
from cacheapp.runs.flags import RunFlags
from cacheapp.runs.log import log_of
from cacheapp.runs.new_header import new_header
from cacheapp.stores.directory import DirectoryStore
from cacheapp.stores.retention import PruneRule
from cacheapp.system import processes
from tests.support import experiment, peers, replies, services
from tests.support.asks import CHAT
from tests.support.experiment import command
from tests.support.samples import key, plant

DAY = 86400


def held(root):
    return {path.stem for path in root.glob("??/*.rds")}


def holding(root, text):
    files = [path for path in root.rglob("*") if path.is_file()]
    contents = {
        path: gzip.decompress(path.read_bytes()) if path.suffix == ".rds" else path.read_bytes() for path in files
    }
    return [path for path, data in contents.items() if text.encode() in data]


@pytest.fixture
def handle_on(admin):
    from cacheapp.server.caches import registering
    from cacheapp.server.caches.registered import RegisteredHandle

    return lambda root: RegisteredHandle(admin, *registering.add_all(admin, str(root)))


@pytest.fixture
def forty(handle_on, tmp_path):
    for number in range(40):
        plant(tmp_path / "forty", key(number), created=time.time() - (number + 0.5) * DAY)
    return handle_on(tmp_path / "forty")


def sweep(handle):
    from cacheapp.server.caches import registered

    registered.sweep(handle.cache)
    return handle.store.size().entries


@pytest.mark.parametrize("how", ["cleared", "pruned", "removed"])
def test_under_a_size_limit_undo_works_for_a_day_and_then_no_more_goes_than_must(forty, monkeypatch, how):
    from cacheapp.server.caches import sweeping

    forty.set_limit(PruneRule(None, None, size := forty.files.disk_use().total * 0.75))
    left = sweep(forty)

    def remove():
        return forty.clear() if how == "cleared" else forty.remove(list(forty.store.reader().all_keys()), reason=how)

    remove()
    assert (sweep(forty), forty.restore().count, sweep(forty)) == (0, left, left)
    remove()
    monkeypatch.setattr(sweeping, "UNDO_SECONDS", 0)
    sweep(forty)
    assert (forty.files.disk_use().total <= size, forty.files.trash.count() >= left - 3) == (True, True)


def test_every_size_is_reached_within_one_entry_and_no_pin_is_blamed(forty):
    whole = forty.files.disk_use().total
    for size in range(whole - 1, whole // 2, -whole // 23):
        forty.set_limit(PruneRule(None, None, size))
        sweep(forty)
        assert (size - 2.5 * whole / 40 < forty.files.disk_use().total <= size, forty.cache.sweep_error) == (True, "")


def test_the_confirmation_states_the_time_that_holds(empty):
    plant(empty.root, key(1))
    assert "restore them for 30 days" in empty.web.words(f"{empty.url}/clear")
    empty.api.put(f"{empty.url}/limit", json={"max_size": "1GB"})
    assert "restore them for one day" in empty.web.words(f"{empty.url}/clear")


def test_an_unknown_age_is_not_old(handle_on, tmp_path):
    path = peers.copy("langchain", tmp_path)
    for rule in ("--older-than", "--unused-for"):
        said = command("prune", path, rule, "10y", "--dry-run")
        assert ("Would remove 0 entries" in said, "5 entries have no date" in said) == (True, True)
    (handle := handle_on(path)).set_limit(rule := PruneRule(3650 * DAY, None, None))
    assert (handle.preview_limit(rule)["undated"], sweep(handle)) == (5, 21)
    assert "No entry was removed" in command("delete", path, "--until", "1999-01-01", "--yes")


def test_a_clear_and_its_undo_keep_each_entrys_last_use(empty):
    for number in range(2):
        plant(empty.root, key(number), created=time.time() - 9 * DAY)
    empty.api.get(empty.entry(key(0)))
    empty.api.delete(f"{empty.url}/entries", params={"all": True})
    empty.api.post(f"{empty.url}/restore")
    empty.api.post(f"{empty.url}/prune", json={"unused_for": "1d"})
    assert held(empty.root) == {key(0)}


@pytest.fixture
def team(serve, server, tmp_path, monkeypatch):
    monkeypatch.setenv("CACHEAPP_TOKEN", server.admin_token)
    made = serve(tmp_path / "team", keep_prompts="on")
    made.address = server.url + made.url
    return made


def test_a_delete_on_a_server_is_one_batch(team, server, monkeypatch):
    for number in range(5):
        team.api.put(team.entry(key(number)), json={"text": "Seven.", "model": "bad"})
    monkeypatch.setenv("CACHEAPP_TOKEN", server.token("write"))
    assert "Moved 5 entries" in command("delete", team.address, "--model", "bad", "--yes")
    monkeypatch.setenv("CACHEAPP_TOKEN", server.admin_token)
    assert "Restored 5 entries" in command("restore", team.address)


@pytest.mark.parametrize("flags", [[], ["--purge"]])
@pytest.mark.slow
def test_no_copy_puts_a_removed_reply_back_or_is_served_it(team, provider, tmp_path, flags):
    mine, stale = tmp_path / "mine", tmp_path / "stale"
    _, (bad, good) = experiment.run(mine, provider.url, ["Bad?", "Good?"], "first", remote=team.address)
    command("pull", team.address, stale)
    command("delete", team.address, "--search", f'"{bad}"', "--yes", *flags)
    command("trash", team.root, "--empty", "--yes")
    assert all("1 removed" in command(verb, mine, team.address) for verb in ("push", "import"))
    with Cache(stale, remote=team.address, offline=True) as offline:
        assert sum(offline._session.store.lookup(each) is None for each in held(stale)) == 1
    with pytest.warns(CacheWarning, match="Moved 1 entry to the trash"):
        _, again = experiment.run(mine, provider.url, ["Bad?", "Good?"], remote=team.address)
    assert (again[0] != bad, again[1], holding(team.root, bad)) == (True, good, [])
    assert bool(holding(team.root, "Bad?")) == (not flags)
    assert experiment.run(mine, provider.url, ["Bad?", "Good?"], replay="first")[1] == [bad, good]


def test_the_same_reply_from_the_model_is_not_written_through_until_its_tombstone_is_lifted(team, tmp_path):
    with Cache(tmp_path / "one", remote=team.address) as cache:
        cache.put(key(1), "Seven.")
    command("delete", team.address, key(1), "--purge")
    with Cache(tmp_path / "two", remote=team.address) as cache, pytest.warns(CacheWarning, match="removed this very"):
        assert [cache.fetch(key(1), lambda: "Seven.").cached for _ in range(2)] == [False, True]
    assert (held(team.root), "Allow them again" in team.web.words(f"{team.url}/manage")) == (set(), True)
    batch = re.search(r"\S+-purged", command("trash", team.root))[0]
    assert "Lifted 1 tombstone" in command("restore", team.address, "--batch", batch)
    assert "Pushed 1 entry" in command("push", tmp_path / "one", team.address)


@pytest.mark.parametrize("by", [["--run", "bad"], ["--search", '"Reply 1"']])
def test_a_delete_retracts_a_reply_that_a_refresh_has_replaced(team, provider, tmp_path, by):
    def ask(folder, *name, **options):
        return experiment.run(tmp_path / folder, provider.url, ["Tea?"], *name, remote=team.address, **options)[1][0]

    assert [ask("mine", "bad"), ask("yours"), ask("third", read=False)] == ["Reply 1.", "Reply 1.", "Reply 2."]
    told = command("delete", team.address, *by, "--yes")
    assert "1 earlier version matched" in told
    with pytest.warns(CacheWarning, match="Moved 1 entry to the trash"):
        assert ask("yours") == "Reply 2."
    command("restore", team.address, "--batch", re.search(r"batch (\S+)\.", told)[1])
    assert ask("mine") == "Reply 1."


def test_a_miss_on_a_retracted_reply_says_so(team, provider, tmp_path):
    experiment.run(tmp_path / "mine", provider.url, ["Tea?"], "bad", remote=team.address)
    command("delete", team.address, "--run", "bad", "--yes")
    with Cache(tmp_path / "mine", remote=team.address, offline=True) as cache, cache.run():
        missed = cache.http_client().post(provider.url + CHAT, json=experiment.asking("Tea?"))
    assert "someone removed the reply from the team's cache" in missed.text


def test_a_suspended_runs_replies_are_spared_and_a_killed_ones_are_not(provider, tmp_path):
    log = log_of(DirectoryStore(str(tmp_path)))
    header = log.get(experiment.run(tmp_path, provider.url, ["Tea?"])[0])
    for process, left in (("elsewhere:1", 1), (processes.ENDED, 0)):
        log.save_header(replace(header, ended=None, process=process, updated=time.time() - 600))
        command("prune", tmp_path, "--max-size", "1B")
        assert len(held(tmp_path)) == left


def test_a_refusals_words_are_listed_found_and_exported(team, provider):
    message = {"role": "assistant", "content": None, "refusal": "I cannot help with that."}
    provider.will_send({**replies.chat(""), "choices": [{"index": 0, "message": message, "finish_reason": "stop"}]})
    run_id, _ = experiment.run(team.root, provider.url, ["Pick a lock."])
    team.server.cli("index", team.name)
    for page in (f"runs/{run_id}", "entries?q=cannot+help"):
        assert "I cannot help with that." in team.web.words(f"{team.url}/{page}")
    assert json.loads(command("export", team.root, "--run", run_id, "--calls"))["refusal"] == message["refusal"]


def test_a_plain_restore_undoes_a_persons_removal_and_not_a_later_sweep(forty):
    forty.remove([key(0)])
    forty.set_limit(PruneRule(39 * DAY, None, None))
    assert (sweep(forty), forty.restore().count, forty.store.find(key(0)) is not None) == (38, 1, True)


def test_a_restore_lifts_the_tombstone(tmp_path):
    for name in ("one", "two"):
        Cache(tmp_path / name).put(key(1), "Seven.")
    command("delete", tmp_path / "one", key(1))
    command("restore", tmp_path / "one")
    assert DirectoryStore(str(tmp_path / "one")).tombstones().by_batch == {}


@pytest.mark.parametrize("by", ["search", "key"])
def test_a_purge_reaches_commands_the_log_the_trash_and_versions(team, provider, by):
    def ask(*questions, **options):
        for question in questions:
            provider.will_send(replies.chat(f"About {question} {time.time()}"))
        return experiment.run(team.root, provider.url, questions, **options)[0]

    header = team.root / f".cacheapp/runs/{ask('Jane Quillfeather', 'Quillfeather again', 'Tea?')}.json"
    header.write_text(
        json.dumps({**json.loads(header.read_text()), "command": ["ask", "--who=Jane Quillfeather", "--n=3"]})
    )
    ask("Jane Quillfeather", read=False)
    keys = [path.stem for path in holding(team.root, "Quillfeather") if path.stem in held(team.root)]
    team.api.delete(f"{team.url}/entries", params={"q": "Quillfeather again"})
    command("delete", team.address, *(["--search", "Quillfeather"] if by == "search" else keys), "--purge", "--yes")
    assert (holding(team.root, "Quillfeather"), "Quillfeather" in team.web.words("/log")) == ([], False)
    assert (json.loads(header.read_text())["command"], len(held(team.root))) == (["ask", "[purged]", "--n=3"], 1)
    again = new_header(None, ["ask", "--who=Jane Quillfeather"], "command", RunFlags())
    log_of(DirectoryStore(str(team.root))).save_header(again)
    assert holding(team.root, "Quillfeather") == []


def test_a_purge_by_search_spares_the_entry_that_replaced_a_match(tmp_path):
    with Cache(tmp_path) as cache:
        cache.put(key(1), "Quillfeather")
        cache.put(key(1), "Nobody", replace=True)
    assert "1 copy from the trash" in command("delete", tmp_path, "--search", "Quillfeather", "--purge", "--yes")
    assert (holding(tmp_path, "Quillfeather"), held(tmp_path)) == ([], {key(1)})


def test_a_purge_takes_the_same_secret_from_the_versions_under_other_keys(provider, tmp_path):
    secret = "sk-proj-" + "q7Zk2Lm9Xv4Rt8Bn3Wc6Yh1D" * 2
    for _ in range(2):
        provider.will_send(replies.chat(f"It is {secret}."))
    experiment.run(tmp_path, provider.url, ["One?", "Two?"], "first")
    experiment.run(tmp_path, provider.url, ["Two?"], read=False)
    (live,) = (path.stem for path in holding(tmp_path, secret) if path.parent.parent == tmp_path)
    command("limit", tmp_path, "--pin", "first")
    assert "This takes 2 replies of the pinned run" in command("delete", tmp_path, live, "--purge", answer="y")
    assert holding(tmp_path, secret) == []


def test_a_confirmed_purge_of_all_takes_the_versions_of_pruned_keys(provider, tmp_path):
    _, (old, _) = experiment.run(tmp_path, provider.url, ["One?", "Two?"])
    experiment.run(tmp_path, provider.url, ["One?"], read=False)
    experiment.run(tmp_path, provider.url, ["Two?"], "kept")
    command("prune", tmp_path, "--keep-run", "kept")
    command("trash", tmp_path, "--empty", "--yes")
    assert holding(tmp_path, old)
    command("clear", tmp_path, "--purge", answer="y")
    assert holding(tmp_path, old) == []


def test_a_prune_that_purges_nothing_leaves_what_runs_kept(provider, tmp_path):
    provider.will_send({"error": {}}, status=429)
    experiment.run(tmp_path, provider.url, ["Quillfeather?", "Tea?"])
    assert "No entry was removed" in command("prune", tmp_path, "--older-than", "1y", "--purge")
    assert len(holding(tmp_path, "Quillfeather")) == 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("prune ROOT --max-size 500", "Give the size a unit"),
        ("delete ROOT --run= --model m --yes", "`run` is blank"),
        ("export ROOT --run=", "`run` is blank"),
        ("prune URL --unused-for 1s", "Prune it there"),
        ("pull EMPTY URL --mirror", "would remove entries from the team's server"),
    ],
)
def test_a_slip_takes_no_more_than_was_meant(team, tmp_path, line, cause):
    team.api.put(team.entry(key(1)), json={"text": "Seven.", "model": "m", "created": "2020-01-01"})
    plant(tmp_path / "other", key(2))
    places = {"ROOT": team.root, "URL": team.address, "EMPTY": tmp_path / "other"}
    with pytest.raises(CacheappError, match=cause):
        command(*(places.get(word, word) for word in line.split()))
    assert team.api.delete(f"{team.url}/entries", params={"run": "", "model": "m"}).status_code == 422
    assert held(team.root) == {key(1)}


def test_a_file_that_was_set_aside_can_be_deleted(served):
    (served.root / ".Rprofile").write_text("A secret of this test.")
    served.web.get(f"{served.url}/audit")
    page = served.web.submit(f"{served.url}/findings", {"file": "startup-file .Rprofile", "remove": "1"}).text
    assert len(holding(served.server.home / "aside", "A secret of this test.")) == 1
    served.web.submit(re.search(r'href="([^"]+/aside/\d+/delete)"', page)[1])
    assert holding(served.server.home / "aside", "A secret of this test.") == []


def test_import_refuses_an_untrusted_cache_by_any_path(cli, tmp_path):
    plant(tmp_path / "project/stranger", key(1))
    cli("add", "project/stranger", "--untrusted")
    for source in ("stranger", "project/stranger", "project"):
        assert "not trusted" in cli("import", source, "./mine", status=2).stderr
    assert held(tmp_path / "mine") == set()


def test_in_a_bucket_no_reply_is_lost_to_a_race_of_replacements_and_removals():
    store, start = DirectoryStore(services.new_prefix()), threading.Barrier(6)

    def work(number):
        start.wait()
        for turn in range(8):
            if number < 2:
                store.remove([key(1)], reason="pruned")
            else:
                store.put(Entry(key(1), Reply(f"{number} {turn}")), replace=True)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    readers = [store.reader(), *(batch.reader() for batch in store.trash.batches())]
    kept = {store.format.decode(each).entry.reply.text for reader in readers for each in reader.read_all()}
    assert kept == {f"{number} {turn}" for number in range(2, 6) for turn in range(8)}


def test_a_run_that_is_still_going_does_not_write_a_purged_argument_again(tmp_path):
    plant(tmp_path / "cache", key(1), "The Zebra dossier")
    log = log_of(DirectoryStore(str(tmp_path / "cache")))
    log.save_header(header := new_header(None, ["ask", "The Zebra dossier", "--fast"], "command", RunFlags()))
    command("delete", tmp_path / "cache", key(1), "--purge", "--yes")
    log.save_header(header)
    assert log.get(header.id).command == ["ask", "[purged]", "--fast"]
