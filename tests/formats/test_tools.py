"""The suite that every other tool's format passes."""

import os
import shutil
import time
from collections import Counter

import pytest

from cacheapp import BadInput, Cache
from cacheapp.audit import inspection
from cacheapp.core.limits import MAX_BYTES
from cacheapp.formats.interface import EntryRef
from cacheapp.formats.registry import FORMATS
from cacheapp.stores import discovery
from cacheapp.stores.opener import open_store
from tests.support import peers
from tests.support.samples import snapshot

NOW, MUCH_LATER = 1_798_300_000, 2_200_000_000
LANGCHAIN_MODELS = ("gpt-3.5-turbo-instruct", "gpt-4o-mini")
OUR_WORDS = {"tool_call": "tool_calls", "max_tokens": "length"}


@pytest.fixture(params=peers.SAMPLES)
def sample(request, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: NOW)
    path = peers.copy(request.param, tmp_path)
    # Inspect's entries are dated by their files, which must agree with the stopped clock.
    for file in path.rglob("*"):
        os.utime(file, (NOW, NOW))
    before = snapshot(path)
    yield path
    assert snapshot(path) == before


def test_every_format_has_a_sample():
    assert {format for format, _ in peers.SAMPLES.values()} == set(FORMATS) - {"harnessr"}


def test_it_is_recognised_from_its_folder_its_file_or_an_archive(sample, tmp_path):
    format, inside = peers.SAMPLES[sample.name]
    for path in (sample, sample / inside, *list(sample.rglob("cache.db"))[:1]):
        assert discovery.locate(str(path)) == [(str(sample / inside), FORMATS[format])]
    packed = shutil.make_archive(tmp_path / "sent", "zip", tmp_path, sample.name)
    reports = [peers.audit(path) for path in (sample, sample / inside, packed)]
    assert {(each.format, each.contents.entries) for each in reports} == {(format, len(peers.expected(sample.name)))}
    assert len({(each.digest, tuple(each.findings)) for each in reports}) == 1


def test_its_entries_are_those_that_its_own_tool_reads(sample):
    def ours(entry):
        reply = entry.reply
        finish = reply.finish_reason
        return reply.text, reply.model, finish, reply.usage.input, reply.usage.output, len(reply.parts.tool_calls)

    def theirs(entry):
        finish = OUR_WORDS.get(entry["finish_reason"], entry["finish_reason"])
        tokens = entry["input_tokens"], entry["output_tokens"]
        # The tools' readers pass over two facts: a Responses body's `status`, and an async embedding's tokens.
        if finish is None and entry["text"]:
            finish = "stop"
        if sample.name == "litellm" and entry["kind"] == "embedding" and tokens[0] is None:
            tokens = 3, None
        # LangChain's gives some models' names only in the key.
        model = entry["model"] or next((name for name in LANGCHAIN_MODELS if name in str(entry["key"])), None)
        return entry["text"] or "", model, finish, *tokens, len(entry.get("tool_calls") or ())

    found = peers.inspected(sample)
    assert Counter(ours(each.entry) for each in found) == Counter(map(theirs, peers.expected(sample.name)))
    assert len({each.key for each in found}) == len(found)


def test_a_short_key_is_kept_and_any_other_gets_a_stable_hash(sample, tmp_path):
    keys = [each.key for each in peers.inspected(sample)]
    if sample.name in ("ag2", "langchain"):
        assert keys == [each.key for each in peers.inspected(peers.copy(sample.name, tmp_path / "again"))]
        assert {len(key) for key in keys} == {64}
    else:
        assert keys == sorted(entry["key"].rpartition(":")[2] for entry in peers.expected(sample.name))


def test_prompts_choices_and_embeddings_are_shown_where_they_are_stored(sample):
    entries, expected = [each.entry for each in peers.inspected(sample)], peers.expected(sample.name)
    assert {entry.prompt is not None for entry in entries} == {sample.name in ("ag2", "langchain")}
    embeddings = [entry for entry in expected if entry.get("kind") in ("embedding", "list")]
    assert sum(bool(entry.reply.parts.embedding_summary) for entry in entries) == len(embeddings)
    if "choices" in expected[0]:
        further = sum(max(0, (entry.get("choices") or 0) - 1) for entry in expected if entry not in embeddings)
        assert sum(len(entry.reply.parts.further_choices) for entry in entries) == further


def test_the_audit_finds_the_bad_replies_and_no_others(sample):
    for found in peers.inspected(sample):
        reply, codes = found.entry.reply, {code for code, _ in found.problems}
        says_nothing = not (reply.text.strip() or reply.parts.tool_calls or reply.parts.embedding_sizes)
        assert ("failed" in codes) == (reply.finish_reason == "content_filter")
        assert ("truncated" in codes) == (reply.finish_reason == "length")
        assert ("empty" in codes) == (says_nothing and "failed" not in codes)
        assert "secret" in codes or "sk-proj-" not in reply.text
    report = peers.audit(sample)
    pickled = sample.name not in ("langchain", "inspect", "promptfoo")
    assert (report.verdict, len(peers.messages(sample, "pickle"))) == ("review", pickled)
    in_headers = any("headers or settings" in message for message in peers.messages(sample, "secret"))
    assert in_headers == (sample.name in ("dspy-legacy", "langchain", "promptfoo"))


def test_entries_expire_by_the_clock(sample, monkeypatch):
    def expired():
        return sum(code == "expired" for each in peers.inspected(sample) for code, _ in each.problems)

    expiries = [each.entry.expires for each in peers.inspected(sample) if each.entry.expires]
    assert expired() == sum(moment < NOW for moment in expiries) < 3
    monkeypatch.setattr(time, "time", lambda: MUCH_LATER)
    assert expired() == len(expiries)
    assert len(expiries) > 10 or sample.name not in ("inspect", "inspect-legacy", "promptfoo")


def test_a_rescan_sees_the_same_stamps_and_a_hint_finds_the_entry(sample):
    store = open_store(sample)
    with store.reader() as reader:
        records = list(reader.read_all())
    with store.reader() as reader:
        stamps = {key: stamp for shard in reader.shards() for key, stamp in reader.stamps(shard).items()}
        assert stamps == {record.key: record.stamp for record in records}
    with store.reader() as reader:
        last = records[-1]
        assert inspection.decode(
            reader.find(last.key, EntryRef(last.key, last.stamp, last.place))
        ) == inspection.decode(last)
        assert reader.find(last.key, EntryRef(last.key, 0, records[0].place)) == last


@pytest.mark.slow
def test_a_listing_reads_no_value(tmp_path):
    """A value past SQLite's limit for this reader fails any query that reads it."""
    path = peers.copy("litellm", tmp_path)
    planted = peers.plant_row(path / "cache.db", bytes(MAX_BYTES + 1))
    with open_store(path).reader() as reader:
        assert planted in reader.stamps(planted[:2])
        assert reader.find(planted).problem[0] == "too-large"


def test_the_client_refuses_to_write_into_it(sample):
    root = sample / peers.SAMPLES[sample.name][1]
    with pytest.raises(BadInput, match=r"stores nothing|is a file"):
        Cache(root)
