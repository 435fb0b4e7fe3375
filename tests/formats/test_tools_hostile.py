"""Other tools' caches, as a stranger might send them or as their tool leaves them in mid-write."""

import json
import pickle
import shutil
import sqlite3
from contextlib import closing
from pathlib import PurePosixPath, PureWindowsPath

import diskcache
import pytest

from cacheapp.core import secrets
from cacheapp.core.errors import BadInput
from cacheapp.formats import sqlite
from cacheapp.stores import discovery
from tests.support import peers
from tests.support.samples import SECRET, key, plant, snapshot


def readable(path):
    return sum(each.entry is not None for each in peers.inspected(path))


@pytest.mark.parametrize("sample", ["dspy", "dspy-legacy", "litellm", "ag2", "inspect-legacy", "inspect"])
def test_a_planted_pickle_is_named_and_not_run(sample, tmp_path):
    path, planted = peers.copy(sample, tmp_path), pickle.dumps(peers.Touch(tmp_path / "ran"))
    if sample.startswith("inspect"):
        (path / "generate" / ("f" * 32)).write_bytes(planted)
    else:
        peers.plant_row(next(path.rglob("cache.db")), planted)
    (message,) = peers.messages(path, "code")
    assert "io.open" in message
    assert (readable(path), (tmp_path / "ran").exists()) == (len(peers.expected(sample)), False)


def test_a_key_is_a_pickle_too_and_so_is_any_file_of_inspect(tmp_path):
    ag2, inspect = peers.copy("ag2", tmp_path), peers.copy("inspect", tmp_path)
    planted = pickle.dumps(peers.Touch(tmp_path / "ran"))
    peers.plant_row(ag2 / "41/cache.db", peers.chat("Fine."), pickled_key=planted)
    (inspect / "generate/notes.txt").write_bytes(planted)
    assert [len(peers.messages(path, "code")) for path in (ag2, inspect)] == [1, 1]


@pytest.mark.parametrize(
    ("planted", "named"),
    [
        (
            {"lc": 1, "type": "constructor", "id": ["langchain", "llms", "openai", "OpenAI"], "kwargs": {}},
            "llms.openai",
        ),
        ({"lc": 1, "type": "secret", "id": ["AWS_SECRET"]}, "AWS_SECRET"),
    ],
)
def test_an_unexpected_object_in_a_langchain_record_is_code(tmp_path, planted, named):
    path = peers.copy("langchain", tmp_path)
    record = {"lc": 1, "type": "constructor", "id": ["langchain", "schema", "output", "Generation"]}
    response = json.dumps({**record, "kwargs": {"text": "Hi", "generation_info": {"deep": [planted]}}})
    peers.sql(path / ".langchain.db", "INSERT INTO full_llm_cache VALUES ('p', 'l', 0, ?)", response)
    (message,) = peers.messages(path, "code")
    assert named in message


@pytest.mark.parametrize(
    ("sample", "database", "table", "columns"),
    [("litellm", "cache.db", "Cache", "key, raw"), ("langchain", ".langchain.db", "full_llm_cache", "prompt, llm")],
)
def test_an_endless_view_in_place_of_the_table_is_not_read(tmp_path, sample, database, table, columns):
    path = peers.copy(sample, tmp_path)
    peers.sql(path / database, f"DROP TABLE {table}")
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i, i FROM n WHERE i < 0"
    peers.sql(path / database, f"CREATE VIEW {table}({columns}) AS {endless}")
    assert [finding.code for finding in peers.audit(path).findings] == ["uninspectable"]


@pytest.mark.parametrize("filename", ["../outside.val", "{outside}", f"aa/bb/{'c' * 28}.val"])
def test_no_side_file_is_read_from_outside_the_cache(tmp_path, filename):
    path, outside = peers.copy("litellm", tmp_path), tmp_path / "outside.val"
    outside.write_bytes(pickle.dumps(peers.litellm_value("Private.")))
    (tmp_path / "bb").mkdir()
    (tmp_path / "bb" / f"{'c' * 28}.val").write_bytes(outside.read_bytes())
    (path / "aa").symlink_to(tmp_path)
    planted = peers.plant_row(path / "cache.db", None, filename=filename.format(outside=outside))
    (found,) = (each for each in peers.inspected(path) if each.key == planted)
    assert (found.stored.data, found.problems[0][0]) == (None, "symlink" if "aa/" in filename[:3] else "uninspectable")


def test_rows_in_a_live_log_are_seen_and_nothing_is_left_behind(tmp_path):
    path = peers.copy("litellm", tmp_path)
    with diskcache.Cache(path) as writer:
        writer.set(key("live"), peers.litellm_value("Only in the log."))
        before = snapshot(path)
        assert before["cache.db-wal"]
        assert "Only in the log." in [each.entry.reply.text for each in peers.inspected(path)]
        assert snapshot(path) == before
    assert readable(path) == 21
    assert not list(path.glob("cache.db-*"))


@pytest.mark.parametrize(
    ("value", "codes"),
    [
        (b"not a pickle", ["unreadable"]),
        (pickle.dumps(peers.litellm_value("Cut."))[:-9], ["unreadable"]),
        ([1, 2], ["wrong-shape"]),
        ({"left": SECRET}, ["wrong-shape", "secret"]),
        (peers.litellm_value('{"a": '), ["broken-json"]),
        (peers.litellm_value("a\u202eb"), ["hidden-text"]),
        ({**peers.litellm_value("Soon."), "timestamp": 4e9}, ["future-date"]),
    ],
)
def test_one_bad_row_is_its_own_finding(tmp_path, value, codes):
    path = peers.copy("litellm", tmp_path)
    planted = peers.plant_row(path / "cache.db", value)
    report = peers.audit(path)
    assert [finding.code for finding in report.findings if finding.key == planted] == codes
    assert report.contents.entries == 21


