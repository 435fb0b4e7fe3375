"""Other tools' caches, through the command line, REST and the pages."""

import json
import shutil

import diskcache
import pytest

from tests.support import peers
from tests.support.programs import eventually, refusal
from tests.support.samples import key, snapshot


@pytest.mark.parametrize("sample", peers.SAMPLES)
@pytest.mark.slow
def test_it_is_browsed_and_not_one_byte_changes(serve, tmp_path, sample):
    path = peers.copy(sample, tmp_path)
    before, cache = snapshot(path), serve(path)
    assert cache.stats("format", "entries", "hit_rate") == (peers.SAMPLES[sample][0], len(peers.expected(sample)), None)

    tool_call = next(each for each in cache.listed(q="get_weather") if each["finish_reason"] == "tool_calls")
    assert cache.api.get(cache.entry(tool_call["key"])).json()["tool_calls"][0]["name"] == "get_weather"
    assert "Oslo" in cache.web.words(cache.entry(tool_call["key"]))
    assert "not recorded" in cache.web.words(cache.url)
    for page in ("", "/entries", "/audit", "/manage", f"/entries/{tool_call['key']}"):
        response = cache.web.get(cache.url + page)
        assert response.status_code == 200
        assert [word for word in ("Freeze", "Legacy", "Zip") if f">{word}" in response.text] == []
    # One reply of each sample holds a key.
    assert len(cache.web.get(f"{cache.url}/export").text.splitlines()) == len(peers.expected(sample)) - 1
    assert "hold a secret are left out" in cache.web.words(f"{cache.url}/entries")
    assert (cache.stats("hits"), snapshot(path)) == (0, before)


@pytest.mark.parametrize("sample", ["dspy", "ag2", "langchain", "promptfoo"])
@pytest.mark.slow
def test_entries_are_removed_and_restored_through_rest_and_the_pages(serve, tmp_path, sample):
    cache, total = serve(peers.copy(sample, tmp_path)), len(peers.expected(sample))
    chosen = cache.listed(q="get_weather")[0]["key"]
    assert cache.api.delete(cache.entry(chosen)).status_code == 204
    assert (cache.api.get(cache.entry(chosen)).status_code, cache.stats("entries")) == (404, total - 1)
    assert cache.api.post(f"{cache.url}/restore", json={}).json() == {"restored": 1, "skipped": 0}
    assert cache.api.get(cache.entry(chosen)).status_code == 200

    cache.web.submit(f"{cache.url}/clear")
    eventually(lambda: cache.stats("entries") == 0)
    cache.web.submit(f"{cache.url}/restore")
    eventually(lambda: cache.stats("entries") == total)


def test_the_commands_remove_prune_and_restore(cli, tmp_path):
    path = peers.copy("inspect", tmp_path)
    assert "Moved 1 entry" in cli("delete", path, next(path.rglob("*.jsonl")).stem).stdout
    assert "Moved 13 entries" in cli("prune", path, "--max-size", "1B").stdout
    assert "Restored 13 entries" in cli("restore", path).stdout
    assert "Deleted 1 entry" in cli("trash", path, "--empty", "--yes").stdout


def test_every_other_change_is_answered_read_only(serve, tmp_path):
    path = peers.copy("inspect", tmp_path)
    before, cache = snapshot(path), serve(path)
    entry = f"/entries/{cache.listed()[0]['key']}"
    for method, route, body in [
        ("PUT", entry, {"text": "x"}),
        ("PATCH", "", {"frozen": True}),
        ("PATCH", "", {"frozen": False}),
        ("POST", "/lookup", {"items": []}),
        ("PUT", "/usage/run", {"hits": 1}),
    ]:
        response = cache.api.request(method, cache.url + route, json=body)
        assert (response.status_code, response.json()["code"]) == (405, "read-only"), route
    for route in ("freeze", "unfreeze", "keep-prompts", "keys"):
        assert cache.web.submit(f"{cache.url}/{route}").status_code == 405, route
    assert snapshot(path) == before


@pytest.mark.slow
def test_caches_that_their_tools_are_writing_stay_current(serve, tmp_path):
    litellm, inspect, promptfoo = (serve(peers.copy(name, tmp_path)) for name in ("litellm", "inspect", "promptfoo"))
    pairs = promptfoo.root / "cache.json"
    stored = json.loads(pairs.read_text("utf-8"))
    rewritten = json.dumps({**stored, "cache": stored["cache"][1:]})
    old = next(inspect.root.rglob("*.jsonl"))
    new, lines = old.with_stem("f" * 32), old.read_bytes().replace(old.stem.encode(), b"f" * 32)

    with diskcache.Cache(litellm.root) as writer:
        writer.set(key("live"), peers.litellm_value("A zebra."))
        new.write_bytes(lines[:120])
        pairs.write_text(rewritten[:3000])
        eventually(lambda: litellm.listed(q="zebra") and inspect.listed(usable="no"))
        eventually(lambda: "Some entries may be missing" in promptfoo.web.words(promptfoo.url))
        assert promptfoo.stats("entries") == 15

        writer.delete(key("live"))
        new.write_bytes(lines)
        pairs.write_text(rewritten)
        eventually(lambda: [each.stats("entries") for each in (litellm, inspect, promptfoo)] == [20, 15, 14])
        eventually(lambda: not inspect.listed(usable="no"))
    eventually(lambda: "may be missing" not in promptfoo.web.words(promptfoo.url))


