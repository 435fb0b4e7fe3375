"""Streams, through the transports and through the proxy."""

import threading

import httpx
import pytest

from tests.support import replies
from tests.support.asks import CHAT, GEMINI_STREAM, MESSAGES, RESPONSES, STREAM, is_hit
from tests.support.programs import eventually
from tests.support.provider import BREAK
from tests.support.replies import event

STREAMS = {
    CHAT: replies.chat_events,
    "/v1/completions": replies.completions_events,
    RESPONSES: replies.responses_events,
    MESSAGES: replies.anthropic_events,
    GEMINI_STREAM: replies.gemini_events,
    "/api/chat": replies.ollama_events,
}


def test_a_stream_without_its_proper_end_is_not_stored(door, provider):
    for path, make in STREAMS.items():
        events, kind = make("Seven."), replies.LINES if path == "/api/chat" else replies.SSE
        error = b'{"error": "x"}\n' if path == "/api/chat" else event({"type": "error", "error": {"message": "x"}})
        for chunks in (events[:-1], [*events[:-1], events[-1][:-4]], [events[0], error, *events[1:]]):
            provider.will_send(chunks, kind)
            assert door.client.post(path, json=STREAM).content == b"".join(chunks)
        provider.will_send([*events[:-1], BREAK], kind)
        if door.name:
            assert b"cacheapp: The connection" in door.client.post(path, json=STREAM).content
        else:
            with pytest.raises(httpx.RemoteProtocolError):
                door.client.post(path, json=STREAM)
    assert door.entries == 0


def test_a_miss_arrives_chunk_by_chunk_and_a_hit_is_the_same_bytes(door, provider):
    for path, make in STREAMS.items():
        go_on, events = threading.Event(), make("Sève\u2028n [DONE].")
        # One byte at a time splits every marker and character, and some servers go on after the marker.
        rest = b"".join(events[1:]) + (event("[DONE]") if path == RESPONSES else b"")
        kind = replies.LINES if path == "/api/chat" else replies.SSE
        provider.will_send([events[0], go_on, *(bytes([byte]) for byte in rest)], kind)
        with door.client.stream("POST", path, json=STREAM) as response:
            chunks = response.iter_bytes()
            assert next(chunks) == events[0]
            go_on.set()
            assert b"".join(chunks) == rest
        again = door.client.post(path, json=STREAM)
        assert (is_hit(again), again.content, again.headers["content-type"]) == (True, events[0] + rest, kind)
    assert not (door.root / ".cacheapp" / "trash").exists()


def test_a_client_that_stops_at_the_end_marker_leaves_an_entry(door, provider):
    never = threading.Event()
    provider.will_send([*replies.chat_events("Seven."), never])
    with door.client.stream("POST", CHAT, json=STREAM) as response:
        lines = response.iter_lines()
        next(line for line in lines if line == "data: [DONE]")
        assert door.entries == 1
    never.set()


def test_a_client_that_leaves_early_leaves_no_entry_and_frees_the_upstream(door, provider):
    events, gone, never = replies.chat_events("Seven."), threading.Event(), threading.Event()
    provider.will_send([events[0], gone, *[b": still here\n\n"] * 2000, never, *events[1:]])
    with door.client.stream("POST", CHAT, json=STREAM) as response:
        next(response.iter_bytes())
    gone.set()
    eventually(lambda: provider.calls[0].left)
    assert door.entries == 0
    assert door.client.post(CHAT, json=STREAM).content.endswith(b"[DONE]\n\n")
    assert len(provider.calls) == 2


def test_a_late_stop_hides_no_cut_off_and_small_liberties_spoil_no_stream(door, provider):
    *cut_off, done = replies.chat_events("The", "length")
    provider.will_send([*cut_off, event({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}), done])
    door.client.post(CHAT, json=STREAM)
    assert door.entries == 0
    first, *rest = replies.chat_events("Seven.")[:-1]
    for seed, chunks in enumerate(([first, b"data:\n\n", *rest, done], [first, *rest, done[:-1]])):
        provider.will_send(chunks)
        answers = [door.client.post(CHAT, json={**STREAM, "seed": seed}) for _ in range(2)]
        assert (is_hit(answers[1]), answers[1].content) == (True, b"".join(chunks))
