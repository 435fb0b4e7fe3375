"""A cache that fails, or a machine that is set up wrongly, never fails the model call."""

import json

import httpx
import pytest

from cacheapp import BadInput, Cache, CacheTransport, CacheWarning
from cacheapp.stores import remote
from tests.support import samples
from tests.support.asks import ASK, CHAT, is_hit
from tests.support.samples import key

BAD_SETTINGS = [
    {"ALL_PROXY": "socks5://127.0.0.1:9"},
    {"ALL_PROXY": "gopher://127.0.0.1:9"},
    {"SSL_CERT_FILE": "gone.pem"},
    {"SSL_CERT_DIR": "gone"},
]


@pytest.mark.parametrize("env", BAD_SETTINGS, ids=str)
def test_bad_network_settings_do_not_reach_a_cache_on_loopback(empty, monkeypatch, env):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with Cache(empty.server.url + empty.url, token=empty.server.admin_token) as cache:
        assert [cache.fetch(key(1), lambda text=text: text).text for text in "ab"] == ["a", "a"]
    monkeypatch.undo()


@pytest.mark.parametrize("env", BAD_SETTINGS[:2], ids=str)
def test_a_cache_behind_a_proxy_that_is_not_there_costs_a_warning(monkeypatch, env):
    monkeypatch.setenv(*next(iter(env.items())))
    with pytest.warns(CacheWarning), Cache("http://team.invalid/caches/team", token="t") as cache:
        assert cache.fetch(key(1), lambda: "Paid for.").text == "Paid for."


@pytest.mark.slow
@pytest.mark.parametrize("env", BAD_SETTINGS[::2], ids=str)
def test_the_proxy_forwards_under_bad_network_settings(start_server, provider, tmp_path, env):
    (tmp_path / "team").mkdir()
    server = start_server(tmp_path / "team", env=env)
    server.cli("upstream", "add", "open", provider.url)
    answer = httpx.post(f"{server.url}/proxy/team/open{CHAT}", json=ASK, headers={"Cacheapp-Token": server.token()})
    assert "Reply 1." in answer.text


def test_a_token_for_a_server_on_loopback_goes_through_no_proxy(empty, provider, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", provider.url)
    with Cache(empty.server.url + empty.url, token=empty.server.admin_token) as cache:
        cache.fetch(key(1), lambda: "A reply.")
    monkeypatch.undo()
    assert (provider.calls, empty.api.get(empty.entry(key(1))).status_code) == ([], 200)


@pytest.mark.parametrize("through_a_server", [False, True])
def test_a_damaged_entry_is_paid_for_again_with_a_warning(empty, through_a_server):
    samples.plant_bytes(empty.root, key(1), b"Bad Gateway")
    place = (
        (empty.server.url + empty.url, {"token": empty.server.admin_token}) if through_a_server else (empty.root, {})
    )
    with Cache(place[0], **place[1]) as cache, pytest.warns(CacheWarning, match=key(1)[:10]):
        assert cache.fetch(key(1), lambda: "Again.").text == "Again."


def test_text_in_place_of_true_or_false_is_named(tmp_path, monkeypatch):
    with pytest.warns(CacheWarning, match="read='false'"):
        Cache(tmp_path, read="false")
    monkeypatch.setenv("CACHEAPP_ENABLED", "ture")
    with pytest.warns(CacheWarning, match="'ture'"):
        assert Cache.from_env().location == "off"


def _embeddings():
    row = json.dumps([round(-0.0123456789 * (1 + place % 7), 10) for place in range(1536)])
    rows = ",".join(f'{{"object":"embedding","index":{index},"embedding":{row}}}' for index in range(2048))
    return f'{{"object":"list","model":"m","data":[{rows}]}}'.encode()


def _log_probabilities():
    one = {"token": " the", "logprob": -0.25, "bytes": [32, 116, 104, 101]}
    choice = {"index": 0, "message": {"role": "assistant", "content": "the " * 16_000}, "finish_reason": "stop"}
    choice["logprobs"] = {"content": [{**one, "top_logprobs": [one] * 20}] * 16_000}
    return json.dumps({"model": "m", "choices": [choice]}).encode()


@pytest.mark.slow
@pytest.mark.parametrize(("path", "make"), [("/v1/embeddings", _embeddings), (CHAT, _log_probabilities)])
def test_the_largest_honest_replies_are_stored(provider, tmp_path, path, make):
    provider.will_send(body := make())
    for expected in (False, True):
        with httpx.Client(base_url=provider.url, transport=CacheTransport(Cache(tmp_path)), timeout=100) as client:
            answer = client.post(path, json=ASK)
        assert (is_hit(answer), answer.content == body) == (expected, True)


def test_a_reply_past_a_limit_is_delivered_and_the_limit_is_named(provider, tmp_path):
    provider.will_send(body := b'{"data":[' + b"[]," * 3_200_001 + b"[]]}")
    client = httpx.Client(base_url=provider.url, transport=CacheTransport(Cache(tmp_path)), timeout=100)
    with client, pytest.warns(CacheWarning, match="16,000,000 values"):
        answer = client.post("/v1/embeddings", json=ASK)
    assert (answer.content == body, "too-large" in answer.headers["cache-status"]) == (True, True)


def test_a_server_whose_answer_or_listing_has_no_end_is_left(provider, monkeypatch):
    for _ in range(2):
        provider.will_send({"items": [], "next": "again"})
    with pytest.raises(BadInput, match="goes round in a circle"):
        list(remote.RemoteStore(f"{provider.url}/team", "t").entries())
    monkeypatch.setattr(remote, "_LARGEST_ANSWER", 1 << 20)
    provider.will_send([b" " * (1 << 19)] * 3)
    with pytest.warns(CacheWarning, match="limit of 1 MiB"), Cache(f"{provider.url}/team", token="t") as cache:
        assert cache.fetch(key(1), lambda: "Paid for.").text == "Paid for."