def test_an_uploaded_archive_of_several_tools_is_audited(server, tmp_path):
    for name in ("ag2", "langchain"):
        peers.copy(name, tmp_path / "sent")
    with open(shutil.make_archive(tmp_path / "tools", "gztar", tmp_path / "sent"), "rb") as archive:
        server.session().submit("/upload", files={"archive": archive})
    api = server.api(server.admin_token)
    added = {each["format"]: each["name"] for each in api.get("/caches").json()["items"] if not each["trusted"]}
    assert {format: api.get(f"/caches/{name}/audit").json()["entries"] for format, name in added.items()} == {
        "ag2": 12,
        "langchain": 21,
    }


@pytest.mark.slow
def test_the_commands_recognise_the_format(cli, tmp_path):
    one, other = peers.copy("litellm", tmp_path), peers.copy("litellm", tmp_path / "other")
    planted = peers.plant_row(other / "cache.db", peers.litellm_value("New."))
    assert json.loads(cli("diff", one, other / "cache.db", "--json", status=1).stdout)["only_b"] == [planted]
    exported = cli("export", peers.copy("langchain", tmp_path) / ".langchain.db")
    assert (len(exported.stdout.splitlines()), "Left out 1 entry with a secret" in exported.stderr) == (20, True)
    assert "(LiteLLM)" in cli("add", one).stdout
    assert "only reads, removes and restores" in refusal(cli("freeze", "litellm", status=2))
    assert "cannot be imported" in refusal(cli("import", one, "./new", status=2))

    (tmp_path / "papers").mkdir()
    (tmp_path / "papers/notes.txt").write_text("No cache.")
    for command in (("add", "papers"), ("audit", "papers"), ("export", "papers/notes.txt"), ("diff", one, "papers")):
        assert "DSPy, LiteLLM, AG2, LangChain, Inspect AI, promptfoo" in refusal(cli(*command, status=2))


@pytest.mark.slow
def test_serve_offers_the_caches_in_the_usual_places(start_server, tmp_path):
    peers.copy("litellm", tmp_path).rename(tmp_path / ".litellm_cache")
    peers.copy("ag2", tmp_path).rename(tmp_path / ".cache")
    shutil.copy(peers.copy("langchain", tmp_path) / ".langchain.db", tmp_path)
    places = {"DSPY_CACHEDIR": "dspy", "INSPECT_CACHE_DIR": "inspect", "PROMPTFOO_CACHE_PATH": "promptfoo"}
    server = start_server(cwd=tmp_path, env={name: str(peers.copy(each, tmp_path)) for name, each in places.items()})
    page = server.session().words("/")
    for title in ("DSPy", "LiteLLM", "AG2", "LangChain", "Inspect AI", "promptfoo"):
        assert f"a cache of {title}" in server.output
        assert f"a cache of {title}" in page


def test_a_cache_that_cannot_be_read_in_full_is_not_taken_for_a_small_one(cli, serve, tmp_path):
    database = peers.copy("langchain", tmp_path) / ".langchain.db"
    pairs = peers.copy("promptfoo", tmp_path) / "cache.json"
    for path in (database, pairs):
        path.write_bytes(path.read_bytes()[:-4096])
    assert "cannot be read in full" in cli("diff", database, database, status=1).stdout
    assert "nothing to export" in refusal(cli("export", database, status=2))
    exported = cli("export", pairs)
    assert (bool(exported.stdout), "Entries may be missing: cache.json" in exported.stderr) == (True, True)
    one, other = serve(database), serve(pairs)
    assert "comparison is incomplete" in one.web.words(f"/compare?a={one.name}&b={other.name}")


@pytest.mark.slow
def test_add_and_serve_take_an_archive_and_serve_unpacks_it_once(cli, start_server, tmp_path):
    packed = shutil.make_archive(tmp_path / "sent", "gztar", peers.copy("dspy", tmp_path))
    assert "(DSPy)" in cli("add", packed).stdout
    (cache,) = start_server(packed).api().get("/caches").json()["items"]
    assert (cache["name"], cache["entries"], cache["trusted"]) == ("sent", 19, False)


def test_import_does_not_drop_what_only_another_tool_can_hold(cli, tmp_path):
    cli("export", peers.copy("litellm", tmp_path), "-o", "all.jsonl")
    skipped = [each["reason"] for each in json.loads(cli("import", "all.jsonl", "./new", "--json").stdout)["skipped"]]
    assert (skipped.count("empty"), skipped.count("other-tool")) == (1, 4)
