import json
import socket

import httpx
import pytest

from tests.support import samples
from tests.support.samples import about, key, plant

A, B = key("a"), key("b")
HIT, LEGACY = about("current shape")["key"], about("legacy key, old shape")["key"]
COUNTERS = ("hits", "misses", "writes", "legacy_hits", "hit_rate")


def code(response):
    assert response.headers["content-type"] == "application/problem+json"
    return response.status_code, response.json()["code"]


def test_an_entry_is_flat_json(served):
    assert served.api.get(served.entry(HIT)).json() == {
        "key": HIT,
        "legacy": False,
        "created": "2026-11-06T09:00:00Z",
        "ok": True,
        "text": "Seven is prime.",
        "model": "gpt-4o-mini",
        "finish_reason": "stop",
        "usage": {"input": 12, "output": 18, "reasoning": None, "cached_input": None, "provenance": "reported"},
        "status": 200,
        "served_model": "gpt-4o-mini-2024-07-18",
        "response_id": "resp_0a1b2c",
        "fingerprint": None,
        "raw": None,
        "prompt": None,
        "stored_by": None,
    }


def test_look_ups_are_counted_and_head_and_browsing_are_not(served):
    assert [served.api.head(served.entry(name)).status_code for name in (HIT, A)] == [200, 404]
    served.listed()
    served.web.get(served.entry(HIT))
    assert served.stats(*COUNTERS) == (0, 0, 0, 0, None)
    assert served.api.get(served.entry(HIT), params={"legacy_key": LEGACY}).json()["legacy"] is False
    assert served.api.get(served.entry(A), params={"legacy_key": LEGACY}).json()["key"] == LEGACY
    assert served.api.get(served.entry(LEGACY)).json()["legacy"] is True
    assert code(served.api.get(served.entry(A))) == (404, "miss")
    assert served.stats(*COUNTERS) == (3, 1, 0, 2, 0.75)
    assert [(each["key"], each["hits"]) for each in served.listed(sort="hits", limit=2)] == [(LEGACY, 2), (HIT, 1)]


def test_a_look_up_sees_the_disk_as_it_is_now(empty):
    assert empty.api.get(empty.entry(plant(empty.root, A))).status_code == 200
    samples.path_of(empty.root, A).unlink()
    assert empty.api.get(empty.entry(A)).status_code == 404


def test_the_first_writer_wins_unless_it_is_replaced(empty):
    def put(text, **params):
        response = empty.api.put(empty.entry(A), json={"text": text}, params=params)
        return response.status_code, response.json()["text"]

    assert [put("one"), put("two"), put("three", replace="true")] == [(201, "one"), (200, "one"), (200, "three")]
    assert code(empty.api.get(empty.entry(A), params={"expect": "json"})) == (404, "miss")
    assert [put("{}", expect="json"), put("[]", expect="json")] == [(201, "{}"), (200, "{}")]
    assert empty.stats("entries", "writes") == (1, 3)


def test_the_server_alone_says_who_stored_an_entry_and_whether_its_prompt_is_kept(empty):
    stored = empty.api.put(empty.entry(A), json={"text": "x", "stored_by": "another", "prompt": "?"}).json()
    assert (stored["stored_by"], stored["prompt"]) == ("boss", None)
    assert empty.api.get(empty.entry(A)).json() == stored


def test_text_is_read_from_raw(empty):
    raw = samples.chat_raw({"content": "What is replayed."})
    body = {"text": "What is claimed.", "raw": {"api": raw.api, "body": raw.body}}
    assert empty.api.put(empty.entry(A), json=body).json()["text"] == "What is replayed."


REFUSED = [
    (A, {"text": "x", "ok": False}, "failed"),
    (A, {"text": " \n"}, "empty"),
    (A, {"text": "x", "finish_reason": "Max_Tokens"}, "truncated"),
    (f"{A}?expect=json", {"text": '{"a":'}, "broken-json"),
    (LEGACY, {"text": "x"}, "bad-key"),
    (A.upper(), {"text": "x"}, "bad-key"),
    (f"{A}?expect=xml", {"text": "x"}, "invalid"),
    (A, {}, "invalid"),
    (A, ["x"], "invalid"),
    (A, {"text": 3}, "invalid"),
    (A, {"text": "a\0b"}, "invalid"),
    (A, {"text": "\ud800"}, "invalid"),
    (A, {"text": "x", "usage": {"input": 2**31}}, "invalid"),
    (A, {"text": "x", "created": "yesterday"}, "invalid"),
    (A, {"text": "x", "raw": {"api": "chat", "body": "<html>"}}, "invalid"),
]


