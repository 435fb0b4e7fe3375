"""Standing limits, and sizes as the disk has them."""

import json
import re
import sqlite3
import time
from contextlib import closing

import pytest

from cacheapp import Cache
from tests.support import peers
from tests.support.programs import eventually, require, run
from tests.support.samples import key, plant
from tests.support.server import words

DAY = 86400


def held(root):
    return {path.stem for path in root.glob("*/*.rds")}


def du(root):
    return 1024 * int(run([require("du"), "-sk", root]).stdout.split()[0])


@pytest.fixture
def aged(serve, tmp_path):
    for number in range(40):
        plant(tmp_path / "cache", key(number), created=time.time() - (number + 0.5) * DAY)
    return serve(tmp_path / "cache")


def test_a_preview_sets_nothing_and_a_sweep_spares_a_pinned_run(aged):
    with Cache(aged.root) as cache, cache.run("paper"):
        cache.get(key(39))
    assert aged.api.put(f"{aged.url}/runs/paper/pin").json()["pinned"][0]["name"] == "paper"
    told = aged.api.put(f"{aged.url}/limit", json={"older_than": "30d", "dry_run": True}).json()
    assert (told["older_than"], told["preview"]["removed"], told["preview"]["for_good"]) == (None, 9, False)
    aged.api.put(f"{aged.url}/limit", json={"older_than": "30d"})
    eventually(lambda: "standing limit swept" in aged.web.words("/log", params={"cache": aged.name}))
    assert held(aged.root) == {key(number) for number in [*range(30), 39]}
    assert aged.api.post(f"{aged.url}/restore").json()["restored"] == 9


