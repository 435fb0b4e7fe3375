"""A local cache before the team's."""

import json
import pickle
import warnings

import httpx
import pytest

from cacheapp import AccessDenied, BadInput, Cache, CacheTransport, CacheWarning
from cacheapp.stores.opener import open_store
from tests.support import running
from tests.support.asks import ASK, CHAT, is_hit
from tests.support.samples import entry_files, key


@pytest.fixture
def layered(empty, tmp_path):
    def make(folder="mine", token=empty.server.admin_token, **options):
        return Cache(tmp_path / folder, remote=f"{empty.server.url}/{empty.name}", token=token, **options)

    return make


def test_a_hit_is_copied_down_and_counted_once(layered, empty, tmp_path):
    empty.api.put(empty.entry(key(1)), json={"text": "Theirs."})
    assert layered(offline=True).get(key(1)).text == "Theirs."
    assert not (tmp_path / "mine").exists()
    with layered() as cache:
        assert [cache.get(key(1)).text for _ in range(3)] == ["Theirs."] * 3
        assert (cache.stats().hits, cache.stats().misses, empty.stats("hits")) == (3, 0, 2)
    (report,) = tmp_path.glob("mine/.cacheapp/usage/*")
    assert json.loads(report.read_text())["hits"] == 2


def test_a_write_goes_to_both_and_the_teams_first_writer_wins(layered, tmp_path):
    def slow():
        pickle.loads(pickle.dumps(layered("other"))).put(key(1), "First.")
        return "Second."

    assert layered().fetch(key(1), slow).text == "First."
    assert [Cache(tmp_path / name).get(key(1)).text for name in ("mine", "other")] == ["First."] * 2


def test_with_the_server_down_it_warns_once_and_a_push_catches_up(cli, empty, tmp_path):
    cache = Cache(tmp_path / "mine", remote="http://127.0.0.1:9/team", token="t")
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", CacheWarning)
        replies = [cache.fetch(key(number % 2), lambda: "Paid.").cached for number in range(4)]
    assert (replies, ["cacheapp push" in str(each.message) for each in told]) == ([False, False, True, True], [True])
    cli("push", "./mine", f"{empty.server.url}/{empty.name}", env={"CACHEAPP_TOKEN": empty.server.admin_token})
    assert len(entry_files(empty.root)) == 2


def test_a_read_token_still_stores_locally_and_a_wrong_one_is_raised(layered, empty):
    cache = layered(token=empty.server.token("read"))
    with pytest.warns(CacheWarning, match="write role"):
        cache.put(key(1), "Mine.")
    assert cache.get(key(1)).text == "Mine."
    with pytest.raises(AccessDenied):
        layered(token="wrong").get(key(3))
    with pytest.raises(BadInput, match="folder"):
        Cache(f"{empty.server.url}/a", remote=f"{empty.server.url}/b", token="t")


@pytest.mark.slow
def test_a_colleagues_run_is_free_and_the_team_has_both_records(empty, provider, tmp_path):
    options = {"env": {"CACHEAPP_TOKEN": empty.server.admin_token}, "remote": [f"{empty.server.url}/{empty.name}"]}
    for folder in ("mine", "yours"):
        with running.command(tmp_path / folder, provider.url, tmp_path, **options) as run:
            assert [run.ask(), run.ask()] == ["Reply 1.", "Reply 2."]
    assert (len(entry_files(tmp_path / "yours")), empty.stats("hits", "misses")) == (2, (2, 2))
    assert [each["hits"] for each in empty.api.get(f"{empty.url}/runs").json()["items"]] == [2, 0]


@pytest.mark.parametrize("keep_prompts", [False, True])
def test_a_new_flag_finds_the_teams_entries_and_a_copy_has_a_request_only_if_those_are_kept(
    provider, tmp_path, keep_prompts
):
    with running.block(tmp_path / "team", provider.url, tmp_path) as inside:
        inside.ask({**ASK, "user": "monday"})
    cache = Cache(tmp_path / "mine", remote=tmp_path / "team")
    with cache.run(ignore="user", keep_prompts=keep_prompts), httpx.Client(transport=CacheTransport(cache)) as client:
        assert is_hit(client.post(provider.url + CHAT, json={**ASK, "user": "tuesday"}))
    assert [entry.has_prompt for entry in open_store(tmp_path / "mine").entries()] == [keep_prompts]
