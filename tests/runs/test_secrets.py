"""No secret reaches the disk with a request, and a reply that holds one does not leave its cache."""

import gzip
import json
import re
import zipfile
from dataclasses import replace

import pytest

from cacheapp import Cache, CacheWarning
from cacheapp.core.errors import BadInput
from cacheapp.stores.directory import DirectoryStore
from tests.support import experiment, replies, running
from tests.support.asks import ASK, CHAT
from tests.support.experiment import asking, command

HUSH, OWN_KEY = "q7Zk2Lm9Xv4Rt8Bn3Wc6Yh1D", "Tn5Gb8Qs1Fj6Pd3Kx9Mw2Vr7Ha4Cz0Ly"
IN_A_PROMPT = [
    f"sk-proj-{HUSH * 2}",
    OWN_KEY,
    f"postgres://app:{HUSH}@db.lab.edu/db",
    f"https://lab.blob.core.windows.net/a.png?sig={HUSH}",
    f"DB_PASSWORD={HUSH}",
]


@pytest.fixture(autouse=True)
def _own_key(monkeypatch):
    monkeypatch.setenv("MISTRAL_API_KEY", OWN_KEY)


def leaks(*places):
    """The files that hold a secret, in folders and zips."""
    found = {}
    for place in places:
        if place.suffix == ".zip":
            with zipfile.ZipFile(place) as archive:
                found |= {name: archive.read(name) for name in archive.namelist()}
        else:
            found |= {str(path): path.read_bytes() for path in [place, *place.rglob("*")] if path.is_file()}
    plain = {name: gzip.decompress(data) if name.endswith(".rds") else data for name, data in found.items()}
    return [name for name, data in plain.items() if HUSH.encode() in data or OWN_KEY.encode() in data]


def test_a_requests_secrets_are_blanked_and_it_still_replays(run, provider, root, tmp_path):
    def program(inside):
        got = [inside.ask(asking(f"Use {each} here.")) for each in IN_A_PROMPT]
        return [*got, inside.ask(path=f"{CHAT}?code={HUSH}"), inside.ask({**ASK, "key": HUSH})]

    with run(name="first") as first:
        paid = program(first)
    assert (leaks(root), HUSH.encode() in provider.calls[0].body) == ([], True)
    command("export", root, "--run", "first", "-o", paper := tmp_path / "paper.zip")
    command("audit", paper)
    with run(offline=True) as replay:
        assert (program(replay), leaks(paper)) == (paid, [])


def test_a_secret_in_a_batch_or_in_a_header_is_not_kept(run, provider, root):
    params = {**ASK, "mcp_servers": [{"authorization_token": f"7|{HUSH}"}]}
    provider.will_send({"id": "msgbatch_1", "type": "message_batch", "processing_status": "in_progress"})
    with run() as inside:
        inside.client.post("/v1/messages/batches", json={"requests": [{"custom_id": "a", "params": params}]})
        inside.ask(headers={"x-provider-config": json.dumps({"api_key": HUSH}), "user-agent": f"lab/{OWN_KEY}"})
    assert (len(list(root.glob("??/*.rds"))), leaks(root)) == (2, [])


def test_a_cause_quotes_no_private_prompt_in_a_report_or_in_a_pushed_run(run, root, tmp_path):
    def ask(guest, **flags):
        with run(**flags) as inside:
            inside.ask(asking(f"Write a long and friendly letter of thanks for the lovely dinner to {guest}."))
        return json.dumps(inside.report)

    ask("Ann Private")
    assert "Ann" in ask("NAME", name="public")
    command("push", root, team := tmp_path / "team", "--run=public")
    assert command("why", team, "public").count("`messages[0].content` differs") == 1
    assert not re.search("Ann|Bob", ask("Bob Private", no_prompts=True))


def test_a_prompt_that_differs_only_in_its_secret_misses_and_the_report_does_not_show_that(run, root):
    with run() as first:
        first.ask(asking(f"Use sk-proj-{HUSH * 2}."))
    with run(offline=True) as other:
        assert other.ask(asking(f"Use sk-proj-{HUSH * 3}.")) == other.ask(asking(f"Try {OWN_KEY}.")) == 412
    assert (HUSH in json.dumps(other.report), OWN_KEY in json.dumps(other.report) + other.summary) == (False, False)


