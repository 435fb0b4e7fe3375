"""Push and pull, between a folder and a server's cache, a bucket or another folder."""

import json
import os
import subprocess

import pytest

from cacheapp import Cache
from cacheapp.stores.opener import open_store
from tests.support import running, samples, services
from tests.support.link import Link
from tests.support.programs import CACHEAPP, eventually, refusal
from tests.support.replies import chat
from tests.support.samples import SECRET, entry_files, key, plant


@pytest.fixture
def team(serve, tmp_path):
    served = serve(tmp_path / "team", keep_prompts="on")
    served.location = f"{served.server.url}/{served.name}"
    return served


@pytest.fixture
def sync(cli, server):
    def call(*arguments, token=server.admin_token, status=0):
        done = cli(*arguments, "--json", env={"CACHEAPP_TOKEN": token}, status=status)
        if status == 2:
            return refusal(done)
        told = json.loads(done.stdout)
        return told["copied"], told["already_there"], sorted(skip["reason"] for skip in told["skipped"])

    return call


@pytest.fixture
def mine(tmp_path):
    for number in range(5):
        plant(tmp_path / "mine", key(number), f"Réponse {number}.")
    return tmp_path / "mine"


@pytest.fixture(params=["server", "folder", "bucket"])
def remote(request, tmp_path):
    if request.param == "server":
        return request.getfixturevalue("team").location
    return services.new_prefix() if request.param == "bucket" else str(tmp_path / "shared")


@pytest.mark.slow
def test_only_what_is_missing_travels_and_a_conflict_is_listed_every_time(sync, mine, remote, server, tmp_path):
    plant(mine, key("leak"), SECRET)
    assert sync("push", mine, remote, "--dry-run") == sync("push", mine, remote) == (5, 0, ["secret"])
    plant(mine, key(0), "Another reply.")
    plant(mine, key(5))
    assert sync("push", mine, remote) == (1, 4, ["conflict", "secret"])
    assert sync("push", mine, remote) == (0, 5, ["conflict", "secret"])
    assert sync("pull", remote, "copy") == (6, 0, [])
    assert Cache(tmp_path / "copy").get(key(0)).text == "Réponse 0."


@pytest.mark.slow
def test_a_push_is_checked_logged_and_credited_like_any_write(sync, team, mine):
    plant(mine, "0123456789abcdef")
    plant(mine, key("asked"), prompt="A private question")
    team.api.patch(team.url, json={"keep_prompts": False})
    reader, writer = team.server.token("read"), team.server.token("write", name="pusher")
    assert "write role" in sync("push", mine, team.location, token=reader, status=2)
    assert sync("push", mine, team.location, token=writer) == (6, 0, ["bad-key"])
    assert {(each["stored_by"], each["prompt"]) for each in team.listed()} == {("pusher", None)}
    assert f"pusher pushed {team.name} 6 entries" in team.web.words("/log", params={"cache": team.name})
    team.api.patch(team.url, json={"frozen": True})
    assert "frozen" in sync("push", mine, team.location, status=2)


@pytest.mark.slow
def test_the_server_trusts_no_clients_checks(team, suspect):
    for number in range(3):
        plant(suspect, key(number))
    files = {path.stem: path.read_bytes() for path in suspect.glob("*/*.rds") if path.stem[:2] == path.parent.name}
    body = b"".join(
        json.dumps({"key": name, "size": len(data)}).encode() + b"\n" + data for name, data in files.items()
    )
    told = team.api.post(f"{team.url}/files", content=body).json()
    assert {"code", "key-mismatch", "secret", "truncated"} <= {each["reason"] for each in told["refused"]}
    assert len(told["stored"]) >= 3
    assert team.api.get(f"{team.url}/audit").json()["verdict"] == "clean"
    assert team.api.post(f"{team.url}/files", content=body[:-1]).status_code == 422
    assert team.api.post(f"{team.url}/files/fetch", json={"keys": ["../secret-key"]}).status_code == 422


@pytest.mark.slow
def test_a_reader_pulls_the_same_bytes_and_counts_no_hit(sync, cli, team, mine, tmp_path):
    sync("push", mine, team.location)
    digest, reader = team.api.patch(team.url, json={"frozen": True}).json()["digest"], team.server.token("read")
    assert "nothing was copied" in sync("pull", team.location, "copy", "--expect", "0" * 64, token=reader, status=2)
    assert not (tmp_path / "copy").exists()
    assert sync("pull", team.location, "copy", "--expect", digest, token=reader) == (5, 0, [])
    assert entry_files(tmp_path / "copy") == entry_files(team.root)
    assert team.stats("hits", "misses") == (0, 0)
    plant(team.root, key("late"))
    assert sync("pull", team.location, "copy") == (0, 5, ["drift"])


