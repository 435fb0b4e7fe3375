"""Runs and prompts on the server: REST, the proxy, search and the pages."""

import base64
import json
import re

import httpx
import pytest

from cacheapp.core.reply import Entry, KeptRequest, Reply
from cacheapp.formats import harnessr
from tests.support import replies, running, samples
from tests.support.asks import ASK, CHAT
from tests.support.programs import eventually
from tests.support.samples import key, plant
from tests.support.server import words

SYSTEM = "You are the concierge of the Hôtel Zyxquartz. " + "Answer in one line, and never guess. " * 10


def saying(text, system=SYSTEM, **fields):
    return {**ASK, "messages": [{"role": "system", "content": system}, {"role": "user", "content": text}], **fields}


def plant_request(root, name, body, text="A reply."):
    request = KeptRequest(f"https://llm.example.org{CHAT}", json.dumps(body))
    return samples.plant_bytes(root, key(name), harnessr.encode(Entry(key(name), Reply(text), 1.7e9, request=request)))


@pytest.fixture
def hotel(serve, tmp_path):
    for number in range(12):
        plant_request(tmp_path / "hotel", number, saying(f"Is room {number} free?"), f"Suite{number} is.")
    plant(tmp_path / "hotel", key("old"), "No.", prompt=[{"role": "user", "content": "Any pets?"}])
    return serve(tmp_path / "hotel", keep_prompts="on")


@pytest.fixture
def through_proxy(hotel, provider):
    hotel.server.cli("upstream", "add", hotel.name, provider.url)
    headers = {"Cacheapp-Token": hotel.server.admin_token}
    with httpx.Client(base_url=f"{hotel.server.url}/proxy/{hotel.name}/{hotel.name}", headers=headers) as client:
        yield client


def test_search_covers_prompts_also_where_they_are_shared(hotel):
    def count(q, scope=""):
        return len(hotel.listed(q=q, **{"in": scope}))

    found = [count("room"), count("room", "prompt"), count("pets", "all"), count("suite3", "prompt")]
    assert found == [0, 12, 1, 0]
    shared = [count("hotel zyxq", "prompt"), count("zyxquartz suite3", "all"), count('"line, and" "room 7"', "all")]
    assert (shared, count('"guess is"', "all")) == ([12, 1, 1], 0)
    assert re.search(
        r"1 entry .* Is room 3 free\? .*Suite3 is", hotel.web.words(f"{hotel.url}/entries?q=concierge+suite3")
    )
    assert hotel.api.delete(f"{hotel.url}/entries?in=all").status_code == 422


def test_a_purge_leaves_no_prompt_in_the_index_or_the_activity(hotel, through_proxy):
    through_proxy.post(CHAT, json=saying("Late?"), headers={"Cache-Control": "only-if-cached"})
    hotel.stats("misses")
    assert b"Zyxquartz" in hotel.server.database_contents()
    assert hotel.api.delete(f"{hotel.url}/entries?q=zyxquartz&in=prompt&purge=true").json()["removed"] == 12
    assert hotel.server.sql("SELECT count(*) FROM cacheapp_activity WHERE request != ''") == [(0,)]
    mine = f"(SELECT id FROM cacheapp_cache WHERE name = '{hotel.name}')"
    assert hotel.server.sql(f"SELECT count(*) FROM cacheapp_sharedprompt WHERE cache_id = {mine}") == [(0,)]


@pytest.mark.parametrize(
    ("body", "told"),
    [
        (saying("Is room 7 free?", temperature=1), "`temperature` was added as 1"),
        (saying("Is room 7 free?", SYSTEM + "Smile."), "`messages[0].content` gained 'Smile.'"),
        (saying("Is room 7 still free?"), "`messages[1].content` gained 'still'"),
    ],
)
def test_the_keys_page_explains_a_pasted_request(hotel, body, told):
    pasted = f"curl https://llm.example.org{CHAT} -H 'Authorization: Bearer x' \\\n -d '{json.dumps(body)}'"
    page = hotel.web.submit(f"{hotel.url}/keys", {"request": pasted}).text
    assert (told.replace("`", " ").split()[-1] in words(httpx.Response(200, text=page)), key(7) in page) == (True, True)


