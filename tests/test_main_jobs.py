"""The main jobs from end to end, as on any system. `.ci/run` also runs this file on Windows' Python, under Wine."""

import json
import re
import shutil
import sys
import zipfile

import pytest
import trustme

from cacheapp.gateway.forward import environment
from tests.support import samples
from tests.support.programs import run
from tests.support.provider import Provider
from tests.support.samples import key

pytestmark = pytest.mark.slow
WITH_THE_SDK = """
import sys, openai
client = openai.OpenAI(base_url=sys.argv[1] + "/v1", api_key="k", max_retries=0)
asked = {"model": "m", "messages": [{"role": "user", "content": "Name a prime."}]}
print(client.chat.completions.create(**asked).choices[0].message.content)
chunks = client.chat.completions.create(**asked, stream=True)
print("".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices))
"""
# As Go does on macOS and Windows, it uses the proxy and ignores the run's certificate.
WITH_ITS_OWN_ROOTS = """
import http.client, os, ssl, sys, urllib.parse
url = urllib.parse.urlsplit(os.path.expandvars(sys.argv[1]) + "/v1/chat/completions")
if url.scheme == "https":
    import base64
    proxy = urllib.parse.urlsplit(os.environ["HTTPS_PROXY"])
    link = http.client.HTTPSConnection(proxy.hostname, proxy.port, context=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    login = base64.b64encode(f"{proxy.username}:{proxy.password}".encode()).decode()
    link.set_tunnel(url.netloc, headers={"Proxy-Authorization": f"Basic {login}"})
else:
    link = http.client.HTTPConnection(url.netloc)
link.request("POST", url.path, '{"model": "m", "messages": [{"role": "user", "content": "Name a prime."}]}')
print(link.getresponse().read().decode())
"""


@pytest.fixture
def secure(tmp_path):
    """A provider on HTTPS, with the variables by which a user's programs trust it."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    provider = Provider(authority)
    provider.env = {"SSL_CERT_FILE": str(tmp_path / "ca.pem")}
    yield provider
    provider.stop()


def test_run_replay_and_publish_over_https(cli, secure, tmp_path):
    program = sys.executable, "-c", WITH_THE_SDK, secure.url
    first = cli("run", "--name", "paper", "--", *program, env=secure.env)
    assert first.stdout.split() == ["Reply", "1.", "Reply", "2."]
    cli("export", "llm-cache", "--run", "paper", "-o", "paper.zip")
    assert all("\\" not in name for name in zipfile.ZipFile(tmp_path / "paper.zip").namelist())
    assert "Verdict: clean" in cli("audit", "paper.zip").stdout
    again = cli("run", "--cache", "paper.zip", "--replay", "paper", "--", *program)
    assert (again.stdout, len(secure.calls)) == (first.stdout, 2)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl, which Wine lacks")
def test_curl_is_cached_over_https(cli, secure, tmp_path):
    (tmp_path / "ask.json").write_text(json.dumps({"model": "m", "messages": [{"role": "user", "content": "Hi"}]}))
    program = "curl", "-sS", f"{secure.url}/v1/chat/completions", "-d", "@ask.json"
    for flags in ((), ("--offline",)):
        assert "Reply 1." in cli("run", "--host", secure.address, *flags, "--", *program, env=secure.env).stdout
    assert len(secure.calls) == 1


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl, which Wine lacks")
def test_the_options_for_windows_curl_make_it_trust_the_bundle_and_keep_the_users_own(secure, tmp_path):
    (tmp_path / "_curlrc").write_text('header = "X-Mine: 1"')
    (folder := tmp_path / "a run").mkdir()
    env = environment.for_windows_curl({"APPDATA": str(tmp_path)}, str(folder), secure.env["SSL_CERT_FILE"])
    run(["curl", "-sS", f"{secure.url}/v1/chat/completions", "-d", "{}"], env=env)
    assert secure.calls[0].headers["x-mine"] == "1"


def test_a_client_that_ignores_the_certificate_is_told_the_way_that_works(cli, secure):
    program = "--host", secure.address, "--", sys.executable, "-I", "-c", WITH_ITS_OWN_ROOTS
    assert "$CACHEAPP_RUN_URL/HOST in place of https://HOST" in cli("run", *program, secure.url, status=1).stderr
    for flags in ((), ("--offline",)):
        assert "Reply 1." in cli("run", *flags, *program, f"$CACHEAPP_RUN_URL/{secure.address}", env=secure.env).stdout
    assert [(call.path, call.headers["host"]) for call in secure.calls] == [("/v1/chat/completions", secure.address)]
    sdk = cli("run", "--", sys.executable, "-c", WITH_THE_SDK, secure.url, env=secure.env)
    assert sdk.stdout.startswith("Reply 1.")


def test_a_pattern_reaches_the_program_as_it_was_typed(cli, tmp_path):
    (tmp_path / "a.pem").touch()
    done = cli("run", "--mask", "a.*", "--", sys.executable, "-c", "import sys; print(sys.argv[1:])", "*.pem", "~")
    assert done.stdout.strip() == "['*.pem', '~']"
    assert json.loads(cli("runs", "llm-cache", "--json").stdout)[0]["flags"]["mask"] == ["a.*"]


def test_audit_index_clear_restore_and_freeze(cli, clean, suspect):
    count, before = len(samples.expected("clean")), samples.entry_files(clean)
    assert json.loads(cli("audit", suspect, "--json", status=1).stdout)["verdict"] == "unsafe"
    cli("add", clean, "--name", "kept")
    assert [cli("index").stdout.strip() for _ in range(2)] == [
        f"kept: {count} entries, {each} updated" for each in (count, 0)
    ]
    cli("clear", "kept", "--yes")
    assert samples.entry_files(clean) == {}
    cli("restore", "kept")
    assert samples.entry_files(clean) == before
    digest = re.search("[0-9a-f]{64}", cli("freeze", "kept").stdout)[0]
    assert "Verdict: clean" in cli("audit", "kept", "--expect", digest).stdout


def test_the_server_shows_its_pages_and_takes_a_push(cli, clean, start_server, provider, tmp_path):
    server = start_server("--demo")
    token, web = server.token(), server.session()
    api = server.api(token)
    api.post("/caches", json={"name": "team"})
    cli("push", clean, f"{server.url}/team", env={"CACHEAPP_TOKEN": token})
    assert api.put(f"/caches/team/entries/{key(1)}", json={"text": "Seven."}).status_code == 201
    cli("pull", f"{server.url}/team", tmp_path / "copy", env={"CACHEAPP_TOKEN": token})
    assert len(samples.entry_files(tmp_path / "copy")) == len(samples.expected("clean")) + 1
    assert "<mark>Seven</mark>" in web.get("/caches/team/entries?q=seven").text
    for page in ("", "/entries", f"/entries/{key(1)}", "/runs", "/audit", "/verify", "/manage", "/export?format=zip"):
        web.get(f"/caches/team{page}").raise_for_status()
    assert "Latest runs" in web.words("/")
    cli("upstream", "add", "local", provider.url)
    ask = {"url": f"{server.url}/proxy/team/local/v1/chat/completions", "headers": {"Cacheapp-Token": token}}
    statuses = [api.post(**ask, json={"model": "m", "messages": []}).headers["cache-status"] for _ in range(2)]
    assert ("stored" in statuses[0], "hit" in statuses[1]) == (True, True)
    assert "Traceback" not in server.output