def test_refusals_name_their_cause_and_store_nothing(empty):
    answers = [code(empty.api.put(empty.entry(name), content=json.dumps(body))) for name, body, _ in REFUSED]
    assert answers == [(422, expected) for *_, expected in REFUSED]
    assert "not valid JSON" in empty.api.put(empty.entry(A), content=b"{").json()["detail"]
    assert samples.entry_files(empty.root) == {}
    assert "not stored" in empty.web.words(empty.url)


def test_a_body_past_the_limit_is_refused_before_it_is_sent(empty):
    head = (
        f"PUT /api/v1{empty.entry(A)} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {161 << 20}\r\n"
        f"Authorization: Bearer {empty.server.admin_token}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", httpx.URL(empty.server.url).port), timeout=20) as connection:
        connection.sendall(head.encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_chunked_body_is_read(empty):
    assert empty.api.put(empty.entry(A), content=iter([b'{"text"', b': "x"}'])).status_code == 201


def test_etags(served):
    tag = served.api.get(served.entry(HIT)).headers["etag"]
    assert served.api.head(served.entry(HIT)).headers["etag"] == tag
    assert served.api.get(served.entry(HIT), headers={"If-None-Match": f'"x", W/{tag}'}).status_code == 304
    plant(served.root, HIT, "Changed.")
    assert served.api.get(served.entry(HIT), headers={"If-None-Match": tag}).status_code == 200
    assert served.stats("hits") == 3


def test_batch_look_up(served):
    def ask(items):
        return served.api.post(f"{served.url}/lookup", json={"items": items})

    found = ask([{"key": A}, {"key": HIT}, {"key": B, "legacy_key": LEGACY}]).json()["items"]
    assert [each and each["key"] for each in found] == [None, HIT, LEGACY]
    assert code(ask([{"key": HIT}, {"key": "x"}])) == (422, "bad-key")
    assert "limit of 1,000" in ask([{"key": A}] * 1001).json()["detail"]
    assert served.stats("hits", "misses", "legacy_hits") == (2, 1, 1)


@pytest.mark.parametrize("sort", ["date", "size-asc", "tokens", "hits"])
def test_cursors_walk_every_entry_once(served, sort):
    seen, cursor = [], ""
    while cursor is not None:
        page = served.api.get(f"{served.url}/entries", params={"limit": 4, "sort": sort, "cursor": cursor}).json()
        seen, cursor = seen + page["items"], page["next"]
    assert seen == served.listed(sort=sort)
    assert len({each["key"] for each in seen}) == 25


def test_an_unusable_file_is_a_miss_that_is_listed_with_its_reason(serve, suspect):
    served = serve(suspect)
    listed = {each["key"]: each for each in served.listed()}
    for file in (each for each in samples.expected("suspect") if "key" in each):
        assert (served.api.get(served.entry(file["key"])).status_code == 200) == file["served"]
        assert listed[file["key"]]["findings"] == file["findings"]
        assert (listed[file["key"]]["unusable"] or {}).get("code") == (None if file["served"] else file["findings"][0])
        assert served.web.get(served.entry(file["key"])).status_code == 200
    assert served.stats("entries") == 25


def test_removing_one_entry_says_what_may_answer_in_its_place(served):
    response = served.api.delete(served.entry(HIT))
    assert (response.status_code, "legacy entry" in response.headers["cacheapp-note"]) == (204, True)
    assert code(served.api.delete(served.entry(HIT))) == (404, "miss")


def test_removing_many_needs_all_or_a_filter_that_is_spelt_right(served):
    for query in ("", "q=+", "all=false", "all=true&model=x", "modle=x&q=saved"):
        assert code(served.api.delete(f"{served.url}/entries?{query}")) == (422, "invalid")
    assert served.api.delete(f"{served.url}/entries?q=saved&model=gpt-4o-mini").json()["removed"] == 4
    assert served.stats("entries") == 21


def test_everything_that_one_token_wrote_can_be_found_and_removed(served):
    writer = served.server.api(served.server.token("write", name=f"rogue-{served.name}"))
    for name in (A, B):
        writer.put(served.entry(name), json={"text": "x"})
    served.api.put(served.entry(key("c")), json={"text": "x"})
    assert f"2 in {served.name}" in served.web.words("/tokens")
    assert served.api.delete(f"{served.url}/entries?stored_by=rogue-{served.name}").json()["removed"] == 2
    assert served.stats("entries") == 26
