"""Under `cacheapp run`, every common HTTP library's model calls are cached, and all else works as it does without."""

import json
import os
import shlex
import shutil
import ssl
import subprocess
import sys
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from websockets.sync.server import serve

from tests.support import programs, replies
from tests.support.account import Account
from tests.support.asks import CHAT
from tests.support.programs import require, require_node

pytestmark = pytest.mark.slow

# Each function ignores the proxy variables, and trusts only the roots that it is given.
LIBRARIES = """
import asyncio, http.client, json, ssl, sys, urllib.parse, urllib.request
import aiohttp, httplib2, httpx, httpx2, requests, tornado.httpclient, urllib3

url, roots = sys.argv[1:]
trust, headers = ssl.create_default_context(cafile=roots), {"content-type": "application/json"}

def with_httpx(body, httpx=httpx):
    return httpx.Client(transport=httpx.HTTPTransport(retries=1, verify=trust)).post(url, content=body).content
def with_httpx2(body):
    return with_httpx(body, httpx2)
async def with_async_httpx(body):
    return (await httpx.AsyncClient(trust_env=False, verify=trust).post(url, content=body)).content
def with_requests(body):
    session = requests.Session()
    session.verify = roots
    return session.post(url, body).content
def with_urllib3(body):
    return urllib3.PoolManager(ca_certs=roots, retries=False).request("POST", url, body=body).data
def with_urllib(body):
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
    return urllib.request.build_opener(*handlers).open(urllib.request.Request(url, body, headers)).read()
def with_http_client(body):
    parts = urllib.parse.urlsplit(url)
    connection = http.client.HTTPSConnection(parts.netloc, context=trust)
    connection.request("POST", parts.path, body)
    return connection.getresponse().read()
def with_httplib2(body):
    return httplib2.Http(ca_certs=roots).request(url, "POST", body)[1]
async def with_aiohttp(body):
    async with aiohttp.ClientSession() as session:
        return await (await session.post(url, data=body, ssl=trust)).read()
async def with_tornado(body):
    return (await tornado.httpclient.AsyncHTTPClient().fetch(url, method="POST", body=body, ca_certs=roots)).body

for name, post in [each for each in globals().items() if each[0].startswith("with_")]:
    try:
        said = post(json.dumps({"model": name}).encode())
        said = json.loads(asyncio.run(said) if asyncio.iscoroutine(said) else said)
        print(name, said["choices"][0]["message"]["content"])
    except Exception as error:
        print(name, type(error))
"""
NODE = """
const https = require("node:https"), [url, roots] = process.argv.slice(2);
const text = (body) => JSON.parse(body).choices[0].message.content;
const post = () => new Promise((resolve, reject) => {
  const request = https.request(url, { method: "POST", ca: require("node:fs").readFileSync(roots) });
  request.on("response", async (answer) => resolve((await answer.toArray()).join(""))).on("error", reject);
  request.end('{"model": "https"}');
});
(async () => {
  await fetch(url, { method: "POST", body: '{"model": "fetch"}' })
    .then(async (answer) => console.log(text(await answer.text())), (error) => console.log(error.cause.code));
  await post().then((body) => console.log(text(body)), (error) => console.log(error.code));
})();
"""


def every_node():
    """The one on the path, and the system's, which may be one that ignores the proxy variables."""
    return sorted({require_node(), *filter(None, [shutil.which("node", path=os.defpath + ":/usr/local/bin")])})


@pytest.fixture(params=["python", "node"])
def program(request, tmp_path, secure):
    """Gives the commands that post to a URL, and how many calls each makes."""
    code, runners, calls = (LIBRARIES, [sys.executable], 10) if request.param == "python" else (NODE, every_node(), 2)
    (tmp_path / "program").write_text(code)
    return lambda url: [([runner, tmp_path / "program", url, secure.roots], calls) for runner in runners]


