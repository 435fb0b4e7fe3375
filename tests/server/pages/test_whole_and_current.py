"""Pages show all that there is, and say so where they are cut or stale."""

import json
import re

import pytest
from playwright.sync_api import expect

from cacheapp import Reply
from cacheapp.core.reply import Entry
from cacheapp.formats import harnessr
from tests.support import experiment, replies, samples
from tests.support.asks import ASK
from tests.support.programs import eventually
from tests.support.samples import key, plant
from tests.support.server import words

ZURICH = json.dumps({"city": "Zürich"})


def call(id, arguments=ZURICH):
    return {"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}}


def test_results_out_of_order_are_matched_to_their_calls(empty):
    prompt = [
        {"role": "user", "name": "ada", "content": "Weather?"},
        {"role": "assistant", "content": None, "tool_calls": [call("call_a"), call("call_b")]},
        {"role": "tool", "tool_call_id": "call_b", "content": "Rain."},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "call_a", "is_error": True, "content": "Down."}],
        },
        {"role": "assistant", "content": None, "refusal": "I will not."},
    ]
    plant(empty.root, key(1), prompt=prompt)
    page = empty.web.words(empty.entry(key(1)))
    for shown in ("user ada Weather?", "Calls weather call_a", "Result of weather call_b Rain.", '"Zürich"'):
        assert shown in page
    assert "Error of weather call_a Down." in page
    assert "Refusal I will not." in page


def test_a_reply_shows_its_refusal_and_the_ids_of_its_calls(empty, provider):
    provider.will_send(replies.chat(None, refusal="I cannot help with that."))
    provider.will_send(replies.chat(None, "tool_calls", tool_calls=[call("call_z")]))
    experiment.run(empty.root, provider.url, ["One", "Two"])
    pages = " ".join(empty.web.words(empty.entry(path.stem)) for path in empty.root.glob("??/*.rds"))
    assert "Refusal I cannot help with that." in pages
    assert "Calls weather call_z" in pages
    assert "No text." not in pages


def test_a_failed_call_shows_its_status(empty, provider):
    provider.will_send({"error": {"message": "Slow down."}}, status=429)
    run_id, _ = experiment.run(empty.root, provider.url, ["One"])
    assert "Failed with HTTP status 429" in empty.web.words(f"{empty.url}/runs/{run_id}")
    plant(empty.root, key(1), "", ok=False, status=503)
    assert "The call failed with status 503." in empty.web.words(empty.entry(key(1)))


def test_all_of_120_draws_are_counted_and_shown(empty, provider):
    experiment.run(empty.root, provider.url, ["Same"] * 120)
    first = empty.entry(next(empty.root.glob("??/*.rds")).stem)
    eventually(lambda: "119 other draws" in empty.web.words(first))
    pages = [empty.web.words(f"{first}/draws?page={number}") for number in (1, 2)]
    assert "120 draws of one request 120 different replies" in pages[0]
    assert re.findall(r"Draw (\d+)", " ".join(pages)) == list(map(str, range(120)))


def test_every_model_is_listed_under_savings(empty):
    for number in range(15):
        empty.api.put(
            f"{empty.url}/usage/r{number}", json={"hits": 1, "saved": {f"own-{number}": {"hits": 1, "input": 9}}}
        )
    page = empty.web.words(empty.url)
    assert all(f"own-{number} " in page for number in range(15))
    assert "Legacy" not in page + empty.web.words("/")


@pytest.mark.slow
def test_an_import_in_the_background_lists_all_its_skips(empty):
    lines = [{"key": key(number), "text": " " if number < 24 else "A reply."} for number in range(6_000)]
    page = empty.web.submit(f"{empty.url}/import", files={"file": ("in.jsonl", "\n".join(map(json.dumps, lines)))})
    if 'id="skipped"' not in page.text:
        link = eventually(lambda: re.search(r'href="([^"]+/skipped)"', empty.web.get(empty.url).text), seconds=120)
        page = empty.web.get(link[1])
    assert re.findall(r"line (\d+)", words(page)) == [str(number) for number in range(1, 25)]


def test_a_price_with_no_effect_says_so_and_an_admins_price_is_named(empty, provider):
    def set_price(model):
        return words(empty.web.submit("/prices", {"model": model, "input": "0.00001", "output": "1000000"}))

    assert "It has no effect where the model has a list price" in set_price("gpt-4o")
    assert "No registered cache holds a reply of a model with exactly this name" in set_price("ours")
    for _ in range(2):
        run_id, _ = experiment.run(empty.root, provider.url, [{**ASK, "model": "ours"}])
    eventually(lambda: "$7.00 at list prices and an admin's" in empty.web.words(empty.url))
    page = empty.web.words(f"{empty.url}/runs/{run_id}")
    assert "at list prices and an admin's Saved $7.00" in page
    assert re.search(r"by \S+ · .* \$7.00", empty.web.words(f"{empty.url}/runs"))
    assert "ours $0.00001 $0.00001 $1,000,000" in empty.web.words("/prices")
    for model in ("gpt-4o", "ours"):
        empty.web.submit("/prices", {"remove": model})


def test_a_hit_from_the_fallback_links_to_its_entry(serve, tmp_path):
    plant(tmp_path / "old", key(1), "From before.")
    cache = serve(tmp_path / "new", fallback=str(tmp_path / "old"))
    assert cache.api.get(cache.entry(key(1))).status_code == 200
    assert cache.entry(key(1)) in cache.web.get(cache.url).text
    assert re.search("in the fallback directory.*From before.", cache.web.words(cache.entry(key(1))))


