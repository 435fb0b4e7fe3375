"""A page acts on what was chosen, and on nothing else."""

import html
import re

import pytest
from playwright.sync_api import expect

from cacheapp.core.errors import BadInput
from cacheapp.core.wording import parse_dollars
from cacheapp.stores.retention import PruneRule
from tests.server.pages.test_audit import archive_of, verdict
from tests.support import experiment, replies, samples
from tests.support.programs import eventually
from tests.support.samples import key, plant
from tests.support.server import words


@pytest.fixture
def twice_flawed(empty):
    plant(empty.root, key("other"), "Cut", finish_reason="length")
    samples.plant_bytes(empty.root, key(1), samples.path_of(empty.root, key("other")).read_bytes())
    samples.path_of(empty.root, key("other")).unlink()
    empty.web.get(f"{empty.url}/audit")
    return empty


def undo(web, page):
    action, batch = re.search(r'action="([^"]+/restore)".*?name="batch" value="([^"]+)"', page.text, re.S).groups()
    return web.submit(action, {"batch": batch})


def test_accepting_one_finding_of_an_entry_leaves_its_other(twice_flawed):
    page = twice_flawed.web.submit(f"{twice_flawed.url}/findings", {"key": f"truncated {key(1)}", "accept": "1"})
    assert "Accepted 1 finding." in words(page)
    assert verdict(twice_flawed) == "unsafe"


@pytest.mark.parametrize("button", ["accept", "remove"])
@pytest.mark.parametrize("box", ["key", "file"])
def test_a_tick_covers_only_the_entry_or_file_that_the_audit_showed(empty, box, button):
    def write(text):
        plant(empty.root, key(1), text, finish_reason="length")
        (empty.root / ".Rprofile").write_text(text)
        page = empty.web.get(f"{empty.url}/audit").text
        return {name: html.unescape(re.search(f'name="{name}" value="([^"]+)"', page)[1]) for name in (box, "stamps")}

    stale, fresh = write("message(1)"), write("quit(status = 1)")
    before, url = samples.snapshot(empty.root), f"{empty.url}/findings"
    assert "has changed since that audit" in words(empty.web.submit(url, stale | {button: "1"}))
    assert samples.snapshot(empty.root) == before
    assert re.search(
        "Accepted 1 finding|Set 1 file aside|1 entry to the trash", words(empty.web.submit(url, fresh | {button: "1"}))
    )


@pytest.mark.slow
def test_enter_in_a_tick_box_does_nothing(open_page, twice_flawed):
    before, url = samples.snapshot(twice_flawed.root), twice_flawed.url
    eventually(lambda: twice_flawed.stats("entries"))
    boxes = 0
    for path in ("/audit", "/entries", f"/entries/{key(1)}", "/clear"):
        page, sent = open_page(url + path), []
        page.on("request", lambda request, sent=sent: request.method == "POST" and sent.append(request.url))
        for box in page.locator("main input[type=checkbox]").all():
            box.check()
            box.press("Enter")
            boxes += 1
        page.evaluate("fetch('/healthz')")
        assert sent == [], path
    assert (samples.snapshot(twice_flawed.root), boxes > 3) == (before, True)


@pytest.mark.slow
def test_tick_all_ticks_one_kind(open_page, empty):
    for number in range(3):
        plant(empty.root, key(number), "Cut", finish_reason="length")
    plant(empty.root, key("blank"), " ")
    page = open_page(f"{empty.url}/audit")
    page.locator("#truncated").get_by_label("Tick all").check()
    page.get_by_role("button", name="Move what is ticked").click()
    expect(page.locator(".banner.done")).to_contain_text("3 entries")
    assert [each.stem for each in empty.root.glob("??/*.rds")] == [key("blank")]


def test_a_revoke_page_left_open_spares_a_newer_token_of_that_name(server):
    api, web = server.api(), server.session()
    api.post("/tokens", json={"name": "again"})
    page = max(re.findall(r"/tokens/\d+/revoke", web.get("/tokens").text), key=lambda each: int(each.split("/")[2]))
    assert "Revoke again?" in web.words(page)
    api.delete("/tokens/again")
    newer = api.post("/tokens", json={"name": "again"}).json()["token"]
    assert "revoked already" in words(web.submit(page))
    assert server.api(newer).get("/caches").status_code == 200
    api.delete("/tokens/again")
    assert "revoked token again#2" in web.words("/log")