def test_a_call_to_a_host_that_is_on_no_list_is_cached_and_replays(cli, program, secure):
    commands, env = program(f"{secure.url}/gateway/chat/completions"), {"NODE_EXTRA_CA_CERTS": secure.roots}
    paid = [
        cli("run", "--refresh", f"--cache=c{n}", *command, env=env).stdout for n, (command, _) in enumerate(commands)
    ]
    secure.stop()
    for number, (command, calls) in enumerate(commands):
        replay = cli("run", "--offline", f"--cache=c{number}", *command)
        assert (replay.stdout, replay.stdout.count("Reply"), f"{calls} hits" in replay.stderr) == (
            paid[number],
            calls,
            True,
        )


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/health"])
def test_a_closed_port_gives_the_error_that_it_gives_without_a_run(cli, program, path):
    for command, _ in program(f"https://127.0.0.1:2{path}"):
        alone = programs.run(command).stdout
        assert (cli("run", *command).stdout, "Reply" in alone) == (alone, False)


def test_an_own_app_is_reached_each_time_with_the_programs_own_roots(cli, program, secure):
    for command, calls in program(f"{secure.url}/api/surveys/7/responses"):
        for _ in range(2):
            secure.reset()
            for _ in range(calls):
                secure.will_send(replies.chat("Reply."))
            done = cli("run", *command, env={"NODE_EXTRA_CA_CERTS": secure.roots})
            assert (done.stdout.count("Reply"), len(secure.calls)) == (calls, calls)
            assert f"No model call was cached.\ncacheapp: The program reached {secure.address}." in done.stderr


def test_roots_in_a_folder_are_trusted(cli, secure, tmp_path):
    (folder := tmp_path / "roots").mkdir()
    shutil.copy(secure.roots, folder)
    programs.run([require("openssl"), "rehash", folder])
    code = "import httpx, sys; print([httpx.post(sys.argv[1] + each, json={}).status_code for each in sys.argv[2:]])"
    command = sys.executable, "-c", code, secure.url, "/app", "/v1/chat/completions"
    assert cli("run", *command, env={"SSL_CERT_DIR": str(folder), "SSL_CERT_FILE": ""}).stdout == "[200, 200]\n"


def test_offline_a_call_from_curl_that_was_never_seen_is_refused_by_name(cli, secure):
    command = require("curl"), "-s", "--json", '{"model": "m"}', f"{secure.url}/v1/chat/completions"
    online = cli("run", *command, env={"CURL_CA_BUNDLE": secure.roots})
    assert f"did not see into {secure.address}" in online.stderr
    for trusting in ((), ("--cacert", secure.roots)):
        refused = cli("run", "--offline", *command, *trusting, env={"CURL_CA_BUNDLE": secure.roots}, status=3)
        assert (secure.address in refused.stderr, len(secure.calls)) == (True, 1)
    assert "Reply 2." in cli("run", "--offline", "--pass", secure.address, *command, "--cacert", secure.roots).stdout


def test_a_model_call_on_an_unknown_route_is_named_and_offline_refused(cli, provider):
    code = """import httpx, sys
for path in sys.argv[2:]:
    httpx.post(sys.argv[1] + path, json={"model": "m", "prompt": "7"})"""
    command = sys.executable, "-c", code, provider.url, "/v1/completions", "/v9/ask"
    cli("run", *command)
    again = cli("run", *command)
    assert ("Spent $0.00" in again.stderr, f"sent to {provider.address} may have been model" in again.stderr) == (
        False,
        True,
    )
    assert (provider.address in cli("run", "--offline", *command, status=3).stderr, len(provider.calls)) == (True, 3)


def test_a_command_that_fails_early_is_not_blamed_on_its_client(cli):
    said = cli("run", sys.executable, "-c", "raise SystemExit(2)", status=2).stderr
    assert ("exit status 2 before it made a model call" in said, "Java" in said) == (True, False)


def test_offline_a_real_key_is_replaced_and_a_prompt_that_quotes_it_still_hits(cli, provider):
    code = """import httpx, os, sys
key = os.environ["MISTRAL_API_KEY"]
print(key, httpx.post(sys.argv[1], json={"model": "m", "prompt": f"Is {key} valid?"}).status_code)"""
    command, env = (sys.executable, "-c", code, f"{provider.url}/v1/completions"), {"MISTRAL_API_KEY": "Zq8" * 10}
    cli("run", *command, env=env)
    key, status = cli("run", "--offline", *command, env=env).stdout.split()
    assert (key.startswith("cacheapp-offline"), status) == (True, "200")


