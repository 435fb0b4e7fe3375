import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cacheapp import providers
from cacheapp.core.errors import BadInput
from cacheapp.core.reply import Raw, ToolCall

SSE, NDJSON = "text/event-stream; charset=utf-8", "application/x-ndjson"
TEXT = "Seven\u2028is."
CALL = ToolCall("f", '{"a": 1}')
FUNCTION = {"name": "f", "arguments": '{"a": 1}'}
RESPONSE = {
    "status": "completed",
    "usage": {"input_tokens": 5, "output_tokens": 3},
    "output": [
        {"type": "message", "phase": "commentary", "content": [{"type": "output_text", "text": "Hm. "}]},
        {"type": "message", "content": [{"type": "output_text", "text": TEXT}]},
        {"type": "function_call", **FUNCTION},
    ],
}
CHAT_USAGE = {"prompt_tokens": 5, "completion_tokens": 3}
GEMINI_USAGE = {"promptTokenCount": 5, "candidatesTokenCount": 2, "thoughtsTokenCount": 1}
GEMINI_CALL = {"functionCall": {"name": "f", "args": {"a": 1}}}
OLLAMA_CALLS = [{"function": {"name": "f", "arguments": {"a": 1}}}]
OLLAMA_END = {"done": True, "done_reason": "stop", "prompt_eval_count": 5, "eval_count": 3}

PLAIN = {
    "chat": {
        "choices": [
            {"message": {"content": TEXT, "tool_calls": [{"function": FUNCTION}]}, "finish_reason": "tool_calls"}
        ],
        "usage": CHAT_USAGE,
    },
    "responses": RESPONSE,
    "anthropic": {
        "content": [{"type": "text", "text": TEXT}, {"type": "tool_use", "name": "f", "input": {"a": 1}}],
        "stop_reason": "tool_use",
        "usage": {"input_tokens": 1, "cache_read_input_tokens": 4, "output_tokens": 3},
    },
    "gemini": {
        "candidates": [
            {
                "content": {"parts": [{"text": "Hm.", "thought": True}, {"text": TEXT}, GEMINI_CALL]},
                "finishReason": "STOP",
            }
        ],
        "usageMetadata": GEMINI_USAGE,
    },
    "ollama": {"message": {"content": TEXT, "tool_calls": OLLAMA_CALLS}, **OLLAMA_END},
}
EVENTS = {
    "chat": [
        {"choices": [{"delta": {"content": TEXT[:3]}}]},
        {
            "choices": [
                {"delta": {"content": TEXT[3:], "tool_calls": [{"function": {"name": "f", "arguments": '{"a"'}}]}}
            ]
        },
        {"choices": [{"delta": {"tool_calls": [{"function": {"arguments": ": 1}"}}]}, "finish_reason": "tool_calls"}]},
        {"choices": [], "usage": CHAT_USAGE},
        "[DONE]",
    ],
    "responses": [
        {"type": "response.output_text.delta", "delta": "Hm. " + TEXT},
        {"type": "response.completed", "response": RESPONSE},
    ],
    "anthropic": [
        {"type": "message_start", "message": {"content": [], "usage": {"input_tokens": 5, "output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": TEXT}},
        {"type": "content_block_start", "index": 1, "content_block": {"type": "tool_use", "name": "f", "input": {}}},
        {"type": "content_block_delta", "index": 1, "delta": {"partial_json": '{"a": 1}'}},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 3}},
        {"type": "message_stop"},
    ],
    "gemini": [
        {"candidates": [{"content": {"parts": [{"text": TEXT}]}}]},
        {"candidates": [{"content": {"parts": [GEMINI_CALL]}, "finishReason": "STOP"}], "usageMetadata": GEMINI_USAGE},
    ],
    "ollama": [{"message": {"content": TEXT}}, {"message": {"tool_calls": OLLAMA_CALLS}}, OLLAMA_END],
}


def plain(api, body):
    return providers.read(Raw(api, "application/json", json.dumps(body)))


def streamed(api, events):
    lines = [event if isinstance(event, str) else json.dumps(event, ensure_ascii=False) for event in events]
    if api == "ollama":
        return providers.read(Raw(api, NDJSON, "".join(f"{line}\n" for line in lines)))
    return providers.read(Raw(api, SSE, "".join(f": ping\r\ndata: {line}\r\n\r\n" for line in lines)))


@pytest.mark.parametrize("api", PLAIN)
def test_a_plain_body_and_its_stream_say_the_same(api):
    for reply in (plain(api, PLAIN[api]), streamed(api, EVENTS[api])):
        assert (reply.ok, reply.text, reply.finish_reason, reply.parts.tool_calls) == (
            True,
            TEXT,
            "tool_calls",
            (CALL,),
        )
        assert (reply.usage.input, reply.usage.output) == (5, 3)


@pytest.mark.parametrize("api", PLAIN)
def test_a_stream_without_its_end_or_with_an_error_is_not_whole(api):
    assert not streamed(api, EVENTS[api][:-1]).ok
    assert not streamed(api, [{"error": {"message": "overloaded"}}, *EVENTS[api]]).ok


@pytest.mark.parametrize(
    ("api", "body", "finish", "ok"),
    [
        (
            "completions",
            {"choices": [{"text": "a", "finish_reason": "stop"}, {"finish_reason": "length"}]},
            "length",
            True,
        ),
        ("chat", {"choices": [{"message": {"refusal": "No."}, "finish_reason": "stop"}]}, "content_filter", False),
        ("chat", {"choices": [{"message": {"content": "a"}, "finish_reason": "novel"}]}, "novel", False),
        ("chat", {"error": {"message": "quota"}}, "error", False),
        ("responses", {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}, "length", True),
        ("anthropic", {"stop_reason": "pause_turn"}, "pause_turn", False),
        ("gemini", {"promptFeedback": {"blockReason": "OTHER"}}, "content_filter", False),
    ],
)
def test_finish_values_use_one_vocabulary(api, body, finish, ok):
    reply = plain(api, body)
    assert (reply.finish_reason, reply.ok) == (finish, ok)


def test_embeddings_are_summarised_from_lists_and_base64():
    reply = plain("embeddings", {"data": [{"embedding": [0.1, 0.2]}, {"embedding": "AACAPwAAAEAAAEBA"}]})
    assert reply.parts.embedding_sizes == (2, 3)


NAMES = (
    "choices message delta content text tool_calls function name arguments index finish_reason output type status "
    "response candidates parts functionCall usage data embedding content_block done error"
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "message", "text", "message_start", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES.split()), inner, max_size=5),
)


@given(st.sampled_from(list(providers.APIS)), VALUES)
def test_a_body_of_any_shape_gives_encodable_text_or_a_clear_error(api, body):
    try:
        text = plain(api, body).text
    except BadInput as error:
        text = str(error)
    assert text.encode().decode() == text
