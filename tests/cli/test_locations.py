"""Every command takes every kind of location, and none mistakes one kind for another."""

import json
import os
import re
import shutil

import pytest

from tests.support import samples
from tests.support.programs import refusal, without_root_powers
from tests.support.samples import about

COMMANDS = [("import", "clean"), ("diff", "clean"), ("freeze",), ("export",), ("clear", "--yes"), ("stats",)]


@pytest.mark.parametrize(
    ("location", "cause"),
    [("http://127.0.0.1:9/team", "127.0.0.1:9"), ("s3x://b/c", "s3x://"), ("host:9/a", "http://")],
)
@pytest.mark.slow
def test_a_url_is_never_a_folder(cli, clean, tmp_path, location, cause):
    for command in COMMANDS:
        assert cause in refusal(cli(*command, location, env={"CACHEAPP_TOKEN": "t"}, status=2))
    assert {path.name for path in tmp_path.iterdir()} - {"home"} == {"clean"}


@pytest.mark.slow
def test_a_url_is_a_servers_cache(cli, clean, empty):
    def call(*arguments):
        return cli(*arguments, f"{empty.server.url}/{empty.name}", env={"CACHEAPP_TOKEN": empty.server.admin_token})

    copied = json.loads(call("import", "--json", clean).stdout)["copied"]
    assert len(samples.entry_files(empty.root)) == copied > 20
    assert empty.api.get(empty.entry(about("xz")["key"])).json()["stored_by"] == "boss"
    call("clear", "--yes")
    assert samples.entry_files(empty.root) == {}
    call("restore")
    assert call("freeze").stdout.strip() == cli("freeze", empty.root).stdout.strip()
    assert json.loads(call("stats", "--json").stdout)["frozen"] is True


@pytest.mark.slow
def test_a_root_that_has_become_a_link_is_followed(cli, clean):
    cli("add", clean)
    moved = clean.rename(clean.with_name("moved"))
    clean.symlink_to(moved)
    assert len(cli("export", "clean").stdout.splitlines()) == 25
    assert "Purged 25 entries" in cli("clear", "clean", "--purge", "--yes").stdout
    assert list(moved.glob("*/*.rds")) == []


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["gone", "unreadable"])
def test_no_command_succeeds_on_a_cache_that_it_cannot_list(cli, clean, fault):
    cli("add", clean, "--name", "team")
    prefix = without_root_powers() if fault == "unreadable" else ()
    shutil.rmtree(clean) if fault == "gone" else clean.chmod(0)
    cause = "is not there" if fault == "gone" else "(?i)permission"
    for command in (["export"], ["clear", "--purge", "--yes"], ["freeze"], ["prune", "--max-size", "1MB"], ["trash"]):
        assert re.search(cause, refusal(cli(*command, "team", prefix=prefix, status=2)))


@pytest.mark.slow
def test_a_path_needs_no_database_and_no_secret_key(cli, clean, tmp_path):
    local = {"CACHEAPP_DATABASE_URL": ""}
    for command in (["freeze"], ["unfreeze"], ["prune", "--older-than", "1d"], ["restore"], ["stats"], ["export"]):
        cli(*command, "./clean", env=local)
    cli("import", "./clean", "./copy", env=local)
    # An import remembers what it has compared, as a push does.
    assert os.listdir(tmp_path / "home") == ["sync"]
