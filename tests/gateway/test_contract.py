"""What the transports and the proxy both promise."""

import gzip
import json
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from cacheapp import Cache
from tests.support import replies
from tests.support.asks import ASK, CHAT, GEMINI, GEMINI_STREAM, MESSAGES, RESPONSES, STREAM, is_hit
from tests.support.programs import eventually
from tests.support.samples import snapshot


def schema(*names):
    return {**ASK, "tools": [{"type": "function", "parameters": {"properties": dict.fromkeys(names, True)}}]}


def test_whatever_can_change_the_reply_changes_the_key(door, provider):
    different = [
        (CHAT, ASK, {}),
        (CHAT, {**ASK, "seed": 1}, {}),
        (CHAT, {**ASK, "a_field_of_next_year": {"deep": [1]}}, {}),
        (CHAT, {**ASK, "a_field_of_next_year": {"deep": [2]}}, {}),
        (CHAT, schema("reasoning", "answer"), {}),
        (CHAT, schema("answer", "reasoning"), {}),
        (f"/openai/deployments/a{CHAT[3:]}?api-version=1", ASK, {}),
        (f"/openai/deployments/b{CHAT[3:]}?api-version=1", ASK, {}),
        (f"/openai/deployments/b{CHAT[3:]}?api-version=2", ASK, {}),
        *((CHAT, ASK, {name: "2"}) for name in ("anthropic-version", "anthropic-beta", "OpenAI-Beta", "Cacheapp-Draw")),
        *((CHAT, ASK, {"X-Portkey-Provider": name}) for name in ("openai", "anthropic")),
        (CHAT, ASK, {"Helicone-Target-Url": "https://llm.example.org"}),
    ]
    for wanted in (False, True):
        hits = [is_hit(door.client.post(path, json=body, headers=headers)) for path, body, headers in different]
        assert hits == [wanted] * len(different)
    assert len(provider.calls) == door.entries == len(different)


def test_nothing_volatile_changes_the_key_and_the_upstream_gets_the_bytes_unchanged(door, provider):
    spaced = b'{ "messages": [{"content": "Name a prim\\u0065.", "role": "user"}],\n  "model": "m" }'
    door.client.post(f"{CHAT}?b=2&a=1&key=first", content=spaced, headers={"Authorization": "Bearer first"})
    volatile = {"User-Agent": "x", "X-Stainless-Retry-Count": "2", "Idempotency-Key": "k", "Cacheapp-Draw": "0"}
    account = {"Authorization": "Bearer second", "OpenAI-Organization": "org", "x-api-key": "third"}
    assert is_hit(door.client.post(f"{CHAT}?key=second&a=1&b=2", json=ASK, headers=volatile | account))
    (call,) = provider.calls
    assert (call.body, call.path, call.headers["authorization"]) == (
        spaced,
        f"{CHAT}?b=2&a=1&key=first",
        "Bearer first",
    )
    assert [name for name in call.headers if name.startswith("cacheapp")] == []


