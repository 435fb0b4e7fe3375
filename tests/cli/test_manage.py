import json
import sys
import time

import pytest

from cacheapp import Cache
from tests.support import samples
from tests.support.programs import refusal, without_root_powers
from tests.support.samples import about, key, plant

DAY = 86400


def stats(cli, cache):
    return json.loads(cli("stats", cache, "--json").stdout)


@pytest.mark.slow
def test_add_list_index_and_remove(cli, clean):
    before = samples.snapshot(clean)
    cli("add", clean, "--name", "mine")
    assert cli("list").stdout.splitlines()[1].split()[:4] == ["mine", "harnessr", "open", "25"]
    assert cli("index").stdout == "mine: 25 entries, 25 updated\n"
    plant(clean, about("xz")["key"], "Changed.")
    assert cli("index", "mine").stdout == "mine: 25 entries, 1 updated\n"
    cli("remove", "mine")
    assert json.loads(cli("list", "--json").stdout) == []
    assert samples.snapshot(clean).keys() == before.keys()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs links")
def test_paths_as_people_write_them_name_one_cache(cli, tmp_path):
    root = samples.copy("clean", tmp_path / "mes données")
    (tmp_path / "shortcut").symlink_to(root)
    for path in ("~/mes données/", "shortcut", "./mes données/../mes données"):
        assert cli("add", path, env={"HOME": str(tmp_path)}).stdout == f"Registered mes-donnees: {root}\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["add", " "], "blank"),
        (["serve", "", "--port", "0"], "blank"),
        (["add", "clean/" + about("xz")["path"]], "is a file"),
        (["serve", "clean/8a", "--port", "0"], "one shard of a cache"),
        (["add", "nowhere"], "no folder"),
        (["add", "clean", "--name", "a/b"], "cannot name a cache"),
        (["stats", "nothing"], "no cache named"),
        (["audit", "nothing"], "no cache named"),
        (["delete", "clean", "xyz"], "Bad key"),
        (["delete", "clean", key(1)], "holds no entry"),
        (["prune", "clean"], "what to go by"),
        (["prune", "clean", "--older-than", "3m"], "not a time"),
        (["restore", "clean"], "trash is empty"),
        (["token", "create", "x", "--role", "root"], "--role"),
        (["token", "revoke", "x"], "no token named"),
    ],
    ids=lambda value: " ".join(value)[:30] if isinstance(value, list) else "",
)
@pytest.mark.slow
def test_bad_input_gets_one_line_and_loses_nothing(cli, clean, arguments, cause):
    before = samples.entry_files(clean)
    assert cause in refusal(cli(*arguments, status=2))
    assert samples.entry_files(clean) == before


@pytest.mark.slow
def test_no_permission(cli, clean):
    prefix = without_root_powers()
    clean.chmod(0o555)
    assert "no permission" in refusal(cli("freeze", clean, prefix=prefix, status=2))
    clean.chmod(0)
    assert "no permission" in refusal(cli("add", clean, prefix=prefix, status=2))
    clean.chmod(0o755)


@pytest.mark.slow
def test_clear_asks_first_and_restore_undoes_it(cli, clean):
    before = samples.entry_files(clean)
    assert "25 entries will go" in cli("clear", clean, input="n\n", status=1).stderr
    assert "--yes" in cli("clear", clean, status=2).stderr
    assert samples.entry_files(clean) == before
    assert "Moved 25 entries" in cli("clear", clean, input="y\n").stdout
    assert cli("trash", clean).stdout.split()[-1] == "25"
    assert cli("restore", clean).stdout == "Restored 25 entries.\n"
    assert samples.entry_files(clean) == before


@pytest.mark.slow
def test_freeze_prints_the_digest_and_blocks_changes_until_unfreeze(cli, clean):
    digest = cli("freeze", clean).stdout.strip()
    assert digest in cli("stats", clean).stdout
    assert "frozen" in refusal(cli("clear", clean, "--yes", status=2))
    cli("unfreeze", clean)
    assert "legacy entry for the same request may answer" in cli("delete", clean, about("xz")["key"]).stdout


@pytest.mark.slow
def test_delete_all_that_match(cli, clean):
    cli("add", clean)
    assert "Moved 4 entries" in cli("delete", "clean", "--search", "saved", "--yes").stdout
    assert "Deleted 4 entries" in cli("trash", "clean", "--empty", "--yes").stdout


@pytest.mark.slow
def test_prune_by_age_and_size_with_a_dry_run(cli, tmp_path):
    root = tmp_path / "c"
    for days in (1, 5, 10, 50):
        plant(root, key(days), created=time.time() - days * DAY)
    assert set(cli("prune", root, "--older-than", "1w", "--dry-run").stdout.split()[:2]) == {key(10), key(50)}
    assert len(samples.entry_files(root)) == 4
    cli("prune", root, "--older-than", "30d")
    cli("prune", root, "--max-size", f"{samples.path_of(root, key(1)).stat().st_size + 10}B")
    assert [path.stem for path in root.glob("??/*.rds")] == [key(1)]


@pytest.mark.slow
def test_stats_of_a_path_add_up_its_usage_reports_since_the_last_clear(cli, clean):
    assert "not recorded" in cli("stats", clean).stdout
    with Cache(clean) as cache:
        cache.get(about("current shape")["key"])
        cache.get(key(1))
    assert stats(cli, clean)["hit_rate"] == 0.5
    assert "gpt-4o-mini: 30 tokens" in cli("stats", clean).stdout
    cli("clear", clean, "--yes")
    cache.get(key(1))
    cache.close()
    cli("add", clean)
    assert [stats(cli, "clean")[name] for name in ("hits", "misses")] == [0, 1]


@pytest.mark.slow
def test_a_name_that_is_also_another_folder_is_refused(cli, clean, suspect):
    cli("add", suspect, "--name", "clean")
    assert "names both" in refusal(cli("clear", "clean", "--yes", status=2))


@pytest.mark.slow
def test_tokens_are_printed_once_and_stored_hashed(cli, clean, tmp_path):
    cli("add", clean)
    (token,) = cli("token", "create", "ci", "--role", "write", "--cache", "clean").stdout.split()
    assert cli("token", "list").stdout.splitlines()[1].split()[:3] == ["ci", "write", "clean"]
    assert not any(token.encode() in data for data in samples.snapshot(tmp_path / "home").values())
    assert "already a token" in refusal(cli("token", "create", "ci", status=2))
