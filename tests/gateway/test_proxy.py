"""What only the proxy has: tokens, the server's key and upstreams."""

import html
import http.client
import re
import socket
import threading
from contextlib import closing

import httpx
import pytest

from tests.support.asks import ASK, CHAT
from tests.support.programs import eventually, refusal, run_python
from tests.support.provider import BREAK


@pytest.fixture
def paid(proxy, provider):
    proxy.admin.delete("/caches/team/entries?all=true")
    with httpx.Client(base_url=f"{proxy.url}/proxy/team/paid", headers={"x-api-key": proxy.writer}) as client:
        yield client


def test_the_servers_key_replaces_the_token_and_never_comes_back(paid, proxy, provider):
    account = {"Set-Cookie": "a=b", "OpenAI-Organization": "ours", "Retry-After": "3"}
    provider.will_send({"error": {"message": f"Bad key {proxy.server_key}"}}, status=401, headers=account)
    mine = {"OpenAI-Organization": "theirs", "Cookie": "c=d", "X-Debug": proxy.writer, "Authorization": "Bearer x"}
    response = paid.post(f"{CHAT}?key={proxy.writer}&a=1", json={}, headers=mine)
    assert (response.status_code, response.json()["error"]["message"]) == (401, "Bad key ****")
    assert {name.lower() for name in account} & set(response.headers) == {"retry-after"}
    (call,) = provider.calls
    assert (call.path, call.headers["x-api-key"]) == (f"{CHAT}?a=1", proxy.server_key)
    assert {name.lower() for name in mine} & set(call.headers) == set()
    assert paid.post(CHAT, json={"user": proxy.writer}).status_code == 400
    assert "error-status: the status was not 200" in proxy.session().words("/caches/team")


def test_the_servers_key_is_for_model_calls_that_name_no_state(paid, provider):
    refused = [
        ("GET", "/v1/files", None),
        ("GET", CHAT, None),
        ("POST", "/v1/fine_tuning/jobs", {}),
        ("POST", "/v1/files/embeddings", {}),
        ("POST", "/v1/chat/completions/completions", {}),
        ("POST", "/v1/responses/r1/cancel", {}),
        ("POST", "/v1/responses", {"previous_response_id": "r1"}),
        ("POST", "/v1/responses", {"conversation": {"id": "c1"}}),
        ("POST", "/v1/responses", {"input": [{"content": [{"type": "input_file", "file_id": "f1"}]}]}),
        ("POST", "/v1/responses", {"tools": [{"type": "file_search", "vector_store_ids": ["v1"]}]}),
        ("POST", "/v1/responses", {"tools": [{"type": "code_interpreter", "container": "c1"}]}),
        ("POST", "/v1/messages", {"container": "c1"}),
        ("POST", "/v1/models/m:generateContent", {"contents": [{"parts": [{"file_data": {"file_uri": "files/f"}}]}]}),
    ]
    assert [each for each in refused if paid.request(*each[:2], json=each[2]).status_code != 403] == []
    assert paid.post("/v1/responses", content=b'{"conversation": "c1", "conversation": null}').status_code == 400
    assert "x-lora-adapter chooses the model" in paid.post(CHAT, json={}, headers={"X-Lora-Adapter": "b"}).text
    assert provider.calls == []
    own_names = {"tools": [{"type": "function", "parameters": {"properties": {"file_id": {"type": "string"}}}}]}
    assert "stored" in paid.post(CHAT, json=own_names).headers["cache-status"]


@pytest.mark.parametrize(
    "path",
    [
        "/v1beta/models/m:embedContent",
        "/v1beta/models/m:batchEmbedContents",
        "/api/embed",
        "/v1/fim/completions",
        "/v1/projects/p/locations/l/publishers/google/models/m:generateContent",
        "/v1/projects/p/locations/l/publishers/anthropic/models/m:rawPredict",
    ],
)
def test_the_servers_key_pays_for_every_kind_of_model_call(paid, provider, path):
    assert (paid.post(path, json=ASK).status_code, [call.path for call in provider.calls]) == (200, [path])


def test_who_may_look_up_and_who_may_spend(paid, proxy, proxy_door, provider):
    reader, elsewhere = proxy.token("read"), proxy.token("write", [proxy_door.name])
    assert paid.post(CHAT, json={}, headers={"x-api-key": reader}).status_code == 403
    paid.post(CHAT, json={})
    statuses = [paid.post(CHAT, json={}, headers={"x-api-key": token}).status_code for token in (reader, elsewhere, "")]
    assert statuses == [200, 404, 401]
    assert paid.post(CHAT, json={}, headers={"Host": "evil.example"}).status_code == 400

    unlisted = f"{proxy.url}/proxy/{proxy_door.name}/paid{CHAT}"
    assert (paid.post(unlisted, json={}).status_code, len(provider.calls)) == (403, 1)
    assert proxy_door.client.post(unlisted, json={}, headers={"Authorization": "Bearer mine"}).status_code == 200
    assert provider.calls[1].headers["authorization"] == "Bearer mine"
    assert paid.post(f"{proxy.url}/proxy/team/nowhere{CHAT}", json={}).status_code == 404
    proxy.admin.patch(f"/caches/{proxy_door.name}", json={"trusted": False})
    assert proxy_door.client.post(CHAT, json={}).json()["error"]["code"] == "untrusted"

    described = proxy.admin.get("/caches/team").json()
    assert [described[name] for name in ("hits", "misses", "writes")] == [1, 2, 1]