UNPROXIED = """
import sys, time, httpx
client = httpx.Client(trust_env=False)
client.post(sys.argv[1], json={"model": "m", "messages": []})
time.sleep(float(sys.argv[2]))
"""
FETCHING = """fetch(process.argv[2], { method: "POST", body: '{"model": "m", "messages": []}' })"""


@pytest.mark.parametrize(
    "line",
    [
        "env PYTHONPATH=. PYTHON ask.py URL 0",
        "sh -c 'cd . && A=1 PYTHONPATH=. PYTHON ask.py URL 0 && PYTHONPATH=~ true'",
        "node -e 'child_process.execSync(process.argv[1], {env: {...process.env, NODE_OPTIONS: \"\"}})' "
        "'node ask.js URL'",
        'PYTHON -c \'import os, subprocess, sys; os.environ["PYTHON" "PATH"] = "."; subprocess.run(sys.argv[1:])\' '
        "PYTHON ask.py URL 0",
        'PYTHON -c \'import os, subprocess as s, sys; os.environ["PYTHON" "PATH"] = "."; '
        "s.run(sys.argv[1:], env=os.environ)' PYTHON ask.py URL 0",
        "sh -c 'NODE_OPTIONS=--no-warnings node ask.js URL'",
        "npm --no-update-notifier run -s ask URL",
    ],
)
def test_a_command_that_sets_the_hooks_variable_keeps_the_hook(cli, provider, tmp_path, line):
    require_node()
    (tmp_path / "ask.py").write_text(UNPROXIED)
    (tmp_path / "ask.js").write_text(FETCHING)
    (tmp_path / "package.json").write_text(json.dumps({"scripts": {"ask": "NODE_OPTIONS=--no-warnings node ask.js"}}))
    command = shlex.split(line.replace("PYTHON ", f"{sys.executable} ").replace("URL", provider.url + CHAT))
    told = cli("run", "--offline", *command, status=3).stderr
    assert (provider.calls, "1 miss" in told) == ([], True)


@pytest.mark.parametrize(("start", "advice"), [("PYTHONPATH=. {}", "Add to PYTHONPATH"), ("{} -E", "its option -E")])
def test_a_process_that_has_lost_the_hook_is_named_and_fails_an_offline_run(cli, provider, tmp_path, start, advice):
    (tmp_path / "ask.py").write_text(UNPROXIED)
    (tmp_path / "go.sh").write_text(f"{start.format(sys.executable)} ask.py {provider.url}{CHAT} 10")
    assert advice in cli("run", "--offline", "sh", "go.sh", status=3).stderr


def test_offline_nodes_http2_is_refused_by_name(cli, provider):
    code = f"http2.connect('{provider.url}').on('error', (error) => console.log(error.message))"
    command = ["run", "--offline", f"--host={provider.address}", require_node(), "-e", code]
    assert (f"{provider.address} is not reached" in cli(*command, status=3).stdout, provider.calls) == (True, [])


def test_children_get_the_environment_and_the_arguments_that_they_get_without_a_run(cli):
    code = "import os, subprocess; os.putenv('OWN', 'set'); subprocess.run('echo $OWN', shell=True)"
    assert cli("run", sys.executable, "-c", code).stdout == "set\n"
    assert cli("run", "env", "A=1", "echo", "PYTHONPATH=src").stdout == "PYTHONPATH=src\n"
    assert cli("run", "sh", "-c", "echo 'a; PYTHONPATH=src'").stdout == "a; PYTHONPATH=src\n"
    assert "hook" not in cli("run", "--offline", sys.executable, "-I", "-c", "import time; time.sleep(1)").stderr


def test_a_range_in_no_proxy_still_applies(cli, provider):
    code = f"import requests; requests.post('{provider.url}{CHAT}', json={{'model': 'm'}}).raise_for_status()"
    cli("run", sys.executable, "-c", code, env={"HTTP_PROXY": "http://127.0.0.1:2", "NO_PROXY": "127.0.0.0/8"})
    assert len(provider.calls) == 1