@pytest.mark.parametrize("said", [f"It is sk-proj-{HUSH * 2}.", f"It is {OWN_KEY}.", "the tool's token"])
def test_a_reply_with_a_secret_replays_here_and_takes_no_way_out(provider, root, tmp_path, monkeypatch, said):
    asked, team = {**ASK, "tools": [{"type": "mcp", "authorization": HUSH}]}, tmp_path / "team"
    provider.will_send({**replies.chat(said), "echo": [HUSH] * ("tool" in said)})
    with pytest.warns(CacheWarning, match="stays in the local cache"):
        experiment.run(root, provider.url, [asked, "Another"], "leaky", remote=team)
    assert experiment.run(root, provider.url, [asked, "Another"], replay="leaky")[1][0] == said
    monkeypatch.delenv("MISTRAL_API_KEY")
    assert "secret" in command("audit", root, status=1)
    assert "1 secret" in command("push", root, team)
    for name in ("all.jsonl", "all.csv", "all.zip"):
        assert "Left out 1 entry with a secret" in command("export", root, "-o", tmp_path / name)
    for options in (["-o", tmp_path / "run.zip"], ["-o", tmp_path / "run.jsonl"], ["--calls"]):
        with pytest.raises(BadInput, match="nothing is exported"):
            command("export", root, "--run", "leaky", *options)
    command("freeze", root)
    with pytest.raises(BadInput, match="nothing is exported"):
        command("export", root, "-o", tmp_path / "frozen.zip")
    assert leaks(team, *tmp_path.glob("*.*")) == []
    command("export", root, "--run", "leaky", "--allow-secrets", "-o", allowed := tmp_path / "allowed.zip")
    assert len(leaks(allowed)) == 1


def test_what_was_stored_unblanked_is_blanked_on_its_way_out(provider, root, tmp_path):
    run_id, paid = experiment.run(root, provider.url, ["Hello"], "old")
    store, header = DirectoryStore(str(root)), root / f".cacheapp/runs/{run_id}.json"
    (entry,) = store.entries()
    request = replace(entry.request, body=json.dumps({**entry.request.fields(), "key": HUSH}))
    store.put(replace(entry, request=request), replace=True)
    header.write_text(json.dumps({**json.loads(header.read_text()), "command": ["eval", "--db-pass", HUSH]}))
    command("export", root, "--run", "old", "-o", one := tmp_path / "run.zip")
    command("export", root, "-o", whole := tmp_path / "all.zip")
    command("push", root, team := tmp_path / "team")
    assert (leaks(one, whole, team), experiment.run(one, provider.url, ["Hello"], replay="old")[1]) == ([], paid)
    command("freeze", root)
    for options, place in (([], entry.key), (["--no-prompts"], run_id)):
        with pytest.raises(BadInput, match=f"{place}.* holds a secret"):
            command("export", root, *options, "-o", tmp_path / "frozen.zip")
    command("export", root, "--allow-secrets", "-o", tmp_path / "frozen.zip")


def test_a_secret_in_a_path_or_a_tests_name_is_not_kept_nor_a_long_parameter_recorded(provider, root):
    def ask(secret):
        with Cache(root) as cache, cache.run():
            scope = {"Cacheapp-Scope": f"test_it[{secret}-What is the capital of France?]"}
            return cache.http_client().post(f"{provider.url}/{OWN_KEY}{CHAT}", json=ASK, headers=scope).text

    first, other, again = map(ask, [OWN_KEY, f"sk-proj-{HUSH * 2}", OWN_KEY])
    assert (leaks(root), first == again != other) == ([], True)
    assert not [path for path in (root / ".cacheapp/runs").iterdir() if "France" in path.read_text()]


@pytest.mark.slow
def test_a_run_leaves_no_prompt_where_a_cache_is_set_to_keep_none(cli, provider, root, tmp_path):
    (team := tmp_path / "team").mkdir()
    cli("add", team, "--name=team")
    home = {"CACHEAPP_HOME": str(tmp_path / "home")}
    with running.command(root, provider.url, tmp_path, home, remote=["team"]) as inside:
        provider.will_send({"error": {}}, status=429)
        assert [inside.ask(asking(text)) for text in (f"Read {HUSH}.", "Read the old one.")] == [429, "Reply 2."]
    assert (leaks(team), len(leaks(root))) == ([], 1)
    experiment.run(root, provider.url, [], rules={"keep_prompts": False})
    cli("add", root, "--name=mine")
    with running.command("mine", provider.url, tmp_path, home) as inside:
        inside.ask(asking("Read the zebra one."))
    assert "set to keep no prompts" in inside.summary
    assert not [path for path in (root / ".cacheapp/runs").iterdir() if "zebra" in path.read_text()]


def test_a_function_that_is_cached_keeps_no_secret_of_its_prompt(root):
    ask = Cache(root, keep_prompts=True).wrap(lambda question: "Seven.", id="m")
    assert ([ask(each).cached for each in IN_A_PROMPT * 2].count(True), leaks(root)) == (len(IN_A_PROMPT), [])


def test_publishing_says_when_a_replay_needs_a_secret(provider, root, tmp_path):
    experiment.run(root, provider.url, [f"Try {OWN_KEY}.", "Tea?"], "final")
    assert "1 request held a secret" in command("export", root, "--run", "final", "-o", tmp_path / "run.zip")
