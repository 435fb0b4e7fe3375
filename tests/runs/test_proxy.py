"""How `cacheapp run` reaches a program's calls, and what it leaves alone."""

import socket
import ssl
import threading
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

from cacheapp.runs.flags import RunFlags
from cacheapp.runs.hosts import RunHosts
from tests.support import running
from tests.support.asks import ASK, CHAT


def issuer(response):
    return str(response.extensions["network_stream"].get_extra_info("ssl_object").getpeercert()["issuer"])


@pytest.mark.slow
def test_tls_is_opened_for_model_hosts_alone(command, secure, root):
    env = {"SSL_CERT_FILE": secure.roots}
    with command(url=secure.url, env=env) as unnamed:
        assert "cacheapp" not in issuer(unnamed.client.post(CHAT, json=ASK))
    assert (unnamed.report["calls"], f"reached {secure.address}" in unnamed.summary) == (0, True)
    with command(url=secure.url, env=env, host=[secure.address]) as named:
        assert "cacheapp" in issuer(named.client.post(CHAT, json=ASK))
    with command(url=secure.url, env={"OPENAI_BASE_URL": f"{secure.url}/v1", "NO_PROXY": "*"}, offline=True) as replay:
        assert (replay.ask(), "NO_PROXY" in replay.env) == ("Reply 2.", False)


def test_which_hosts_are_model_hosts():
    environ = {"JIRA_BASE_URL": "https://jira.example", "OLLAMA_HOST": "gpu:11434"}
    hosts = RunHosts(RunFlags(host=["Named.example:8443"]), environ, lambda: ["called.example"])
    opened = [
        "called.example",
        "api.eu.mistral.ai",
        "api.openai.com",
        "my.openai.azure.com",
        "bedrock-runtime.eu-west-1.amazonaws.com",
    ]
    others = ["jira.example", "s3.amazonaws.com", "oauth2.googleapis.com", "api.openai.com.example", "named.example"]
    assert [host for host in opened + others if hosts.serves_models(host, 443)] == opened
    assert (hosts.serves_models("named.example", 8443), hosts.serves_models("gpu", 11434)) == (True, True)


def test_a_provider_that_the_program_would_not_trust_is_not_trusted(command, secure):
    with command(url=secure.url, host=[secure.address]) as inside, pytest.raises(httpx.TransportError):
        inside.ask()
    assert ("CERTIFICATE_VERIFY_FAILED" in inside.summary, secure.calls) == (True, [])


def test_a_program_that_refuses_our_certificate_is_told_so(command, secure):
    with command(host=[secure.address]) as inside, pytest.raises(httpx.ConnectError):
        httpx.post(secure.url, proxy=inside.env["HTTPS_PROXY"], verify=ssl.create_default_context(cafile=secure.roots))
    assert "broke off its handshake with localhost" in inside.summary


def test_the_proxy_needs_its_password_and_no_key_is_on_disk(command, provider, secure):
    with command(url=secure.url, host=[secure.address], env={"SSL_CERT_FILE": secure.roots}) as inside:
        inside.ask()
        folder, address = Path(inside.env["SSL_CERT_FILE"]).parent, urlsplit(inside.env["HTTP_PROXY"]).port
        assert [path for path in folder.rglob("*") if path.is_file() and b"PRIVATE KEY" in path.read_bytes()] == []
        for login in ("", "cacheapp:wrong@"):
            refused = httpx.post(provider.url + CHAT, json=ASK, proxy=f"http://{login}127.0.0.1:{address}")
            assert (refused.status_code, refused.headers["proxy-authenticate"][:5]) == (407, "Basic")
            with pytest.raises(httpx.ProxyError, match="407"):
                httpx.get(secure.url, proxy=f"http://{login}127.0.0.1:{address}")
    assert (provider.calls, folder.exists()) == ([], False)