def test_aiohttp_sends_a_redirected_post_once(cli, provider):
    provider.will_send({}, status=303, headers={"Location": "/api/batches/42"})
    code = f"""import aiohttp, asyncio
async def main():
    async with aiohttp.ClientSession() as session:
        await session.post("{provider.url}/api/submit", data=b"x")
asyncio.run(main())"""
    cli("run", sys.executable, "-c", code)
    assert [call.method for call in provider.calls] == ["POST", "GET"]


def test_aiohttp_opens_a_websocket(cli):
    code = """import aiohttp, asyncio, sys
async def main():
    async with aiohttp.ClientSession(trust_env=True) as session, session.ws_connect(sys.argv[1]) as peer:
        await peer.send_str("seven")
        print(await peer.receive_str())
asyncio.run(main())"""
    with serve(lambda peer: peer.send(peer.recv().upper()), "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.socket.getsockname()[1]}"
        for flags in ([], ["--host", address]):
            assert cli("run", *flags, sys.executable, "-c", code, f"ws://{address}/live").stdout == "SEVEN\n"


class Files(SimpleHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.path = "/reply.json"
        self.do_GET()

    def log_message(self, *arguments):
        """Quiet."""


@pytest.fixture
def site(tmp_path):
    """Starts an HTTPS server of the folder `site`, which may ask for a client's certificate."""
    authority, servers = trustme.CA(), []
    authority.cert_pem.write_to_path(tmp_path / "site.pem")
    authority.issue_cert("me@example.org").private_key_and_cert_chain_pem.write_to_path(tmp_path / "me.pem")
    (tmp_path / "site").mkdir()

    def start(verify=ssl.CERT_NONE):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("localhost").configure_cert(context)
        authority.configure_trust(context)
        context.verify_mode = verify
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=tmp_path / "site")))
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        return f"https://localhost:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()