def test_the_proxy_groups_calls_into_a_run_and_explains_its_misses(hotel, through_proxy, provider):
    run, body = {"Cacheapp-Run": "n%C3%A4chtlich"}, saying("Where is the spa?")
    provider.will_send(replies.chat("The", "length"))
    answers = [through_proxy.post(CHAT, json=body, headers=run).json() for _ in range(2)]
    assert (answers[0], len(provider.calls)) == (answers[1], 1)
    assert "cacheapp-run" not in provider.calls[0].headers
    (listed,) = hotel.api.get(f"{hotel.url}/runs").json()["items"]
    assert (listed["name"], listed["hits"], listed["misses"], hotel.stats("hits")) == ("nächtlich", 1, 1, 1)
    assert [each["as_seen"] for each in hotel.listed(run="nächtlich")] == [True]
    pasted = f"POST {through_proxy.base_url}v1/chat/completions HTTP/1.1\r\nAccept: */*\r\n\r\n{json.dumps(body)}"
    assert "The cache holds a reply" in words(hotel.web.submit(f"{hotel.url}/keys", {"request": pasted}))

    refused = through_proxy.post(CHAT, json={**body, "seed": 1}, headers={"Cache-Control": "only-if-cached"})
    assert "Why: `seed` was added as 1" in refused.json()["error"]["message"]
    link = re.search(r'href="([^"]*/misses/[^"]*)"', hotel.web.get(hotel.url).text)[1]
    assert "seed was added as 1" in hotel.web.words(link)


def test_the_proxy_stores_nothing_in_a_frozen_cache_and_still_answers(hotel, through_proxy):
    hotel.api.patch(hotel.url, json={"frozen": True})
    before = samples.snapshot(hotel.root)
    answer = through_proxy.post(CHAT, json=ASK, headers={"Cacheapp-Run": "late"})
    assert (answer.status_code, answer.headers["cache-status"].endswith('detail="frozen"')) == (200, True)
    assert samples.snapshot(hotel.root) == before


def test_a_run_in_progress_is_live_and_rest_explains_it(hotel, provider, tmp_path):
    with running.block(hotel.root, provider.url, tmp_path, name="live") as inside:
        inside.ask(saying("Is room 7 free?"))
        assert "running" in hotel.web.words(f"{hotel.url}/runs")
        inside.ask(saying("Is room 8 free?"))
        assert hotel.api.get(f"{hotel.url}/runs/live").json()["calls"] == 2
    told = hotel.api.get(f"{hotel.url}/runs/live/why").json()
    assert told == inside.report
    assert [(each["nearest"], each["differences"][0]["path"]) for each in told["explanations"]] == [
        (key(n), "host") for n in (7, 8)
    ]


@pytest.mark.slow
def test_a_conversation_shows_every_kind_of_part_folds_and_says_what_it_cuts(serve, tmp_path):
    image = {"type": "image", "source": {"type": "base64", "data": base64.b64encode(replies.PNG).decode()}}
    svg = {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64," + base64.b64encode(b"<svg>" * 20).decode()},
    }
    turns = [{"role": "user", "content": [{"type": "text", "text": "Look."}, image, svg]}]
    turns += [{"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "zoom", "input": {"x": 2}}]}]
    turns += [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": "Zoomed."}]}]
    turns += [{"role": "user", "content": f"Turn{number}."} for number in range(300)]
    plant_request(tmp_path / "c", "long", {"messages": [*turns, {"role": "user", "content": "a" * 60_000 + " Last."}]})
    plant_request(tmp_path / "c", "huge", {"messages": [{"role": "user", "content": "b" * 600_000}] * 9})
    cache = serve(tmp_path / "c")
    page = cache.web.get(cache.entry(key("long")))
    for shown in ("Calls zoom", "Result of zoom t Zoomed.", "296 more messages", "Turn299.", "Last."):
        assert shown in words(page)
    (source,) = re.findall(r'<img class="held" src="([^"]+)"', page.text)
    assert (cache.web.get(source).content, cache.web.get(source).headers["content-type"]) == (replies.PNG, "image/png")
    huge = cache.web.words(cache.entry(key("huge")))
    assert ("first 500,000 of 600,000 characters" in huge, "3 parts of this conversation" in huge) == (True, True)


def test_an_attached_recording_is_a_run_whose_prompts_are_listed_searched_and_exported(served):
    served.web.submit(f"{served.url}/attach", files={"recording": ("trace.json", samples.RECORDING.read_bytes())})
    (run,) = served.api.get(f"{served.url}/runs").json()["items"]
    steps = json.loads(samples.RECORDING.read_text())["steps"]
    question = steps[0]["prompt"][-1]["content"]
    assert (run["name"], run["calls"], run["hits"]) == ("trace.json", len(steps), served.stats("hits"))
    assert question in served.web.words(f"{served.url}/runs/{run['id']}")
    assert eventually(lambda: served.listed(q=f'"{question}"', **{"in": "prompt"}))
    assert json.dumps(question) in served.web.get(f"{served.url}/export").text