def test_no_path_or_redirect_leads_anywhere_else(proxy, proxy_door, provider):
    with closing(socket.create_server(("127.0.0.1", 0))) as other:
        other.setblocking(False)
        place = f"127.0.0.1:{other.getsockname()[1]}"
        for path in (f"@{place}/", f"//{place}/", f"/http://{place}/", "/../x", "/%2e%2e/x", "/%252e%252e/x", "/a%5cb"):
            with closing(http.client.HTTPConnection(proxy.url.removeprefix("http://"))) as raw:
                raw.request("POST", f"/proxy/{proxy_door.name}/open{path}", b"{}", {"Cacheapp-Token": proxy.writer})
                assert raw.getresponse().status in (400, 404), path
        provider.will_send(b"Moved.", status=307, headers={"Location": f"http://{place}/"})
        response = proxy_door.client.post(CHAT, json={}, follow_redirects=True)
        assert (response.status_code, len(provider.calls)) == (502, 1)
        with pytest.raises(BlockingIOError):
            other.accept()


@pytest.mark.slow
def test_an_upstream_that_is_down_slow_or_without_its_key(start_server, provider, tmp_path):
    (tmp_path / "team").mkdir()
    server = start_server(tmp_path / "team", env={"CACHEAPP_UPSTREAM_TIMEOUT": "2"})
    with closing(socket.socket()) as closed, httpx.Client(headers={"x-api-key": server.token("write")}) as client:
        closed.bind(("127.0.0.1", 0))
        server.cli("upstream", "add", "down", f"http://127.0.0.1:{closed.getsockname()[1]}")
        server.cli("upstream", "add", "slow", provider.url)
        server.cli("upstream", "add", "keyless", provider.url, "--key-env", "UNSET_KEY", "--cache", "team")

        def post(upstream, **body):
            return client.post(f"{server.url}/proxy/team/{upstream}/v1/messages", json=body)

        provider.will_send([b"Half of a file", BREAK], "application/octet-stream")
        with pytest.raises(httpx.RemoteProtocolError):
            client.get(f"{server.url}/proxy/team/slow/v1/files/1/content")

        post("slow", recorded=True)
        provider.gate = threading.Event()
        answers = [post(upstream) for upstream in ("down", "slow", "keyless")]
        assert [(each.status_code, each.json()["type"]) for each in answers] == [
            (code, "error") for code in (502, 504, 503)
        ]
        assert "UNSET_KEY" in answers[2].text
        assert post("keyless", recorded=True).status_code == 200


@pytest.mark.slow
def test_the_snippet_on_the_cache_page_runs(proxy, proxy_door):
    page = proxy.session().get(f"/caches/{proxy_door.name}").text
    assert f"{proxy.url}/proxy/{proxy_door.name}/open" in re.search('id="snippet-harnessr">([^<]*)', page)[1]
    code = html.unescape(re.search('id="snippet-openai">([^<]*)', page)[1])
    assert run_python(code, env={"CACHEAPP_TOKEN": proxy.writer, "OPENAI_API_KEY": "mine"}).stdout == "Reply 1.\n"


@pytest.mark.slow
def test_upstreams_are_added_listed_and_removed(cli):
    assert "needs --cache" in refusal(cli("upstream", "add", "a", "https://a.example", "--key-env", "KEY", status=2))
    assert "hunter2" not in refusal(cli("upstream", "add", "a", "https://me:hunter2@a.example", status=2))
    assert "sk-1" not in refusal(cli("upstream", "add", "a", "https://a.example", "--key-env", "sk-1", status=2))
    cli("upstream", "add", "a", "https://a.example/v1/")
    assert cli("upstream", "list").stdout.splitlines()[1].split()[:2] == ["a", "https://a.example/v1"]
    cli("upstream", "remove", "a")
    assert "no upstream named" in refusal(cli("upstream", "remove", "a", status=2))


def test_a_missing_folder_is_the_same_miss_over_rest_and_through_the_proxy(proxy_door, proxy, provider):
    url = f"/caches/{proxy_door.name}"
    stored = proxy_door.client.post(CHAT, json=ASK).headers["cache-status"].split('"')[1]
    proxy.cli("index", proxy_door.name)
    eventually(lambda: not proxy.admin.get(url).json()["indexing"])
    proxy_door.root.rename(proxy_door.root.with_name("away"))

    def code_of_a_look_up():
        return proxy.admin.get(f"{url}/entries/{stored}").json()["code"]

    assert code_of_a_look_up() == "missing"
    strict = proxy_door.client.post(CHAT, json=ASK, headers={"Cache-Control": "only-if-cached"})
    assert (strict.status_code, strict.json()["error"]["code"]) == (503, "missing")
    paid = proxy_door.client.post(CHAT, json=ASK)
    assert (paid.status_code, paid.headers["cache-status"].endswith('detail="missing"')) == (200, True)
    assert (proxy.admin.get(url).json()["misses"], proxy_door.root.exists()) == (4, False)


def test_an_underscore_in_a_headers_name_is_kept_and_frames_nothing(proxy_door, provider):
    headers = {"serve_multiplexed_model_id": "a", "Content_Length": "x"}
    assert proxy_door.client.post(CHAT, json=ASK, headers=headers).status_code == 200
    assert provider.calls[0].headers["serve_multiplexed_model_id"] == "a"
    assert "content_length" not in provider.calls[0].headers
