"""The records of runs: listed, bounded, audited, purged, published and pruned by."""

import csv
import io
import json
import re
import shlex
import sys
import threading
import time
import uuid
import zipfile

import pytest

from cacheapp import BadInput, Cache
from cacheapp.audit.drift import FrozenList
from cacheapp.runs import upkeep
from cacheapp.runs.log import log_of, on_medium
from cacheapp.runs.pins import keys_to_keep
from cacheapp.stores.opener import open_store
from cacheapp.stores.removal import Purge
from cacheapp.transfer.offers import Skip, run_offers
from cacheapp.transfer.selected import Selected
from tests.support import peers, replies, samples
from tests.support.asks import ASK, CHAT, STREAM
from tests.support.programs import refusal, run_r
from tests.support.samples import SECRET

PROGRAM = f"""
import json, sys, urllib.request, uuid
for _ in range(2):
    body = json.dumps(dict(model="m", user=uuid.uuid4().hex, messages=[dict(role="user", content="Private?")]))
    print(json.load(urllib.request.urlopen(sys.argv[1] + "{CHAT}", body.encode()))["choices"][0]["message"]["content"])
"""


def saying(text, **fields):
    return {**ASK, "messages": [{"role": "user", "content": text}], **fields}


def copy_record(record, target, requests):
    return upkeep.copy_record(record, target, requests=requests, copy_replies=lambda: None)


def latest(store):
    return (log := log_of(store)).read(log.find(None))


@pytest.fixture(params=["folder", "server"])
def elsewhere(request, tmp_path):
    if request.param == "folder":
        return open_store(tmp_path / "elsewhere", "write")
    team = request.getfixturevalue("empty")
    return open_store(team.server.url + team.url, "write", token=team.server.admin_token)


@pytest.mark.slow
def test_runs_are_listed_with_their_cost_and_counted_once(block, provider, root, cli):
    provider.will_send({**replies.chat("Seven."), "model": "gpt-4o-mini"})
    for name in ("first", "again"):
        with block(name=name) as inside:
            inside.ask({**ASK, "model": "gpt-4o-mini"})
    again, first = json.loads(cli("runs", root, "--json").stdout)
    assert (first["name"], first["misses"], again["hits"], again["spent"], first["exit_status"]) == (
        "first",
        1,
        1,
        0,
        0,
    )
    assert first["spent"] == again["saved"] == pytest.approx((11 * 0.15 + 7 * 0.6) / 1e6)
    assert [json.loads(cli("stats", root, "--json").stdout)[name] for name in ("hits", "misses")] == [1, 1]
    assert "no run with the id or name" in refusal(cli("why", root, "third", status=2))


def test_a_strangers_record_is_read_as_far_as_it_can_be_and_audited(block, root):
    with block() as inside:
        inside.ask()
    folder = root / ".cacheapp/runs"
    (calls,) = folder.glob("*-??????.jsonl")
    bad = ["[" * 100_000, '{"key": "../../x", "outcome": "hit", "time": "2026-01-01"}', json.dumps({"note": SECRET})]
    calls.write_text(calls.read_text() + "\n".join(bad))
    (folder / "broken.json").write_text('{"started": "never"}')
    log = log_of(open_store(root))
    record = log.read(log.find(None))
    assert (len(log.headers()), len(record.calls), record.unread) == (1, 1, 3)
    assert [(each.code, each.path.rpartition(".")[2]) for each in peers.audit(root).findings] == [
        ("secret", "jsonl"),
        ("stray-file", "json"),
    ]


@pytest.mark.parametrize("lines", [0, 2])
def test_a_record_that_lacks_calls_is_not_pruned_by_or_published_and_nor_is_its_copy(root, elsewhere, lines):
    with (cache := Cache(root)).run():
        for number in range(5):
            cache.fetch(samples.key(number), lambda: "Paid for.")
    (calls,) = root.glob(".cacheapp/runs/*-??????.jsonl")
    calls.write_bytes(b"".join(calls.read_bytes().splitlines(keepends=True)[:lines]))
    copy_record(latest(store := open_store(root)), elsewhere, requests=True)
    for record in (latest(store), latest(elsewhere)):
        assert record.unread == 5 - lines
        with pytest.raises(BadInput, match="is damaged"):
            keys_to_keep([record])
        with pytest.raises(BadInput, match="is damaged"):
            Selected.of_run(store, record)


def test_calls_that_the_clock_cannot_tell_apart_are_all_recorded(root, monkeypatch):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    with (cache := Cache(root)).run():
        for _ in range(3):
            cache.fetch(samples.key(1), lambda: "Paid for.")
    assert [call.outcome for call in latest(open_store(root)).require_whole().calls] == ["miss", "hit", "hit"]


def test_only_the_last_line_of_a_run_that_has_not_ended_may_be_half_written(root):
    with (cache := Cache(root)).run():
        cache.fetch(samples.key(1), lambda: "Paid for.")
        (calls,) = root.glob(".cacheapp/runs/*-??????.jsonl")
        calls.write_bytes(calls.read_bytes() + b'{"time": "20')
        assert keys_to_keep([latest(open_store(root))]) == {samples.key(1)}
        cache.fetch(samples.key(2), lambda: "Paid for.")
        assert latest(open_store(root)).unread == 1


def test_a_run_that_is_copied_as_it_goes_has_each_call_once(root, elsewhere):
    with (cache := Cache(root)).run():
        for count, numbers in ((3, range(3)), (5, range(3, 5)), (6, [5])):
            for number in numbers:
                cache.fetch(samples.key(number), lambda: "Paid for.")
            copied = [copy_record(latest(open_store(root)), elsewhere, requests=True) for _ in range(2)]
            assert (copied, log_of(elsewhere).find(None).totals.calls) == ([True, False], count)
    assert copy_record(latest(open_store(root)), elsewhere, requests=True)
    assert (latest(elsewhere).header.state, len(keys_to_keep([latest(elsewhere)]))) == ("ended", 6)


