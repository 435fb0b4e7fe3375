"""The records of runs: listed, bounded, audited, purged, published and pruned by."""

import csv
import io
import json
import re
import shlex
import sys
import uuid
import zipfile

import pytest

from cacheapp import Cache
from cacheapp.runs.log import log_of
from cacheapp.stores.opener import open_store
from tests.support import peers, replies, samples
from tests.support.asks import ASK, CHAT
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
    (calls,) = folder.glob("*.jsonl")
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


def test_a_purge_leaves_no_prompt_text_in_a_record(block, provider, root):
    provider.will_send({"error": {}}, status=429)
    provider.will_send({"error": {}}, status=500)
    with block() as inside:
        for body in (saying("zyxpassword", seed=1), saying("zyxpassword"), saying("zyxpassword")):
            inside.ask(body)
    assert any(b"zyxpassword" in data for data in samples.snapshot(root).values())
    open_store(root).remove([inside.report["explanations"][0]["key"]], purge=True)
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
def test_r_loads_a_published_zip_and_a_changed_cache_is_not_published(block, root, cli, tmp_path):
    with block(name="paper") as inside:
        inside.ask()
    cli("export", root, "--run", "paper", "-o", "paper.zip")
    zipfile.ZipFile(tmp_path / "paper.zip").extractall(tmp_path / "unpacked")
    code = "cat(readRDS(list.files(args[1], 'rds$', recursive = TRUE, full.names = TRUE))$result$text)"
    assert run_r(code, tmp_path / "unpacked") == "Reply 1."
    with block(refresh=True) as inside:
        inside.ask()
    assert "1 entry replaced since" in refusal(cli("export", root, "--run", "paper", "-o", "paper.zip", status=2))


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