def test_a_removal_by_the_team_is_not_undone_by_a_push_and_a_mirror_follows_it(sync, team, mine):
    sync("push", mine, team.location)
    team.api.delete(team.entry(key(1)))
    team.api.put(team.entry(key(2)), params={"replace": "true"}, json={"text": "Corrected."})
    plant(mine, key("new"))
    assert sync("push", mine, team.location) == (1, 3, ["conflict", "removed"])
    assert sync("pull", team.location, mine, "--mirror") == (1, 4, [])
    assert (Cache(mine).get(key(1)), Cache(mine).get(key(2)).text) == (None, "Corrected.")
    assert open_store(mine).trash.count() == 2


@pytest.mark.slow
def test_a_run_travels_with_its_record_and_what_it_kept_as_seen(sync, team, mine, provider, tmp_path):
    provider.will_send(chat("Sev", finish="length"))
    with running.block(mine, provider.url, tmp_path, name="final") as run:
        run.ask()
    assert sync("push", mine, team.location, "--run", "final") == (1, 0, [])
    assert sync("pull", team.location, "copy", "--run", "final") == (1, 0, [])
    assert team.api.get(f"{team.url}/runs/final").json()["calls"] == 1
    assert len(list(tmp_path.glob("copy/.cacheapp/runs/*.json"))) == 1
    with running.block(tmp_path / "copy", provider.url, tmp_path, offline=True) as run:
        assert run.ask() == "Sev"


def test_a_dropped_link_is_waited_for_and_a_second_push_reads_no_file(sync, team, mine):
    with Link(team.server.url, drops=(4, 6)) as link:
        assert sum(sync("push", mine, f"{link.url}/{team.name}")[:2]) == len(entry_files(team.root)) == 5
        link.requests.clear()
        link.drops = ()
        assert sync("push", mine, f"{link.url}/{team.name}") == (0, 5, [])
    assert [each.rpartition("/")[2] for each in link.requests if each.startswith("POST")] == ["stamps"]


@pytest.mark.slow
def test_a_push_that_was_killed_resumes(sync, team, tmp_path):
    for number in range(1500):
        plant(tmp_path / "many", key(number))
    env = os.environ | {"CACHEAPP_TOKEN": team.server.admin_token}
    with Link(team.server.url, latency=0.2) as link:
        process = subprocess.Popen([*CACHEAPP, "push", tmp_path / "many", f"{link.url}/{team.name}"], env=env)
        eventually(lambda: next(team.root.glob("*/*.rds"), None))
        process.kill()
        process.wait()
    copied, there, skipped = sync("push", tmp_path / "many", team.location)
    assert (copied + there, copied > 0, there > 0, skipped) == (1500, True, True, [])


@pytest.mark.parametrize("format", ["jsonl", "zip"])
@pytest.mark.slow
def test_rest_exports_and_imports(served, empty, format):
    exported = served.api.get(f"{served.url}/export", params={"format": format, "key_kind": "legacy"}).content
    told = empty.api.post(f"{empty.url}/import", content=iter([exported[:9], exported[9:]])).json()
    assert (told["copied"], told["skipped"], len(samples.entry_files(empty.root))) == (3, [], 3)
    assert served.api.get(f"{served.url}/export", params={"modle": "x"}).status_code == 422
    writer = empty.server.api(empty.server.token("write"))
    assert writer.post(f"{empty.url}/import", content=exported).status_code == 403


@pytest.mark.parametrize("verb", ["push", "import"])
@pytest.mark.slow
def test_a_second_copy_brings_the_prompts_that_the_first_left_out(cli, team, tmp_path, verb):
    plant(tmp_path / "mine", key(1), prompt="A private question")
    target, env = team.location, {"CACHEAPP_TOKEN": team.server.admin_token}
    team.api.patch(team.url, json={"keep_prompts": False})
    assert "The prompts of 1 were left out" in cli(verb, "./mine", target, env=env).stdout
    team.api.patch(team.url, json={"keep_prompts": True})
    assert "Added the prompts of 1" in cli(verb, "./mine", target, env=env).stdout
    assert [each["prompt"] for each in team.listed()] == ["A private question"]
