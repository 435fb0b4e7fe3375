"""What people paste and upload is taken as they have it, or refused for its true reason."""

import io
import json
import zipfile

import httpx
import pytest

from cacheapp import BadInput, Cache
from tests.support import experiment
from tests.support.asks import ASK, CHAT
from tests.support.samples import key
from tests.support.server import words

URL = "https://api.openai.com/v1/chat/completions"
BODY = '{"model":"m","messages":[{"role":"user","content":"It\'s é!\\nNow"}]}'
PLAIN = '{"model":"m","messages":[{"role":"user","content":"It\\u0027s é!\\nNow"}]}'
IN_BASH = BODY.replace("\\", "\\\\").replace("'", "\\'").replace("!", "\\u0021")
IN_CMD = "".join(f"^{each}" if each in '{}[]\\"!' else each for each in BODY.replace("\\", "\\\\").replace('"', '\\"'))


@pytest.mark.parametrize(
    "pasted",
    [
        f"curl '{URL}' \\\n  -H 'content-type: application/json' \\\n  --data-raw $'{IN_BASH}'",
        f"curl '{URL}' -X POST --data-raw $'{IN_BASH.replace('é', chr(92) + 'xe9')}'",
        f"curl {URL} -d'{PLAIN}'",
        f"$ curl -sS -XPOST {URL} -H'Accept: */*' --json '{PLAIN}'",
        f'curl ^"{URL}^" ^\n  --data-raw ^"{IN_CMD}^"',
    ],
)
def test_curl_is_read_as_a_shell_reads_it(admin, pasted):
    from cacheapp.server.pages import pasted_request

    assert pasted_request.is_http(pasted)
    assert pasted_request.read(pasted).key == pasted_request.read(f"POST {URL}\n\n{BODY}").key


def inspect_zip():
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("_journal/start.json", "{}")
    return packed.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "told"),
    [
        ("site.har", json.dumps({"log": {"version": "1.2", "entries": []}}, indent=2).encode(), "a HAR file"),
        ("site.har", json.dumps({"log": {"version": "1.2", "entries": []}}).encode("utf-8-sig"), "a HAR file"),
        (
            "task.json",
            json.dumps({"version": 2, "status": "success", "eval": {}}, indent=2).encode(),
            "an Inspect AI log",
        ),
        ("task.eval", inspect_zip(), "an Inspect AI log"),
    ],
)
def test_a_file_that_is_no_cache_is_named_for_what_it_is(empty, tmp_path, name, data, told):
    (tmp_path / "logs").mkdir()
    (path := tmp_path / "logs" / name).write_bytes(data)
    for arguments in (("audit", path), ("audit", path.parent), ("import", path, tmp_path / "new")):
        with pytest.raises(BadInput, match=f"is {told}.* is not a cache"):
            experiment.command(*arguments)
    assert f"{name} is {told}" in words(empty.web.submit("/upload", files={"archive": (name, data)}))


def test_a_cache_with_a_japanese_name_works_through_every_door(server, provider, tmp_path):
    (tmp_path / "実験").mkdir()
    web, token = server.session(), server.token()
    assert web.submit("/add", {"path": str(tmp_path / "実験")}).url.path == "/caches/実験"
    assert server.api(token).put(f"/caches/実験/entries/{key(1)}", json={"text": "はい"}).status_code == 201
    assert Cache(f"{server.url}/実験", token=token).get(key(1)).text == "はい"
    searched = web.get("/caches/実験/entries?q=はい", headers={"HX-Request": "true", "HX-Target": "results"})
    assert searched.headers["HX-Replace-Url"].startswith("/caches/%E5%AE%9F%E9%A8%93/entries")
    assert key(1) in web.get("/caches/実験/export").text
    server.cli("upstream", "add", "japanese", provider.url)
    asked = httpx.post(
        f"{server.url}/proxy/実験/japanese{CHAT}", json=ASK, headers={"Cacheapp-Token": token}, timeout=30
    )
    server.cli("upstream", "remove", "japanese")
    assert "stored" in asked.headers["cache-status"]
