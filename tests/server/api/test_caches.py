import json
import time

from prometheus_client.parser import text_string_to_metric_families

from cacheapp import Cache
from cacheapp.core.reply import Usage
from tests.support import samples
from tests.support.programs import eventually
from tests.support.samples import RECORDING, about, key, plant
from tests.support.server import words

A, HIT = key("a"), about("current shape")["key"]


def test_a_cache_is_created_under_the_data_directory(empty):
    name = f"team-{empty.name}"
    assert [empty.api.post("/caches", json={"name": each}).status_code for each in (name, name, "../x")] == [
        201,
        409,
        422,
    ]
    empty.api.put(f"/caches/{name}/entries/{A}", json={"text": "x"})
    assert samples.path_of(empty.server.home / "caches" / name, A).is_file()


def test_a_frozen_cache_answers_and_refuses_every_change(served):
    digest = served.api.patch(served.url, json={"frozen": True}).json()["digest"]
    assert digest == served.api.get(f"{served.url}/audit").json()["digest"]
    before = samples.snapshot(served.root)
    changes = [
        served.api.put(served.entry(A), json={"text": "x"}),
        served.api.delete(served.entry(HIT)),
        served.api.delete(f"{served.url}/entries?all=true"),
        served.api.delete(f"{served.url}/entries?q=saved"),
        served.api.post(f"{served.url}/prune", json={"max_size": 0}),
        served.api.post(f"{served.url}/restore"),
    ]
    assert {(each.status_code, each.json()["code"]) for each in changes} == {(423, "frozen")}
    assert (served.api.get(served.entry(HIT)).status_code, samples.snapshot(served.root)) == (200, before)
    assert served.api.patch(served.url, json={"frozen": False}).json()["frozen"] is False


def test_clear_resets_the_counters_and_restore_brings_the_entries_back(served):
    served.api.get(served.entry(HIT))
    assert served.api.delete(f"{served.url}/entries?all=true").json()["removed"] == 25
    assert served.stats("entries", "bytes", "hits", "hit_rate") == (0, 0, 0, None)
    assert served.api.post(f"{served.url}/restore").json() == {"restored": 25, "skipped": 0}
    assert len(served.listed(q="saved")) == 4


def test_an_entry_keeps_its_hits_through_the_trash(served):
    served.api.get(served.entry(HIT))
    served.api.delete(served.entry(HIT))
    served.api.post(f"{served.url}/restore")
    assert served.listed(q=HIT)[0]["hits"] == 1


def test_prune_by_last_use(serve, tmp_path):
    for name in (A, HIT):
        plant(tmp_path / "c", name, created=time.time() - 40 * 86400)
    served = serve(tmp_path / "c")
    served.api.get(served.entry(HIT))

    def prune(**more):
        return served.api.post(f"{served.url}/prune", json={"unused_for": "30d", **more})

    assert [prune(dry_run=True).json()[name] for name in ("matched", "removed")] == [1, 0]
    assert prune(dryrun=True).status_code == 422
    assert prune().json()["removed"] == 1
    assert [each["key"] for each in served.listed()] == [HIT]


def test_a_purge_leaves_no_text_in_the_database_or_the_trash(served):
    def traces(*words):
        stored = served.server.database_contents()
        return [word for word in words if word.encode() in stored]

    for text in ("zyxreplaced", "zyxcurrent " * 3000):
        served.api.put(served.entry(A), json={"text": text}, params={"replace": "true"})
        assert served.listed(q="zyx")
    recording = {"steps": [{"prompt": "zyxprompt", "response": "zyxrecorded", "model": "m"}]}
    plant(served.root, key("b"), "zyxrecorded", model="m")
    served.web.submit(f"{served.url}/attach", files={"recording": ("r.json", json.dumps(recording))})
    assert traces("zyxcurrent", "zyxprompt") == ["zyxcurrent", "zyxprompt"]
    assert served.api.delete(served.entry(A), params={"purge": "true"}).status_code == 204
    assert traces("zyxreplaced", "zyxcurrent") == []
    served.api.delete(f"{served.url}/entries?all=true&purge=true")
    assert traces("zyxprompt", "zyxrecorded") == []
    assert not list(served.root.rglob("*.rds"))


