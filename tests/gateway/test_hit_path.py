"""A hit takes what its writer read from the body, and whatever checks a cache reads the body again."""

import gzip
import json
import pickle
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from cacheapp import providers
from cacheapp.audit import inspection
from cacheapp.core.reply import NO_PARTS, Entry, Reply
from cacheapp.formats import harnessr
from cacheapp.stores.directory import DirectoryStore
from cacheapp.system import disks
from tests.support import replies
from tests.support.samples import key, plant_bytes

STREAM = replies.raw("chat", replies.chat_events("Seven."), "text/event-stream")


@pytest.fixture
def store(tmp_path):
    (made := DirectoryStore(str(tmp_path))).put(Entry(key(1), Reply(raw=STREAM)))
    return made


def test_a_hit_reads_no_body_until_its_parts_are_wanted(store, monkeypatch):
    checked, reads, read = store.find(key(1)), [], providers.read
    monkeypatch.setattr(providers, "read", lambda raw: reads.append(raw) or read(raw))
    monkeypatch.setattr(providers, "with_raw", None)
    hit = store.lookup(key(1))
    assert (hit.reply.text, hit.reply.usage, hit.reply_hash, reads) == (
        "Seven.",
        checked.reply.usage,
        checked.reply_hash,
        [],
    )
    assert ([call.name for call in hit.reply.parts.tool_calls], len(reads)) == (["weather"], 1)
    assert hit == checked == pickle.loads(pickle.dumps(hit))


def test_an_entry_that_was_edited_is_read_from_its_body(store, tmp_path):
    path = next(tmp_path.glob("??/*.rds"))
    path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes()).replace(b"Seven.", b"Eight.")))
    assert store.lookup(key(1)).reply.text == "Seven."


def test_the_audit_finds_a_summary_that_hides_a_tool_call(store, tmp_path):
    entry = store.find(key(1))
    plant_bytes(tmp_path, key(1), harnessr.encode(replace(entry, reply=replace(entry.reply, parts=NO_PARTS))))
    assert [code for code, _ in inspection.inspect(store.reader().find(key(1))).problems] == ["raw-mismatch"]


def test_a_rest_hit_sends_a_kept_request_once(serve, tmp_path):
    served = serve(tmp_path / "team", keep_prompts="on")
    request = {"url": "https://llm.example.org/v1/chat/completions", "body": {"messages": ["A rare question"]}}
    served.api.put(served.entry(key(1)), json={"text": "Seven.", "request": request})
    hit = served.api.get(served.entry(key(1))).text
    assert (hit.count("A rare question"), json.loads(hit)["request"]["body"]) == (1, request["body"])
    assert served.listed()[0]["prompt"] == ["A rare question"]


def test_a_network_disk_that_is_mounted_later_is_seen(monkeypatch, tmp_path):
    mounts, now = [SimpleNamespace(mountpoint=tmp_path.anchor, fstype="ext4", opts="")], [-10.0]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(disks, "time", SimpleNamespace(monotonic=lambda: now[0]))
    assert disks.is_on_local_disk(str(tmp_path))
    mounts.append(SimpleNamespace(mountpoint=str(tmp_path), fstype="nfs4", opts=""))
    now[0] += 1
    assert not disks.is_on_local_disk(str(tmp_path))
