"""The many ways in which servers imitate OpenAI's chat."""

import math

import pytest

from cacheapp import providers
from cacheapp.core.reply import ToolCall
from tests.support.replies import SSE, chat, chat_events, event, raw


def plain(body):
    return providers.read(raw("chat", body))


def streamed(*deltas):
    choices = [*({"delta": delta} for delta in deltas), {"finish_reason": "stop"}]
    return providers.read(raw("chat", [*(event({"choices": [each]}) for each in choices), event("[DONE]")], SSE))


def call(name=None, arguments="", **more):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **more}]}


@pytest.mark.parametrize("finish", ["eos", "eos_token", "stop_sequence"])
def test_other_words_for_a_natural_end_are_whole(finish):
    assert (plain(chat("Hi.", finish)).ok, plain(chat("Hi.", finish)).finish_reason) == (True, "stop")
    assert providers.read(raw("chat", chat_events("Hello.", finish), SSE)).ok


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ([{"type": "text", "text": "H"}, {"type": "text", "text": "i."}], "Hi."),
        (["H", "i."], "Hi."),
        ({"type": "text", "text": "Hi."}, "Hi."),
        ({"city": "Oslo"}, '{"city": "Oslo"}'),
    ],
)
def test_content_may_be_a_list_or_an_object(content, text):
    for reply in (plain(chat(content)), streamed({"content": content})):
        assert (reply.ok, reply.text) == (True, text)


def test_a_log_probability_may_be_minus_infinity():
    body = chat("Hi.")
    body["choices"][0]["logprobs"] = {"content": [{"token": "Hi", "logprob": -math.inf}]}
    assert plain(body).ok
    assert providers.read(raw("chat", [event({"choices": body["choices"]}), event("[DONE]")], SSE)).ok


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning", "reasoning_text"])
def test_reasoning_is_read_under_each_name(name):
    for reply in (plain(chat("Hi.", **{name: "Hm."})), streamed({name: "H"}, {name: "m."}, {"content": "Hi."})):
        assert (reply.text, reply.parts.reasoning) == ("Hi.", "Hm.")


def test_thinking_among_the_content_is_not_text():
    content = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, {"type": "text", "text": "Hi."}]
    for reply in (plain(chat(content)), streamed({"content": content[:1]}, {"content": "Hi."})):
        assert (reply.text, reply.parts.reasoning) == ("Hi.", "Hm.")


@pytest.mark.parametrize(
    "deltas",
    [
        [call("f", '{"a": 1}', id="1"), call("f", '{"a": 2}', id="2")],
        [call("f", '{"a": 1}'), call("f", '{"a": 2}')],
        [call("f", '{"a"', id="1"), call(None, ": 1}"), call("f", id="2"), call(None, '{"a": 2}')],
        [call("f", '{"a"', id="1"), call("f", '{"a"', id="2"), call("f", ": 1}", id="1"), call("f", ": 2}", id="2")],
        [call("f", '{"a": 1}', id="1", index=0), call("f", '{"a": 2}', id="2", index=0)],
        [call("f", index=0), call("f", index=1), call(None, '{"a": 2}', index=1), call(None, '{"a": 1}', index=0)],
    ],
    ids=["ids", "nothing", "pieces", "interleaved", "one index", "indexes"],
)
def test_streamed_tool_calls_are_kept_apart(deltas):
    assert streamed(*deltas).parts.tool_calls == (ToolCall("f", '{"a": 1}'), ToolCall("f", '{"a": 2}'))


def test_blank_fields_are_no_tool_call_and_no_audio():
    reply = plain(chat("Hi.", function_call={"name": "", "arguments": ""}, audio={"data": "", "expires_at": 0}))
    assert (reply.parts.tool_calls, reply.parts.media) == ((), ())


def test_the_text_of_a_reply_that_version_0_1_stored_stays_as_it_was():
    assert plain(chat(None, audio={"transcript": "Hi."}, **call("f", "{}"))).text == ""
    assert streamed({"content": [{"type": "text", "text": "Hm."}]}, {"content": "Hi."}).text == "Hi."
