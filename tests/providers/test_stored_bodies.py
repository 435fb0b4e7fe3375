"""Binary bodies in an entry: on disk, in R, as JSON, and under an audit."""

import base64
import random

import pytest

from cacheapp import providers
from cacheapp.audit import rules
from cacheapp.core import secrets, wire
from cacheapp.core.reply import Entry, Reply
from cacheapp.formats import harnessr
from tests.support import replies
from tests.support.programs import run_r
from tests.support.replies import FRAMES, raw

KEY = "ab" * 32
SECRET = "AKIA" + "Q7ZP2M4N8R6T1V3W"
NOISE = base64.b64encode(random.Random(0).randbytes(600)).decode()
BODIES = {
    "audio": raw("speech", replies.MP3, "audio/mpeg"),
    "frames": raw("bedrock", replies.bedrock_events("Seven é."), FRAMES),
    "text": raw("chat", b"\xef\xbb\xbf" + replies.body(replies.chat("Seven é.")) + b"\r\n"),
}


def entry(body):
    return Entry(KEY, providers.with_raw(Reply(raw=body)), 1.0)


def findings(body):
    return [code for code, _ in rules.check_reading(harnessr.decode(KEY, harnessr.encode(entry(body))))]


@pytest.mark.parametrize("name", BODIES)
def test_a_body_survives_the_file_and_json_with_no_finding(name):
    stored = entry(BODIES[name])
    assert harnessr.decode(KEY, harnessr.encode(stored)).entry.reply == stored.reply
    assert wire.from_json(KEY, wire.to_json(stored)).reply.raw == BODIES[name]
    assert findings(BODIES[name]) == []


def test_a_text_body_has_no_encoding_field():
    assert "encoding" not in wire.to_json(entry(BODIES["text"]))["raw"]


@pytest.mark.slow
def test_r_reads_an_entry_with_a_binary_body(tmp_path):
    (tmp_path / "entry.rds").write_bytes(harnessr.encode(entry(BODIES["frames"])))
    printed = run_r(
        'e <- readRDS(args[1]); cat(e$result$text, e$raw$encoding, e$raw$body, sep = "|")', tmp_path / "entry.rds"
    )
    assert printed == f"Seven é.|base64|{BODIES['frames'].body}"


def test_a_secret_is_found_in_a_binary_stream_even_outside_the_text():
    events = [{"generation": "Hi.", "stop_reason": "stop", "note": SECRET}]
    assert findings(raw("bedrock-invoke", replies.invoke_frames(events), FRAMES)) == ["secret"]


@pytest.mark.parametrize("chance", [SECRET, "ABSK" + NOISE[:120]])
def test_a_prefix_that_turns_up_inside_an_encoded_image_is_no_secret(chance):
    assert findings(raw("images", {"data": [{"b64_json": f"{NOISE}+{chance}/{NOISE}"}]})) == []


@pytest.mark.parametrize("text", [f"{NOISE} {SECRET}", f"{'/' * 400}{SECRET}", f"key=ABSK{NOISE}"])
def test_a_secret_beside_such_data_or_as_long_is_still_one(text):
    assert list(secrets.find(text))