def test_a_bad_reply_reaches_the_caller_unchanged_and_is_not_stored(door, provider):
    as_json = {**ASK, "response_format": {"type": "json_object"}}
    two = {**replies.chat("A"), "choices": [*replies.chat("A")["choices"], *replies.chat("B", "length")["choices"]]}
    with_tool = {**ASK, "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]}
    half_call = replies.chat(None, "tool_calls", tool_calls=[{"function": {"name": "f", "arguments": '{"a":'}}])
    no_search = replies.anthropic("From memory.")
    no_search["content"].append({"type": "web_search_tool_result", "content": {"error_code": "too_many_requests"}})
    bad = [
        (CHAT, with_tool, half_call, 200, "broken-json"),
        (MESSAGES, ASK, no_search, 200, "failed"),
        (CHAT, ASK, replies.chat("Fine."), 500, "error-status"),
        (CHAT, ASK, {"error": {"message": "Overloaded."}}, 200, "failed"),
        (CHAT, ASK, replies.chat(None, refusal="No."), 200, "refused"),
        (CHAT, ASK, replies.chat("The", "length"), 200, "truncated"),
        (CHAT, ASK, two, 200, "truncated"),
        (CHAT, ASK, replies.chat("Odd.", "a_new_value"), 200, "unfinished"),
        (CHAT, ASK, replies.chat("Odd.", None), 200, "unfinished"),
        (CHAT, ASK, replies.chat(" "), 200, "empty"),
        (CHAT, ASK, b"<html>", 200, "unreadable"),
        (CHAT, as_json, replies.chat('{"a": '), 200, "broken-json"),
        (RESPONSES, {**ASK, "text": {"format": {"type": "json_schema"}}}, replies.responses("No"), 200, "broken-json"),
        (RESPONSES, ASK, replies.responses("Wait.", "queued"), 200, "unfinished"),
        (MESSAGES, ASK, replies.anthropic("More", "pause_turn"), 200, "unfinished"),
        (GEMINI, ASK, replies.gemini("No.", "SAFETY"), 200, "refused"),
        (
            GEMINI,
            {"generationConfig": {"responseMimeType": "application/json"}},
            replies.gemini("No"),
            200,
            "broken-json",
        ),
        ("/api/chat", {**ASK, "stream": False, "format": "json"}, replies.ollama("No"), 200, "broken-json"),
        ("/v1/embeddings", ASK, {"data": []}, 200, "empty"),
    ]
    for path, request, reply, status, reason in bad:
        provider.will_send(reply, status=status)
        sent = provider.scripts[0].chunks[0]
        response = door.client.post(path, json=request)
        assert (response.status_code, response.content) == (status, sent)
        assert response.headers["cache-status"].endswith(f'detail="{reason}"'), reply
    assert door.entries == 0


def test_a_failed_refresh_keeps_the_old_entry_and_a_good_one_replaces_it(door, provider):
    def text(**headers):
        return door.client.post(CHAT, json=ASK, headers=headers).json()["choices"][0]["message"]["content"]

    refresh = {"Cacheapp-Mode": "refresh"}
    assert (text(**{"Cacheapp-Mode": "no-store"}), text()) == ("Reply 1.", "Reply 2.")
    provider.will_send(replies.chat("The", "length"))
    assert (text(**refresh), text(), text(**refresh), text()) == ("The", "Reply 2.", "Reply 4.", "Reply 4.")


@pytest.mark.parametrize("habit", ["no-store", "no-cache"])
def test_a_cache_control_that_libraries_send_by_habit_changes_nothing(door, habit):
    answers = [door.client.post(CHAT, json=ASK, headers={"Cache-Control": habit}) for _ in range(2)]
    assert (list(map(is_hit, answers)), answers[0].content) == ([False, True], answers[1].content)
    assert door.client.post(CHAT, json=ASK, headers={"Cacheapp-Mode": habit + "!"}).status_code == 400


def test_strict_replay_calls_nothing(door, provider):
    strict = {"Cache-Control": "only-if-cached"}
    missed = door.client.post(CHAT, json=ASK, headers=strict)
    assert (missed.status_code, missed.json()["error"]["code"]) == (412, "miss")
    assert (door.client.get("/v1/models", headers=strict).status_code, provider.calls) == (412, [])
    door.client.post(CHAT, json=ASK)
    assert is_hit(door.client.post(CHAT, json=ASK, headers=strict))
    assert (
        "whole number" in door.client.post(CHAT, json=ASK, headers={"Cacheapp-Draw": "two"}).json()["error"]["message"]
    )


def test_a_compressed_reply_replays_to_every_client(door, provider):
    plain, stream = json.dumps(replies.chat("Seven.")).encode(), b"".join(replies.chat_events("Seven."))
    provider.will_send(gzip.compress(plain), headers={"Content-Encoding": "gzip"})
    provider.will_send([zlib.compress(stream)], headers={"Content-Encoding": "deflate"})
    for request, body in ((ASK, plain), (STREAM, stream)):
        for accepted in ("gzip, deflate", "identity", "gzip"):
            assert door.client.post(CHAT, json=request, headers={"Accept-Encoding": accepted}).content == body
    assert len(provider.calls) == 2


def test_identical_calls_in_flight_share_one_and_draws_never_merge(door, provider):
    def call(number):
        return door.client.post(
            CHAT, json=(ASK, STREAM)[number % 2], headers={"Cacheapp-Draw": str(number % 4)}
        ).content

    provider.gate = threading.Event()
    with ThreadPoolExecutor(24) as pool:
        answers = pool.map(call, range(24))
        eventually(lambda: door.waiting() == 24)
        provider.gate.set()
        answers = list(answers)
    assert (len(provider.calls), len(set(answers)), answers[:4] * 6) == (4, 4, answers)


def test_a_shared_stream_goes_on_when_its_first_caller_leaves_or_does_not_read(door, provider):
    events, go_on = replies.chat_events("Seven."), threading.Event()
    provider.will_send([events[0], go_on, *events[1:]])
    first, second, third = (
        door.client.send(door.client.build_request("POST", CHAT, json=STREAM), stream=True) for _ in "123"
    )
    first.close()
    go_on.set()
    assert third.read() == second.read() == b"".join(events)
    assert (len(provider.calls), door.entries) == (1, 1)


def test_one_callers_bad_key_does_not_fail_another(door, provider):
    provider.will_send({"error": {"message": "Bad key."}}, status=401, before=(go_on := threading.Event()))
    with ThreadPoolExecutor(2) as pool:
        bad = pool.submit(door.client.post, CHAT, json=ASK, headers={"Authorization": "Bearer bad"})
        eventually(lambda: provider.calls)
        good = pool.submit(door.client.post, CHAT, json=ASK, headers={"Authorization": "Bearer good"})
        eventually(lambda: door.waiting() == 2)
        go_on.set()
    assert (bad.result().status_code, good.result().status_code) == (401, 200)


def test_no_credential_cookie_or_account_reaches_the_cache(door, provider):
    key = "my-own-key-Zq7Lm2Vx9Rt4Kp8Wn3Bc"
    headers = {"Authorization": f"Bearer {key}", "Cookie": "c=my-cookie", "OpenAI-Organization": "my-org"}
    provider.will_send(replies.chat("Seven."), headers={"Set-Cookie": "s=my-cookie", "OpenAI-Organization": "my-org"})
    provider.will_send(replies.chat(f"Your key is {key}."))
    door.client.post(CHAT, json=ASK, headers=headers)
    assert "credential" in door.client.post(CHAT, json={**ASK, "n": 1}, headers=headers).headers["cache-status"]
    assert "my-" not in str(door.client.post(CHAT, json=ASK).headers.multi_items())
    (stored,) = (gzip.decompress(data) for name, data in snapshot(door.root).items() if name.endswith(".rds"))
    assert (b"Seven." in stored, b"my-" in stored, b"Name a prime" in stored) == (True, False, False)


def test_our_own_headers_stay_behind_also_where_a_gateway_has_proxy_in_its_path(transport_door, provider):
    headers = {"Cacheapp-Token": "cacheapp_secret", "Cacheapp-Draw": "1"}
    transport_door.client.post(f"/llm/proxy{CHAT}", json=ASK, headers=headers)
    assert [name for name in provider.calls[0].headers if name.startswith("cacheapp")] == []


def test_stateful_requests_and_unknown_routes_pass_through(door, provider):
    passed = [
        *((RESPONSES, {**ASK, name: "x"}) for name in ("background", "conversation", "previous_response_id", "prompt")),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}),
        (RESPONSES, {"input": [{"id": "x"}]}),
        (RESPONSES, {**ASK, "prompt_cache_options": {"prewarm": True}}),
        *((RESPONSES, {**ASK, "tools": [{"type": kind}]}) for kind in ("mcp", "code_interpreter", "shell")),
        *((MESSAGES, {**ASK, name: "x"}) for name in ("container", "thread", "resumption", "mcp_servers")),
        (MESSAGES, {**ASK, "tools": [{"type": "code_execution_20250825"}]}),
        (MESSAGES, {**ASK, "max_tokens": 0}),
        *((GEMINI, {name: "x"}) for name in ("cachedContent", "cached_content", "continuationToken")),
        (GEMINI, {"tools": [{"codeExecution": {}}]}),
        (GEMINI, {"tools": {"code_execution": {}}}),
        (CHAT, {"messages": [{"role": "assistant", "audio": {"id": "x"}}]}),
        ("/api/chat", {"model": "m", "keep_alive": 0}),
        ("/v1/batches", ASK),
        ("/v1/messages/batches", ASK),
    ]
    for path, body in passed:
        response = door.client.post(path, json=body)
        assert (response.status_code, "fwd=bypass" in response.headers["cache-status"]) == (200, True), body
    assert door.client.get(CHAT).status_code == door.client.post(CHAT, content=b"[").status_code == 200
    assert (len(provider.calls), door.entries) == (len(passed) + 2, 0)


def test_a_reply_recorded_through_one_replays_through_the_other(transport_door, proxy_door, provider):
    for draw, (first, second) in enumerate([(transport_door, proxy_door), (proxy_door, transport_door)]):
        for path, body in ((f"{CHAT}?a=b%20c", ASK), (GEMINI_STREAM, ASK)):
            options = {"json": body, "headers": {"Cacheapp-Draw": str(draw), "anthropic-beta": "b,a"}}
            recorded, replayed = first.client.post(path, **options), second.client.post(path, **options)
            assert (is_hit(replayed), replayed.content) == (True, recorded.content)
    key = replayed.headers["cache-status"].split('"')[1]
    reply = Cache(transport_door.root).get(key)
    assert (reply.text, reply.model, reply.usage.input, reply.usage.output) == ("Reply 4.", "m", 11, 7)


def test_a_request_that_has_the_provider_run_code_is_not_cached(door, provider):
    ask = {"model": "m", "input": "Hi", "tools": [{"type": "programmatic_tool_calling"}]}
    assert [is_hit(door.client.post(RESPONSES, json=ask)) for _ in range(2)] == [False, False]
    assert (len(provider.calls), door.entries) == (2, 0)