def test_a_miss_for_want_of_json_says_so(empty):
    plant(empty.root, key(1), "Seven.")
    assert empty.api.get(empty.entry(key(1)), params={"expect": "json"}).status_code == 404
    assert "JSON was asked for" in empty.web.words(f"{empty.url}/misses/{key(1)}")


@pytest.mark.slow
def test_a_frozen_cache_is_checked_without_waiting_for_the_last_audits_rest(empty):
    for number in range(4_000):
        samples.plant_bytes(empty.root, key(number), harnessr.encode(Entry(key(number), Reply("A reply."), 1.7e9)))
    # An audit's rest is many times its length, so on a busy machine it takes minutes.
    eventually(lambda: empty.stats("entries", "verdict") == (4_000, "clean"), seconds=600)
    plant(empty.root, key("one more"), " ")
    eventually(lambda: empty.stats("verdict") == "review", seconds=600)
    empty.api.patch(empty.url, json={"frozen": True})
    eventually(lambda: "Unchanged when last checked" in empty.web.words(empty.url), seconds=60)


@pytest.mark.slow
def test_a_run_page_follows_a_run_that_resumes_and_drops_its_old_causes(open_page, empty, provider):
    run_id, _ = experiment.run(empty.root, provider.url, [f"Question {number}" for number in range(45)])
    header = empty.root / ".cacheapp" / "runs" / f"{run_id}.json"
    ended = json.loads(header.read_text())
    long_ago = "2020-01-01T00:00:00Z"
    header.write_text(
        json.dumps(ended | {"ended": None, "exit_status": None, "started": long_ago, "updated": long_ago})
    )
    lines = [each for each in header.parent.glob(f"{run_id}*.jsonl") if '"outcome"' in each.read_text()]
    calls, text = lines[0], lines[0].read_text()
    calls.write_text(re.sub(r'"time": ?"\d{4}', '"time":"2020', "".join(text.splitlines(True)[:42])))
    page = open_page(f"{empty.url}/runs/{run_id}")
    expect(page.locator(".lead")).to_contain_text("interrupted")
    expect(page.locator("#causes h3")).to_contain_text("42 misses")
    calls.write_text(text)
    header.write_text(json.dumps(ended))
    expect(page.locator(".lead")).not_to_contain_text("interrupted")
    expect(page.locator("#causes h3")).to_contain_text("45 misses")


@pytest.mark.slow
def test_a_search_typed_while_the_server_is_down_is_run_when_it_is_back(open_page, empty):
    plant(empty.root, key(1), "Apples.")
    plant(empty.root, key(2), "Pears.")
    page = open_page(f"{empty.url}/entries")
    expect(page.locator("#total")).to_have_text("2 entries")
    page.context.set_offline(True)
    page.fill("#q", "pears")
    expect(page.locator("#offline")).to_be_visible()
    page.context.set_offline(False)
    expect(page.locator("#total")).to_have_text("1 entry")


@pytest.mark.slow
def test_back_and_the_link_to_the_list_both_keep_the_place(open_page, empty):
    for number in range(60):
        plant(empty.root, key(number), f"Reply {number}.", created=1.7e9 - number)
    eventually(lambda: empty.stats("entries") == 60)
    page = open_page(f"{empty.url}/entries")
    last = page.get_by_role("link", name="Reply 49.")
    last.click()
    expect(page.locator("#reply")).to_contain_text("Reply 49.")
    page.go_back()
    expect(last).to_be_in_viewport()
    last.click()
    page.click("#next")
    expect(page.locator("#reply")).to_contain_text("Reply 50.")
    page.click("#back")
    expect(page.locator(".entries a.preview")).to_have_count(10)


@pytest.mark.parametrize(
    ("text", "typed", "marked"),
    [
        (json.dumps({"São Paulo": 0.9}), "são", "São"),
        (json.dumps([["a", "first\nword"]]), "word", "word"),
        (json.dumps([1, 2, "München"]), "München", "München"),
        ("Far away. " * 60 + "In ZÜRICH.", "zurich", "ZÜRICH"),
        ("Far away. " * 60 + "Über die Straße.", "STRASSE", "Straße"),
        ("Far away. " * 60 + "ПРИВЕТ.", "привет", "ПРИВЕТ"),
    ],
)
def test_a_word_is_found_and_marked_however_it_is_written(empty, text, typed, marked):
    empty.api.put(empty.entry(key(1)), json={"text": text})
    assert f"<mark>{marked}</mark>" in empty.web.get(f"{empty.url}/entries", params={"q": typed}).text


def test_a_cache_that_keeps_no_prompts_says_so_where_they_are_missed(server, provider):
    web, token = server.session(), server.token()
    assert len(re.findall(r'name="keep_prompts" value="1?" required', web.get("/add").text)) == 2
    web.submit("/add", {"create": "1", "name": "promptless", "keep_prompts": ""})
    run_id, _ = experiment.run(f"{server.url}/promptless", provider.url, ["One"], token=token)
    assert "This cache keeps no prompts" in web.words(f"/caches/promptless/runs/{run_id}")
    assert "This cache keeps no prompts, so they are left out" in web.words("/caches/promptless/manage")


@pytest.mark.slow
def test_every_page_fits_a_phone(open_page, served, provider):
    run_id, _ = experiment.run(served.root, provider.url, ["One"])
    page = open_page("/", viewport={"width": 360, "height": 700})
    own = ("", "/entries", "/runs", f"/runs/{run_id}", "/audit", "/verify", "/keys", "/manage", "/clear")
    for path in ("/", "/add", "/compare", "/tokens", "/prices", "/log", *(served.url + each for each in own)):
        page.goto(path)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