def test_a_size_bounds_the_disk_and_the_trash_goes_first(aged):
    whole = du(aged.root)
    for number in range(5):
        aged.api.delete(aged.entry(key(number)))
    eventually(lambda: aged.stats("disk_bytes") == pytest.approx(du(aged.root), abs=1024))
    own = du(aged.root / ".cacheapp") - du(aged.root / ".cacheapp/trash")
    aged.api.put(f"{aged.url}/limit", json={"max_size": whole + own})
    eventually(lambda: "swept the trash" in aged.web.words("/log", params={"cache": aged.name}))
    assert len(held(aged.root)) == 35
    aged.api.get(aged.entry(key(39)))
    aged.api.put(f"{aged.url}/limit", json={"max_size": whole // 2})
    eventually(lambda: aged.stats("disk_bytes") <= whole // 2)
    assert du(aged.root) <= whole // 2
    assert {key(5), key(39)} < held(aged.root)
    assert key(38) not in held(aged.root)


def test_a_hit_in_a_run_on_the_directory_is_a_use(aged, cli):
    with Cache(aged.root) as cache, cache.run():
        cache.get(key(39))
    assert aged.api.post(f"{aged.url}/prune", json={"unused_for": "30d", "dry_run": True}).json()["matched"] == 9
    assert "only when the trash is emptied" in cli("prune", aged.root, "--unused-for", "30d").stdout
    assert key(39) in held(aged.root)


def test_a_frozen_cache_takes_no_limit_and_is_never_swept(admin, tmp_path):
    from cacheapp.core.errors import Frozen
    from cacheapp.server.caches import registered, registering
    from cacheapp.server.caches.registered import RegisteredHandle
    from cacheapp.stores.retention import PruneRule

    plant(tmp_path / "kept", key(1))
    (cache,) = registering.add_all(admin, str(tmp_path / "kept"))
    RegisteredHandle(admin, cache).set_limit(PruneRule(DAY, None, None))
    cache.store.freeze()
    registered.sweep(cache)
    assert held(tmp_path / "kept") == {key(1)}
    with pytest.raises(Frozen):
        RegisteredHandle(admin, cache).set_limit(PruneRule(2 * DAY, None, None))
    cache.store.unfreeze()
    registered.sweep(cache)
    assert held(tmp_path / "kept") == set()


def test_the_records_of_reruns_go_before_any_reply_does(admin, tmp_path):
    from cacheapp.server.caches import registered, registering
    from cacheapp.server.caches.registered import RegisteredHandle
    from cacheapp.server.run_index import IndexedRunLog
    from cacheapp.stores.retention import PruneRule

    root = tmp_path / "rerun"
    with Cache(root) as client:
        for number in range(40):
            with client.run(str(number)):
                client.fetch(key(number % 4), lambda: "Paid for.")
    (cache,) = registering.add_all(admin, str(root))
    RegisteredHandle(admin, cache).pin("0")
    (root / ".cacheapp/runs/headless.jsonl").write_text("\n")
    preview = RegisteredHandle(admin, cache).preview_limit(rule := PruneRule(None, None, du(root) * 0.6))
    RegisteredHandle(admin, cache).set_limit(rule)
    registered.sweep(cache)
    left = [int(header.name) for header in IndexedRunLog(cache).headers()]
    assert (len(held(root)), preview["removed"], cache.sweep_error, du(root) <= rule.max_size) == (4, 0, "", True)
    assert left == [*range(39, preview["runs"] - 1, -1), 0]
    assert not (root / ".cacheapp/runs/headless.jsonl").exists()
    RegisteredHandle(admin, cache).unpin("0")
    RegisteredHandle(admin, cache).set_limit(PruneRule(None, None, 50))
    registered.sweep(cache)
    assert (len(held(root)), "Raise the size" in cache.sweep_error) == (4, True)


@pytest.mark.slow
def test_a_mirror_spares_a_pinned_run_and_a_size_needs_its_unit(cli, tmp_path):
    plant(tmp_path / "team", key(1))
    plant(tmp_path / "mine", key(2))
    with Cache(tmp_path / "mine") as cache, cache.run("paper"):
        cache.fetch(key(3), lambda: "Paid for.")
    cli("add", "mine")
    cli("limit", "mine", "--pin", "paper")
    assert "Kept 1 entry that a pinned or live run used" in cli("pull", "team", "mine", "--mirror").stderr
    assert held(tmp_path / "mine") == {key(1), key(3)}
    assert "Give the size a unit" in cli("limit", "mine", "--max-size", "500", status=2).stderr


def test_a_pin_holds_against_a_prune_that_was_previewed_before_it_and_needs_a_whole_record(aged):
    with Cache(aged.root) as cache:
        for name in ("paper", "cut"):
            with cache.run(name) as run:
                cache.get(key(39))
    (aged.root / f".cacheapp/runs/{run.id}.jsonl").write_text("")
    assert "is damaged" in aged.api.put(f"{aged.url}/runs/cut/pin").json()["detail"]
    url = f"{aged.url}/prune?older_than=38d"
    seal = re.search(r'name="selection" value="(\w+)"', aged.web.get(url).text)[1]
    aged.api.put(f"{aged.url}/runs/paper/pin")
    aged.web.submit(url, {"selection": seal})
    eventually(lambda: key(38) not in held(aged.root))
    assert held(aged.root) == {key(number) for number in [*range(38), 39]}


def test_the_free_pages_of_a_tools_database_cost_it_no_entry(admin, tmp_path):
    from cacheapp.server.caches import registered, registering
    from cacheapp.server.caches.registered import RegisteredHandle
    from cacheapp.stores.retention import PruneRule

    (cache,) = registering.add_all(admin, str(peers.copy("langchain", tmp_path)))
    before = cache.store.disk_use().total
    with closing(sqlite3.connect(cache.path)) as database:
        database.executescript("CREATE TABLE gone AS SELECT zeroblob(5000000); DROP TABLE gone")
    RegisteredHandle(admin, cache).set_limit(PruneRule(None, None, 2 * before))
    registered.sweep(cache)
    assert (cache.store.size().entries, cache.disk_bytes <= 2 * before) == (len(peers.expected("langchain")), True)


def test_the_page_previews_sets_and_lifts(aged):
    url = f"{aged.url}/limit?older_than=38d&max_size=1GB"
    assert "2 entries would go to the trash now" in aged.web.words(url)
    page = aged.web.submit(url)
    assert "Standing limit: older than 38 days, at most 1.0 GB" in words(page)
    assert 'name="max_size" value="1GB"' in page.text
    aged.web.submit(f"{aged.url}/limit", {"lift": "1"})
    assert aged.api.get(f"{aged.url}/limit").json()["max_size"] is None
    assert aged.server.api(aged.server.token("write")).delete(f"{aged.url}/limit").status_code == 403


@pytest.mark.slow
@pytest.mark.parametrize("through", ["name", "url"])
def test_the_command_previews_and_adds_to_what_is_set(aged, cli, through):
    def limit(*arguments):
        if through == "name":
            return aged.server.cli("limit", aged.name, *arguments)
        env = {"CACHEAPP_TOKEN": aged.server.admin_token}
        return cli("limit", f"{aged.server.url}/{aged.name}", *arguments, env=env)

    assert "10 entries would go" in limit("--older-than", "30d", "--dry-run").stderr
    limit("--max-size", "2GiB")
    told = json.loads(limit("--unused-for", "100w", "--json").stdout)
    assert (told["older_than"], told["unused_for"], told["max_size"]) == (None, 700 * DAY, 2 << 30)
    assert limit("--none").stdout.split() == ["Limit", "none"]


@pytest.mark.slow
def test_stats_give_what_du_gives(cli, clean, tmp_path):
    cli("prune", clean, "--older-than", "1d")
    for root in (clean, peers.copy("litellm", tmp_path)):
        assert json.loads(cli("stats", root, "--json").stdout)["disk_bytes"] == pytest.approx(du(root), rel=0.2)
    assert "of which the trash takes" in cli("stats", clean).stdout