@pytest.mark.slow
def test_other_requests_to_a_model_host_pass_through_and_offline_only_its_data(command, provider):
    def statuses(client):
        asked = ("GET", "/data.json"), ("GET", "/health"), ("GET", "/v1/usage"), ("POST", "/v1/vector_stores")
        return [client.request(*each).status_code for each in asked]

    with command(host=[provider.address]) as online:
        assert statuses(online.client) == [200] * 4
    with command(host=[provider.address], offline=True) as offline:
        assert statuses(offline.client) == [200, 200, 412, 412]
    with command(host=[provider.address], offline=True, **{"pass": [provider.address]}) as passed:
        assert statuses(passed.client) == [200] * 4
    assert [(each.status, each.report["reached"], each.report["refused"]) for each in (online, offline, passed)] == [
        (0, [provider.address], []),
        (3, [provider.address], [provider.address]),
        (0, [provider.address], []),
    ]
    assert f"Refused, since the run is offline: {provider.address}." in offline.summary
    assert (len(provider.calls), [name for call in provider.calls for name in call.headers if "proxy" in name]) == (
        9,
        [],
    )


@pytest.mark.parametrize("path", [CHAT, "/app"])
def test_what_is_about_one_connection_is_not_forwarded(command, provider, path):
    headers = {"TE": "trailers", "Upgrade": "h2c", "HTTP2-Settings": "AA", "Connection": "Upgrade, X-Hop", "X-Hop": "1"}
    with command() as inside:
        inside.ask(path=path, headers={**headers, "X-End": "1"})
    assert [name for name in (*headers, "X-End") if name.lower() in provider.calls[0].headers] == ["X-End"]


def test_a_client_that_can_fall_back_from_a_websocket_is_told_to(command, provider):
    with command() as inside, pytest.raises(InvalidStatus, match="426"):
        connect(f"ws://{provider.address}/v1/responses", proxy=inside.env["HTTP_PROXY"])
    assert provider.calls == []


def test_the_target_and_headers_reach_the_provider_as_they_were_sent(command, provider):
    target, headers = "/a//b/../model/nova-v1%3a0/converse?b=%7E&a", {"X-Amz-Date": "1", "Accept-Encoding": "br"}
    with command() as inside:
        address = urlsplit(inside.env["HTTP_PROXY"])
        login = httpx.BasicAuth(address.username, address.password)._auth_header
        lines = [f"POST {provider.url}{target} HTTP/1.1", "Host: signed", f"Proxy-Authorization: {login}"]
        lines += [*(f"{name}: {value}" for name, value in headers.items()), "Expect: 100-continue", "Content-Length: 2"]
        with socket.create_connection((address.hostname, address.port)) as connection:
            connection.sendall("\r\n".join([*lines, "", ""]).encode())
            assert b" 100 " in connection.recv(100)
            connection.sendall(b"{}")
            assert b" 200 " in connection.recv(100)
    (call,) = provider.calls
    expected = {"host": "signed", "x-amz-date": "1", "content-length": "2", "accept-encoding": "gzip, deflate"}
    assert (call.path, call.headers) == (target, expected)


def test_a_host_that_is_down_fails_as_it_would_have(command):
    with command(url="http://127.0.0.1:9") as inside:
        with pytest.raises(httpx.TransportError):
            inside.client.get("/health")
        with pytest.raises(httpx.TransportError):
            inside.ask()
    assert "127.0.0.1:9 could not be reached" in inside.summary


@pytest.mark.slow
def test_the_users_own_proxy_still_applies_and_so_does_no_proxy(command, provider, secure, tmp_path):
    """The user's proxy is another run, which counts what goes through it."""
    (tmp_path / "outer").mkdir()
    trust = {"SSL_CERT_FILE": secure.roots}
    with running.command(tmp_path / "outer/cache", "", tmp_path / "outer", trust, host=[secure.address]) as outer:
        env = {name: outer.env[name] for name in ("http_proxy", "https_proxy", "SSL_CERT_FILE")}
        with command(env=env) as tunnelled:
            assert (tunnelled.ask(), tunnelled.ask(path=secure.url + CHAT)) == ("Reply 1.", "Reply 1.")
        with command(env={**env, "no_proxy": "example.org,127.0.0.0/8"}, host=[secure.address], refresh=True) as opened:
            assert (opened.ask(), opened.ask(path=secure.url + CHAT)) == ("Reply 2.", "Reply 2.")
    assert (outer.report["calls"], tunnelled.report["calls"], opened.report["calls"]) == (3, 1, 2)


def test_a_websocket_passes_through(command):
    with serve(lambda peer: peer.send(peer.recv().upper()), "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
        with command() as inside, connect(url, proxy=inside.env["HTTP_PROXY"]) as peer:
            peer.send("seven")
            assert peer.recv() == "SEVEN"