@pytest.mark.parametrize("size", ["5s", "5ms", "5d"])
def test_a_time_is_no_size(size):
    with pytest.raises(BadInput, match="is not a size"):
        PruneRule.parse({"max_size": size})


def test_a_prune_repeats_its_rule_and_the_trash_does_not_repeat_the_count(served):
    asked = served.web.get(f"{served.url}/prune?older_than=1s")
    assert "older than 1 second?" in words(asked)
    selection = re.search(r'name="selection" value="(\w+)"', asked.text)[1]
    served.web.submit(f"{served.url}/prune?older_than=1s", {"selection": selection})
    assert re.search(
        r"\d+ entries pruned .{1,20} by sign-in-link: older than 1 second ", served.web.words(f"{served.url}/manage")
    )


@pytest.mark.slow
def test_acts_on_an_untrusted_upload_can_be_undone_also_with_its_last_entry(server, tmp_path):
    web, url = server.session(), "/caches/sent-one"
    plant(tmp_path / "blank" / "one", key("one"), " ")
    flawed = samples.snapshot(tmp_path / "blank") | {".Rprofile": b"quit()"}
    web.submit("/upload", files={"archive": ("sent.zip", archive_of(tmp_path, flawed))})
    path = re.search(r'name="file" value="([^"]+)"', web.get(f"{url}/audit").text)[1]
    web.submit(f"{url}/findings", {"file": path})
    page = web.submit(f"{url}/findings", {"key": f"empty {key('one')}"})
    assert 'name="put_back"' in page.text
    assert web.submit(f"{url}/restore").status_code == 403
    assert "Restored 1 entry" in words(undo(web, page))


def test_remove_on_an_entrys_page_spares_the_reply_that_has_replaced_it(empty):
    empty.api.put(empty.entry(key(1)), json={"text": "Bad."})
    seen = re.search(r'name="seen" value="(\w+)"', empty.web.get(f"{empty.url}/entries/{key(1)}").text)[1]
    empty.api.put(empty.entry(key(1)), json={"text": "Good."}, params={"replace": "true"})
    refused = empty.web.submit(f"{empty.url}/remove", {"key": key(1), "seen": seen, "purge": "on"})
    assert ("has changed since you opened it" in words(refused), empty.api.get(empty.entry(key(1))).json()["text"]) == (
        True,
        "Good.",
    )


def test_a_stale_undo_lifts_no_tombstone(empty):
    empty.api.put(empty.entry(key(1)), json={"text": "Bad."})
    page = empty.web.submit(f"{empty.url}/remove", {"key": key(1)})
    empty.server.cli("trash", empty.name, "--empty", "--yes")
    assert "The trash has no batch" in words(undo(empty.web, page))
    (batch,) = (empty.root / ".cacheapp/tombstones").iterdir()
    assert "Lifted 1 tombstone" in words(empty.web.submit(f"{empty.url}/restore", {"batch": batch.name, "lift": "1"}))


def test_a_pinned_runs_earlier_version_is_not_set_aside(empty, provider):
    provider.will_send(replies.chat("Key: sk-proj-" + "q7Zk2Lm9Xv4Rt8Bn3Wc6Yh1D" * 2))
    experiment.run(empty.root, provider.url, ["Tea?"], "paper")
    experiment.run(empty.root, provider.url, ["Tea?"], read=False)
    empty.api.put(f"{empty.url}/runs/paper/pin").raise_for_status()
    ticked = re.search(r'name="file" value="([^"]+/versions/[^"]+)"', empty.web.get(f"{empty.url}/audit").text)[1]
    assert "belongs to the pinned run" in words(empty.web.submit(f"{empty.url}/findings", {"file": ticked}))


def test_the_model_facet_counts_what_its_link_lists(empty):
    for number, model in enumerate(["m", "m", "m-2024"]):
        empty.api.put(empty.entry(key(number)), json={"text": "Yes.", "model": model, "served_model": "m-2024"})
    assert re.search(r"Model m-2024 3 m 2\b", empty.web.words(f"{empty.url}/entries"))


def test_a_decimal_comma_is_no_thousands_separator():
    assert parse_dollars("1,075") == 1075
    with pytest.raises(BadInput):
        parse_dollars("0,075")