def test_usage_reports_add_only_increases_and_a_decrease_is_a_reset(empty):
    def report(body, run="r1"):
        assert empty.api.put(f"{empty.url}/usage/{run}", json=body).status_code == 200
        return empty.stats("hits", "misses")

    assert report({"hits": 10, "misses": 2, "dir": "ignored"}) == (10, 2)
    assert report([{"hits": 10, "misses": [2.0]}]) == (10, 2)
    assert report({"hits": 3, "misses": 5}) == (13, 7)
    assert report({"hits": 1}, run="r2") == (14, 7)
    empty.api.delete(f"{empty.url}/entries?all=true")
    assert report({"hits": 4, "misses": 5}) == (1, 0)
    assert empty.api.put(f"{empty.url}/usage/r1", json={"hits": -1}).status_code == 422


def test_savings_come_from_every_source_and_an_unknown_price_is_unknown(empty):
    plant(empty.root, A, model="gpt-4o-mini", usage={"input": 100_000, "output": 1_000_000})
    plant(empty.root, HIT, model="home-made", usage={"input": 5, "output": 5})
    with Cache(empty.root) as local:
        local.get(A)
    for name in (A, HIT):
        empty.api.get(empty.entry(name))
    empty.api.put(f"{empty.url}/usage/r", json={"hits": 7})
    eventually(lambda: empty.stats("hits") == 10)
    page = empty.web.words(empty.url)
    # At $0.15 and $0.60 a million tokens.
    assert "gpt-4o-mini 2 2.2M $1.23 home-made 1 10 unknown" in page
    assert "Left out: 7 hits" in page


def test_an_untrusted_cache_is_browsed_but_answers_nothing_and_its_claims_never_count(serve, clean):
    with Cache(clean) as stranger:
        stranger.get(HIT)
        stranger.delete(about("xz")["key"])
    served = serve(clean, untrusted="on")
    refused = [
        served.api.get(served.entry(HIT)),
        served.api.put(served.entry(A), json={"text": "x"}),
        served.api.post(f"{served.url}/lookup", json={"items": []}),
        served.api.post(f"{served.url}/restore"),
    ]
    assert {(each.status_code, each.json()["code"]) for each in refused} == {(403, "untrusted")}
    assert len(served.listed()) == 24
    assert "Trusted" in served.server.cli("trust", served.name).stdout
    eventually(lambda: served.api.head(served.entry(HIT)).status_code == 200)
    with Cache(clean) as mine:
        mine.get(A)
    assert eventually(lambda: served.stats("misses")) == 1
    assert served.stats("hits") == 0


def test_the_audit_route_gives_the_report_of_the_command(served):
    served.web.submit(f"{served.url}/attach", files={"recording": RECORDING.read_bytes()})
    printed = served.server.cli("audit", served.name, "--json", status=1).stdout
    assert served.api.get(f"{served.url}/audit").json() == json.loads(printed)


def test_keys(empty):
    for vector in samples.load("harnessr-keys.json"):
        answer = empty.api.post("/keys", json=vector["request"]).json()
        assert answer == {"key": vector["key"], "legacy_key": vector["legacy_key"]}
    for vector in samples.load("skill-bench-keys.json"):
        answer = empty.api.post("/keys", json={**vector["request"], "scheme": "skill-bench"}).json()
        assert answer == {"key": vector["key"], "legacy_key": None}
    assert "does not cover 'provider'" in empty.api.post("/keys", json=vector["request"]).json()["detail"]


def test_metrics_show_a_token_its_own_caches(served, empty):
    served.api.get(served.entry(HIT))
    text = served.server.api(served.server.token("read", [served.name])).get(f"{served.server.url}/metrics").text
    values = {
        (each.name, each.labels["cache"]): each.value
        for f in text_string_to_metric_families(text)
        for each in f.samples
    }
    assert (values["cacheapp_hits_total", served.name], values["cacheapp_entries", served.name]) == (1, 25)
    assert empty.name not in text


def test_an_admin_prices_a_model_that_has_no_list_price(empty):
    plant(empty.root, key(1), model="模型:8b", usage=Usage(1_000_000, 500_000, None, None, "reported"))
    empty.api.get(empty.entry(key(1)))
    assert "is not an amount" in words(empty.web.submit("/prices", {"model": "模型:8b", "input": "a", "output": "4"}))
    empty.web.submit("/prices", {"model": "模型:8b", "input": "$2", "output": "4"})
    assert "$4.00" in empty.web.words(empty.url)
    assert "模型:8b" not in empty.server.cli("price", "模型:8b", "--none").stdout
    assert "$4.00" not in empty.web.words(empty.url)
