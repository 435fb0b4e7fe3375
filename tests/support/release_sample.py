"""Makes a sample of what a release stores, for `tests/test_releases.py`.

python -m tests.support.release_sample CHECKOUT_OF_THE_RELEASE tests/data/releases/COMMIT
"""

import gzip
import json
import os
import re
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.support import samples
from tests.support.programs import CACHEAPP, eventually, run, run_python
from tests.support.provider import Provider
from tests.support.server import Server

PLACE = "/PLACE-OF-THE-SAMPLE"
CACHES = ("team", "paper", "lab", "traced")
ANSWERS = ["/caches", "/caches/team/entries", "/caches/team/entries?q=zürich", "/caches/paper/entries"]
ANSWERS += ["/caches/lab/runs", "/caches/lab/limit", "/caches/traced/runs"]
PROGRAM = """
import json, sys, httpx
from cacheapp import Cache, CacheTransport, Reply, Request

def provider(request):
    reply = {"model": "small", "choices": [{"message": {"content": "Over HTTP."}, "finish_reason": "stop"}]}
    return httpx.Response(200, json=reply)

for root in sys.argv[2:]:
    cache = Cache(root, keep_prompts=True, offline=sys.argv[1] == "replay")
    messages = [{"role": "user", "content": "Où?"}]
    request = Request(api="chat", base_url="https://llm.example.org", model="small", max_output=9, messages=messages)
    print(cache.fetch(request, lambda: Reply("In Zürich.", usage={"input": 3, "output": 4})).text)
    print(cache.wrap(lambda question: "Wrapped.", id="sample")("Why?").text)
    client = httpx.Client(transport=CacheTransport(cache, httpx.MockTransport(provider)))
    for draw in ("0", "1"):
        body, headers = {"model": "small", "messages": messages}, {"Cacheapp-Draw": draw, "OpenAI-Beta": "b"}
        answer = client.post("https://llm.example.org/v1/chat/completions?a=1", json=body, headers=headers)
        print(answer.json()["choices"][0]["message"]["content"])
"""


# A program for `cacheapp run`. The stand-in provider is named as the user's proxy, so that the URL has no port.
EVAL = """
import json, sys, urllib.request
for question in ["Name a prime."] * 2 + [f"Name a colour for {sys.argv[1]}."]:
    body = json.dumps({"model": "small", "temperature": 1, "messages": [{"role": "user", "content": question}]})
    answer = urllib.request.urlopen("http://llm.example.org/v1/chat/completions", body.encode())
    print(json.load(answer)["choices"][0]["message"]["content"])
"""
RUNS = {"final": ["tea", "--seed", "1"], "other": ["jam", "--seed", "1"]}


def make_runs(work, server):
    """Two runs, of which one is pinned and published, and an attached recording."""
    provider, printed = Provider(), {}
    (work / "eval.py").write_text(EVAL)
    for name, arguments in RUNS.items():
        command = [*CACHEAPP, "run", "--cache", "lab", "--name", name, "--", "python", "eval.py", *arguments]
        printed[name] = run(command, env=server.env | {"http_proxy": provider.url}).stdout
    provider.stop()
    server.cli("add", "lab")
    server.cli("limit", "lab", "--pin", "final")
    digest = re.search("[0-9a-f]{64}", server.cli("export", "lab", "--run", "final", "-o", "final.zip").stdout)[0]
    server.cli("add", samples.copy("clean", work / "traced"))
    recording = {"recording": ("trace.json", samples.RECORDING.read_bytes())}
    server.session().submit("/caches/traced/attach", files=recording)
    return {"printed": printed, "digest": digest}


def move_paths(database, old, new):
    """A database names its caches by their full paths."""
    with closing(sqlite3.connect(database)) as connection:
        for table, column in (("cache", "path"), ("event", "detail")):
            connection.execute(f"UPDATE cacheapp_{table} SET {column} = replace({column}, ?, ?)", (old, new))
        connection.commit()
        connection.execute("VACUUM")


def make(work, target):
    os.chdir(work)
    printed = run_python(PROGRAM, "record", "team", "paper").stdout
    server = Server(work / "home", "team", "paper")
    token = server.token(name="boss")
    api = server.api(token)
    server.cli("upstream", "add", "local", "http://127.0.0.1:9/v1")
    for name in ("kept", "trashed"):
        api.put(f"/caches/team/entries/{samples.key(name)}", json={"text": f"Was {name}.", "model": "small"})
        api.get(f"/caches/team/entries/{samples.key(name)}")
    api.delete(f"/caches/team/entries/{samples.key('trashed')}")
    digest = server.cli("freeze", "paper").stdout.strip()
    runs = make_runs(work, server)
    server.cli("index")
    eventually(lambda: all(api.get(f"/caches/{name}/audit").is_success for name in CACHES))
    answers = {path: api.get(path).json() for path in ANSWERS}
    server.stop()

    database = work / "home/cacheapp.sqlite3"
    move_paths(database, str(work), PLACE)
    assert str(work).encode() not in database.read_bytes()
    for name in CACHES:
        shutil.copytree(work / name, target / name)
    shutil.copy(work / "final.zip", target)
    (target / "cacheapp.sqlite3.gz").write_bytes(gzip.compress(database.read_bytes()))
    expected = {"token": token, "digest": digest, "printed": printed, "answers": answers, "runs": runs}
    (target / "expected.json").write_text(json.dumps(expected, indent=1, ensure_ascii=False) + "\n", "utf-8")


if __name__ == "__main__":
    os.environ["PYTHONPATH"], target = os.path.abspath(sys.argv[1]), Path(sys.argv[2]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        make(Path(folder).resolve(), target)
