"""Which bodies the provider finished, and the bounds on reading one."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cacheapp import providers
from cacheapp.core.errors import BadInput
from cacheapp.core.reply import Raw
from cacheapp.providers import streams
from tests.support import replies
from tests.support.replies import FRAMES, JSON, LINES, SSE, event, frame, raw

STREAMS = {
    "chat": (replies.chat_events("Hello."), SSE),
    "responses": (replies.responses_events("Hello."), SSE),
    "anthropic": (replies.anthropic_events("Hello."), SSE),
    "vertex": (replies.anthropic_events("Hello."), SSE),
    "gemini": (replies.gemini_events("Hello."), SSE),
    "ollama": (replies.ollama_events("Hello."), LINES),
    "cohere": (replies.cohere_events("Hello."), SSE),
    "cohere-v1": (replies.cohere_v1_events("Hello."), LINES),
    "bedrock": (replies.bedrock_events("Hello."), FRAMES),
    "bedrock-invoke": (replies.invoke_frames(replies.payloads(replies.anthropic_events("Hello."))), FRAMES),
}
FINISHED = {
    "capped": raw("chat", replies.chat("H", "length")),
    "refused": raw("chat", replies.chat(None, refusal="No.")),
    "blank": raw("chat", replies.chat("")),
    "text that does not parse": raw("chat", replies.chat('{"a": ')),
    "unknown finish": raw("anthropic", replies.anthropic("Hi.", "novel")),
    "no finish": raw("chat", replies.chat("Hi.", None)),
    "unknown shape": raw("chat", {"novel": 1}),
    "plain text": raw("chat", b"Hi.", "text/plain"),
    "half a character": raw("chat", replies.body(replies.chat("@", "length")).replace(b"@", b"\xe2\x96")),
    "blocked prompt": raw("gemini", [event({"promptFeedback": {"blockReason": "SAFETY"}})], SSE),
    "malformed call": raw("gemini", replies.gemini("", "MALFORMED_FUNCTION_CALL")),
    "guardrail": raw("bedrock", replies.bedrock("No.", "guardrail_intervened")),
    "capped stream": raw(
        "responses", [event({"type": "response.incomplete", "response": replies.responses("H", "incomplete")})], SSE
    ),
    "no [DONE]": raw("chat", replies.chat_events("Hello.")[:-1], SSE),
    "stream labelled JSON": raw("chat", replies.chat_events("Hello.")),
    "JSON labelled a stream": raw("chat", replies.chat("Hi."), SSE),
    "array of events": raw("gemini", replies.payloads(replies.gemini_events("Hello."))),
    "model loaded": raw("ollama", replies.ollama("", "load")),
    "silence": raw("transcription", b"", "text/plain"),
}
UNFINISHED = {
    "error": raw("chat", {"error": {"message": "quota"}}),
    "error in a choice": raw("chat", replies.chat("H", "error")),
    "aborted by vLLM": raw("chat", replies.chat("H", "abort")),
    "aborted by SGLang": raw("generate", {"text": "H", "meta_info": {"finish_reason": {"type": "abort"}}}),
    "DeepSeek is overloaded": raw("chat", replies.chat("H", "insufficient_system_resource")),
    "bare message": raw("bedrock", {"message": "Too many requests"}),
    "detail": raw("rerank", {"detail": "Not found"}),
    "error in an array": raw("gemini", [replies.gemini("Hi."), {"error": {"code": 500}}]),
    "bare error in a stream": raw("gemini", [*replies.gemini_events("Hello."), b'{\n"error": {}\n}\n'], SSE),
    "Cohere's error": raw("cohere", replies.cohere("H", "ERROR")),
    "queued": raw("responses", replies.responses("", "queued")),
    "failed": raw("responses", replies.responses("", "failed")),
    "not done": raw("ollama", replies.ollama("H", None)),
    "half a body": raw("chat", replies.body(replies.chat("Hi."))[:-5]),
    "no body": raw("chat", b""),
    "no audio": raw("speech", b"", "audio/mpeg"),
    "error for audio": raw("speech", {"error": {"message": "quota"}}),
    "web page": raw("chat", b"<html>Sign in</html>", "text/html"),
    "exception": raw(
        "bedrock", [*replies.bedrock_events("Hello."), frame({}, "throttlingException", "exception")], FRAMES
    ),
    "unknown API": raw("novel", {}),
    "bad base64": Raw("speech", "audio/mpeg", "*", "base64"),
    "unknown encoding": Raw("speech", "audio/mpeg", "", "rot13"),
}


@pytest.mark.parametrize("case", FINISHED)
def test_a_reply_is_finished_however_poor(case):
    assert providers.is_finished(FINISHED[case])
    providers.read(FINISHED[case])


@pytest.mark.parametrize("case", UNFINISHED)
def test_an_error_a_job_or_half_a_body_is_not(case):
    assert not providers.is_finished(UNFINISHED[case])


@pytest.mark.parametrize("api", STREAMS)
def test_a_stream_cut_at_any_byte_is_finished_only_if_the_whole_reply_came(api):
    chunks, content_type = STREAMS[api]
    data = b"".join(chunks)
    full = providers.read(raw(api, data, content_type))
    finished = [end for end in range(len(data) + 1) if providers.is_finished(raw(api, data[:end], content_type))]
    assert len(data) in finished
    for end in finished:
        cut = providers.read(raw(api, data[:end], content_type))
        assert (cut.text, cut.parts, cut.finish_reason) == (full.text, full.parts, full.finish_reason)


@pytest.mark.parametrize("api", STREAMS)
def test_a_stream_that_ends_in_our_own_error_is_not_finished(api):
    chunks, content_type = STREAMS[api]
    error = replies.body(providers.APIS[api].error(502, "upstream-failed", "It broke."))
    ending = streams.error_event(providers.APIS[api], content_type, error)
    assert not providers.is_finished(raw(api, [*chunks, ending], content_type))


@pytest.mark.parametrize("api", STREAMS)
def test_the_end_of_an_event_is_told_from_its_middle(api):
    chunks, content_type = STREAMS[api]
    assert streams.ends_an_event(content_type, b"".join(chunks))
    assert not streams.ends_an_event(content_type, b"".join(chunks)[:-1])


def test_a_binary_stream_with_any_byte_changed_is_not_finished():
    data = b"".join(replies.bedrock_events("Hello."))
    for at in range(len(data)):
        assert not providers.is_finished(raw("bedrock", data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], FRAMES))


@given(st.sampled_from(list(providers.APIS)), st.sampled_from([JSON, SSE, LINES, FRAMES, "audio/wav", ""]), st.binary())
def test_any_bytes_are_kept_exactly_and_read_if_finished(api, content_type, data):
    body = Raw.of(api, content_type, data)
    assert body.content == data
    assert "\0" not in body.body
    if providers.is_finished(body):
        providers.read(body).text.encode()


NAMES = (
    "choices message delta content text tool_calls function name arguments index finish_reason output type audio data "
    "images results predictions embeddings generations response contentBlockDelta toolUse pages categories prompt"
)
VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from(["", "a.done", "a.completed", "message-end", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES.split()), inner, max_size=6),
)


@given(st.lists(VALUES, min_size=1, max_size=3))
def test_events_of_any_shape_never_crash_a_reader(events):
    lines = [replies.body(each) + b"\n" for each in events]
    for api in providers.APIS:
        for body in (raw(api, lines, LINES), raw(api, lines[0])):
            if providers.is_finished(body):
                assert providers.read(body).text.encode().decode() == providers.read(body).text


@pytest.mark.parametrize(
    "body",
    [
        raw("chat", {"choices": [0] * (streams.MAX_LIST + 1)}),
        raw("rerank", [0] * (streams.MAX_LIST + 1)),
        raw("chat", [event({"choices": [0] * streams.MAX_LIST})] * 11, SSE),
    ],
    ids=["list", "bare list", "stream"],
)
def test_too_many_items_are_refused_by_the_name_of_the_limit(body):
    with pytest.raises(BadInput, match="past the limit of"):
        providers.read(body)


def test_long_vectors_and_log_probabilities_are_within_the_limits():
    body = replies.chat("Hi.")
    body["choices"][0]["logprobs"] = {"content": [{}] * (streams.MAX_LIST + 1)}
    assert providers.read(raw("chat", body)).ok
    assert providers.read(raw("embeddings", {"data": [{"embedding": [0] * (streams.MAX_ITEMS + 1)}]})).ok