def test_records_past_the_limit_are_not_left_behind_silently(root, monkeypatch):
    monkeypatch.setattr(on_medium, "MAX_RUNS", 2)
    for _ in range(3):
        with (cache := Cache(root)).run():
            cache.fetch(samples.key(1), lambda: "Paid for.")
    store = open_store(root)
    (skip,) = (each for each in run_offers(store, FrozenList(store)) if isinstance(each, Skip))
    assert skip.message == "Of 3 records of runs, only the newest 2 are read."


def test_a_stream_with_bytes_after_its_end_marker_can_be_published(block, provider, root):
    provider.will_send([*replies.chat_events("Seven."), late := threading.Event(), b"\n"])
    with block() as inside, inside.client.stream("POST", CHAT, json=STREAM) as response:
        for chunk in response.iter_bytes():
            if b"[DONE]" in chunk:
                time.sleep(0.01)  # A record's times are exact to a millisecond.
                late.set()
    (entry,) = (store := open_store(root)).entries()
    assert (entry.reply.raw.body[-3:], Selected.of_run(store, latest(store)).keys) == ("\n\n\n", [entry.key])


@pytest.mark.slow
def test_what_a_run_was_served_from_the_fallback_is_published_and_pushed(root, cli, tmp_path):
    samples.plant(tmp_path / "older", samples.key(1))
    with (cache := Cache(root, fallback=tmp_path / "older")).run("paper"):
        for number in (1, 2):
            cache.fetch(samples.key(number), lambda: "Paid for.")
    cli("add", root, "--name", "named", "--fallback", tmp_path / "older")
    for reference in ("named", root):
        assert "Wrote 2 entries" in cli("export", reference, "--run", "paper", "-o", "paper.zip").stdout
    assert "Pushed 2 entries" in cli("push", root, tmp_path / "team", "--run", "paper").stdout


def test_a_purge_leaves_no_prompt_text_in_a_record(block, provider, root):
    provider.will_send({"error": {}}, status=429)
    provider.will_send({"error": {}}, status=500)
    with block() as inside:
        for body in (saying("zyxpassword", seed=1), saying("zyxpassword"), saying("zyxpassword")):
            inside.ask(body)
    assert any(b"zyxpassword" in data for data in samples.snapshot(root).values())
    removal = open_store(root).remove([inside.report["explanations"][0]["key"]], purge=Purge())
    assert "Also deleted the requests" in removal.describe()
    assert not any(b"zyxpassword" in data for data in samples.snapshot(root).values())


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--no-prompts"]])
def test_a_published_run_audits_and_replays_elsewhere_with_no_key(cli, provider, tmp_path, options):
    (tmp_path / "eval.py").write_text(PROGRAM)
    program = [sys.executable, "eval.py", provider.url]
    first = cli("run", *program)
    cli("run", "--name", "paper", "--ignore", "user", *program)
    Cache(tmp_path / "llm-cache").put(samples.key("other"), "Not the run's.")
    printed = cli("export", "llm-cache", "--run", "paper", "-o", "paper.zip", *options).stdout
    check, replay = (shlex.split(line)[1:] for line in re.findall(r"it: (.*)", printed))
    (tmp_path / "llm-cache").rename(tmp_path / "elsewhere")
    cli(*check)
    assert (cli(*replay).stdout, len(provider.calls)) == (first.stdout, 2)
    lines = cli("export", "paper.zip").stdout
    assert (len(lines.splitlines()), "Private?" in lines) == (2, not options)
    assert [each["name"] for each in json.loads(cli("runs", "paper.zip", "--json").stdout)] == ["paper"]


@pytest.mark.slow
def test_r_loads_a_published_zip(block, root, cli, tmp_path):
    with block(name="paper") as inside:
        inside.ask()
    cli("export", root, "--run", "paper", "-o", "paper.zip")
    zipfile.ZipFile(tmp_path / "paper.zip").extractall(tmp_path / "unpacked")
    code = "cat(readRDS(list.files(args[1], 'rds$', recursive = TRUE, full.names = TRUE))$result$text)"
    assert run_r(code, tmp_path / "unpacked") == "Reply 1."


@pytest.mark.slow
def test_an_export_takes_the_lists_filters_and_carries_reasoning_tool_calls_and_parameters(block, provider, root, cli):
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    provider.will_send(replies.chat(None, "tool_calls", tool_calls=[call], reasoning="Hmm."))
    with block() as inside:
        inside.ask(saying("Où est le zèbre ?", temperature=0.5))
        inside.ask()
    (line,) = map(json.loads, cli("export", root, "--search", "zebre", "--in", "prompt").stdout.splitlines())
    assert (line["reasoning"], line["tool_calls"]) == ("Hmm.", [{"name": "f", "arguments": "{}"}])
    (row,) = csv.DictReader(io.StringIO(cli("export", root, "--format=csv", "--finish-reason=tool_calls").stdout))
    assert json.loads(row["parameters"]) == line["parameters"] == {"model": "m", "temperature": 0.5}
    assert (row["reasoning"], "zèbre" in row["prompt"], cli("export", root, "--search", "zebre").stdout) == (
        "Hmm.",
        True,
        "",
    )


def test_prune_keeps_what_the_named_runs_used(block, root, cli):
    for name in "abc":
        with block(name=name) as inside:
            inside.ask(saying(uuid.uuid4().hex))
    assert "Moved 1 entry" in cli("prune", root, "--keep-run", "a", "c").stdout
    assert sorted(entry.reply.text for entry in open_store(root).entries()) == ["Reply 1.", "Reply 3."]