@pytest.mark.parametrize("flags", [[], ["--offline"]])
def test_git_pip_uv_and_a_large_download_work(cli, site, tmp_path, flags):
    url, roots, folder, git = site(), str(tmp_path / "site.pem"), tmp_path / "site", require("git")
    (tmp_path / "llm-cache").mkdir()
    author = "-c", "user.name=a", "-c", "user.email=a@example.org"
    for line in (["init", "-q"], [*author, "commit", "-qm", "One", "--allow-empty"], ["update-server-info"]):
        subprocess.run([git, *line], cwd=folder, check=True)
    with zipfile.ZipFile(folder / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    with open(folder / "large", "wb") as file:
        file.truncate(size := 200 * 2**20)
    wanted = "--no-index", "--find-links", f"{url}/", "--no-cache-dir", "tiny", "--target"
    env = {"GIT_SSL_CAINFO": roots, "SSL_CERT_FILE": roots, "CURL_CA_BUNDLE": roots}
    for command in (
        [git, "clone", "-q", f"{url}/.git", "clone"],
        [
            sys.executable,
            "-m",
            "pip",
            "--isolated",
            "--disable-pip-version-check",
            "install",
            "--cert",
            roots,
            *wanted,
            "by-pip",
        ],
        [sys.executable, "-m", "uv", "pip", "install", "--no-config", "--python", sys.executable, *wanted, "by-uv"],
        [require("curl"), "-sfO", f"{url}/large"],
    ):
        assert url.removeprefix("https://") in cli("run", *flags, *command, env=env).stderr
    assert [(tmp_path / path).exists() for path in ("clone/.git", "by-pip/tiny.py", "by-uv/tiny.py")] == [True] * 3
    assert (tmp_path / "large").stat().st_size == size


def test_a_client_certificate_works_for_a_model_call_and_for_any_other(cli, site, tmp_path):
    url = site(ssl.CERT_REQUIRED)
    (tmp_path / "site/reply.json").write_text('{"choices": [{"text": "Seven.", "finish_reason": "stop"}]}')
    code = """import requests, sys
for path in "/v1/completions", "/app":
    print(requests.post(sys.argv[1] + path, json={"prompt": "7"}, cert="me.pem", verify="site.pem").status_code)"""
    done = cli("run", sys.executable, "-c", code, url)
    assert (done.stdout, "1 new reply" in done.stderr) == ("200\n200\n", True)
    by_curl = require("curl"), "-sf", "--cert", "me.pem", "--cacert", "site.pem", f"{url}/reply.json"
    assert "Seven." in cli("run", "--cache=other", *by_curl).stdout


CLOUDS = {
    "vertex": """
from google import genai
client = genai.Client(vertexai=True, project="lab-7", location="us-east5", http_options={"base_url": sys.argv[1]})
print(client.models.generate_content(model="m", contents="7").text)
""",
    "claude on vertex": """
import anthropic
client = anthropic.AnthropicVertex(project_id="lab-7", region="us-east5", base_url=sys.argv[1] + "/v1")
print(client.messages.create(model="m", messages=[{"role": "user", "content": "7"}], max_tokens=9).id)
""",
    "azure": """
import openai
from azure.identity import DefaultAzureCredential, get_bearer_token_provider
credential = DefaultAzureCredential(disable_instance_discovery=True)
tokens = get_bearer_token_provider(credential, "https://cognitiveservices.azure.com/.default")
client = openai.AzureOpenAI(azure_endpoint=sys.argv[1], api_version="1", azure_ad_token_provider=tokens)
print(client.chat.completions.create(model="m", messages=[]).choices[0].message.content)
""",
    "hugging face": """
import os
from huggingface_hub import InferenceClient
client = InferenceClient(base_url=sys.argv[1], api_key=os.environ["HF_TOKEN"])
print(client.chat_completion([{"role": "user", "content": "7"}], model="m").choices[0].message.content)
""",
}


def service_account(path, url):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    facts = {"type": "service_account", "project_id": "lab-7", "client_email": "a@example.org"}
    Path(path).write_text(json.dumps({**facts, "private_key": key.decode(), "token_uri": f"{url}/token"}))
    return str(path)


@pytest.mark.parametrize("cloud", [*CLOUDS, "azure by its identity"])
def test_a_client_that_fetches_a_token_replays_with_or_without_credentials(cli, tmp_path, cloud):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(roots := tmp_path / "roots.pem")
    account, tokens = Account(), Account(authority if cloud == "azure" else None)
    secret = dict.fromkeys(("AZURE_CLIENT_ID", "AZURE_TENANT_ID", "AZURE_CLIENT_SECRET"), "abc")
    credentials = {
        "azure": secret,
        "azure by its identity": {"IDENTITY_ENDPOINT": f"{tokens.url}/token", "IDENTITY_HEADER": "h"},
        "hugging face": {"HF_TOKEN": "hf_a-real-token-of-some-length"},
    }.get(cloud) or {"GOOGLE_APPLICATION_CREDENTIALS": service_account(tmp_path / "key.json", tokens.url)}
    # With these, a client that found no credentials would ask the stand-in, and no real service.
    env = {"HOME": str(tmp_path), "REQUESTS_CA_BUNDLE": str(roots), "NO_GCE_CHECK": "true", "HF_HOME": str(tmp_path)}
    env |= {
        "AZURE_AUTHORITY_HOST": f"https://localhost:{tokens.server_port}",
        "AZURE_POD_IDENTITY_AUTHORITY_HOST": tokens.url,
    }
    command = sys.executable, "-c", "import sys" + CLOUDS.get(cloud, CLOUDS["azure"]), account.url
    paid = cli("run", *command, env=env | credentials).stdout
    assert "a-real-token" in account.calls[0].headers["authorization"]
    account.stop()
    tokens.stop()
    for given in [{}] + [credentials] * ("identity" not in cloud):
        assert cli("run", "--offline", *command, env=env | given).stdout == paid
    cli("export", "llm-cache", "-o", "all.jsonl")
    assert "a-real-token" not in (tmp_path / "all.jsonl").read_text()