def test_one_bad_shard_or_pair_leaves_the_rest(tmp_path):
    dspy, promptfoo = peers.copy("dspy", tmp_path), peers.copy("promptfoo", tmp_path) / "cache.json"
    with closing(sqlite3.connect(dspy / "000/cache.db")) as connection:
        (lost,) = connection.execute("SELECT count(*) FROM Cache").fetchone()
    (dspy / "000/cache.db").write_text("version https://git-lfs.github.com/spec/v1")
    assert (readable(dspy), len(peers.messages(dspy, "unreadable"))) == (19 - lost, 1)

    stored = json.loads(promptfoo.read_text("utf-8"))
    stored["cache"][3][1]["value"] = "{broken"
    promptfoo.write_text(json.dumps(stored, indent=2), "utf-8-sig")
    assert (readable(promptfoo), len(peers.messages(promptfoo, "unreadable"))) == (14, 1)


def test_a_second_entry_under_one_key_is_audited_too(tmp_path):
    path = peers.copy("dspy", tmp_path)
    peers.plant_row(path / "000/cache.db", peers.chat("Fine."))
    peers.plant_row(path / "001/cache.db", peers.Touch(tmp_path / "ran"))
    assert (peers.audit(path).contents.entries, len(peers.messages(path, "code"))) == (21, 1)


def test_a_diskcache_of_no_known_tool_is_an_error_and_never_clean(tmp_path):
    with diskcache.Cache(tmp_path / "other") as other:
        other.set("name", peers.Touch(tmp_path / "ran"))
    with pytest.raises(BadInput, match="DSPy, LiteLLM, AG2, LangChain, Inspect AI, promptfoo"):
        discovery.locate(str(tmp_path / "other"))
    peers.copy("inspect", tmp_path)
    assert peers.audit(tmp_path).verdict == "unsafe"


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("Set-Cookie", ["__cf_bm=Zq7Lm2Vx9Rt4; path=/"], True),
        ("authorization", "Bearer Zq7Lm2Vx9Rt4", True),
        ("x-api-key", "Zq7Lm2Vx9Rt4", True),
        ("X-Gateway-Token", "Zq7Lm2Vx9Rt4", True),
        ("api_key", "**********", False),
        ("api_key", "YOUR_KEY_HERE", False),
        ("authorization", "Bearer ${TOKEN}", False),
        ("x-ratelimit-remaining-tokens", "149999999", False),
        ("eos_token", "end_of_the_text", False),
        ("max_tokens", 512, False),
    ],
)
def test_a_setting_is_a_secret_by_its_name_unless_it_is_masked(name, value, is_secret):
    assert list(secrets.named_fields([{"headers": {name: value}}])) == [name] * is_secret


def test_a_database_on_a_windows_share_gets_a_uri_with_no_host():
    paths = PureWindowsPath(r"\\nas\lab\a b.db"), PureWindowsPath(r"C:\a.db"), PurePosixPath("/a?.db")
    assert list(map(sqlite.uri, paths)) == ["file:////nas/lab/a%20b.db", "file:///C:/a.db", "file:///a%3F.db"]


@pytest.mark.parametrize("sample", ["inspect", "inspect-legacy"])
def test_one_models_folder_from_inspect_is_audited_beside_another_cache(sample, clean, tmp_path):
    alone = peers.audit(clean).contents.entries
    (peers.copy(sample, tmp_path) / "generate" / "openai").rename(clean / "openai")
    inside = sum(path.is_file() for path in (clean / "openai").rglob("*"))
    assert peers.audit(clean).contents.entries == alone + inside > alone


def test_a_folder_in_two_formats_has_no_false_danger(tmp_path):
    plant(root := peers.copy("dspy", tmp_path), key(1), "From R.")
    report = peers.audit(root)
    assert (report.verdict, report.contents.entries) == ("review", 20)


def test_a_loose_inspect_entry_hides_no_cache_below_it(suspect, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    suspect.rename(project / "cache")
    entry = next(peers.copy("inspect", tmp_path).rglob("*.jsonl"))
    entry.rename(project / entry.name)
    assert "code" in {finding.code for finding in peers.audit(project).findings}


@pytest.mark.parametrize("inner", ["harnessr", "langchain", "promptfoo"])
@pytest.mark.parametrize(
    ("outer", "place"), [("inspect", "generate/more"), ("dspy", "003"), ("dspy", "003/more"), ("harnessr", "8a")]
)
@pytest.mark.slow
def test_a_cache_in_the_own_folders_of_another_is_audited(outer, place, inner, clean, suspect, tmp_path):
    root = clean if outer == "harnessr" else peers.copy(outer, tmp_path)
    hidden = suspect if inner == "harnessr" else peers.copy(inner, tmp_path)
    apart = [peers.audit(each) for each in (root, hidden)]
    shutil.copytree(hidden, root / place, dirs_exist_ok=True)
    together = peers.audit(root)
    assert len(together.caches) == 2
    assert together.contents.entries == sum(each.contents.entries for each in apart)
    assert {one.code for one in together.findings} >= {one.code for each in apart for one in each.findings}
