"""What `cacheapp run` and `cache.run()` both promise."""

import gzip
import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from cacheapp import Cache, CacheTransport
from tests.support import peers, replies, samples
from tests.support.asks import ASK, CHAT, RESPONSES, STREAM, is_hit
from tests.support.programs import eventually, run_r
from tests.support.provider import BREAK, Provider
from tests.support.services import new_prefix

FOUR = [f"Reply {number}." for number in (1, 2, 3, 4)]
UUID = r"[0-9a-f]{8}-[0-9a-f-]{27}"


def saying(text, **fields):
    return {**ASK, "messages": [{"role": "user", "content": text}], **fields}


@pytest.mark.slow
def test_identical_requests_in_turn_are_draws_and_more_of_them_pay_only_for_the_new(run, provider, root):
    with run() as first:
        assert [first.ask() for _ in FOUR] == FOUR
    before = samples.snapshot(root)
    with run(offline=True) as second:
        assert [second.ask() for _ in FOUR] == FOUR
    assert (len(provider.calls), samples.snapshot(root)) == (4, before)
    with run() as third:
        assert [third.ask() for _ in range(5)] == [*FOUR, "Reply 5."]
    assert [each.counts() for each in (first, second, third)] == [(0, 4, 0), (4, 0, 0), (4, 1, 0)]


@pytest.mark.slow
def test_identical_requests_at_once_are_draws(run, provider):
    provider.gate = threading.Event()
    with ThreadPoolExecutor(4) as pool:
        with run() as first:
            answers = pool.map(lambda _: first.ask(), FOUR)
            eventually(lambda: len(provider.calls) == 4)
            provider.gate.set()
            assert sorted(answers) == FOUR
        with run(offline=True) as second:
            assert sorted(pool.map(lambda _: second.ask(), FOUR)) == FOUR


@pytest.mark.slow
def test_one_draw_and_a_named_draw_are_kept_and_a_refresh_replaces_each_entry_once(run, provider):
    with run(one_draw=True) as first:
        assert [first.ask(), first.ask(), first.ask(headers={"Cacheapp-Draw": "1"})] == [FOUR[0], *FOUR[:2]]
    with run(one_draw=True, refresh=True) as second:
        assert [second.ask(), second.ask()] == [FOUR[2]] * 2
    with run(offline=True) as third:
        assert [third.ask(headers={"Cacheapp-Draw": "1"}), third.ask(), third.ask()] == [FOUR[1], FOUR[2], FOUR[1]]


POOR = [
    (CHAT, {**ASK, "max_tokens": 1}, replies.chat("The", "length")),
    (CHAT, saying("Refuse."), replies.chat(None, refusal="No.")),
    (CHAT, saying("Be blank."), replies.chat("")),
    (CHAT, saying("End oddly."), replies.chat("Odd.", "a_new_value")),
    (CHAT, {**ASK, "response_format": {"type": "json_object"}}, replies.chat('{"a": ')),
    (CHAT, STREAM, replies.chat_events("The", "length")),
    (CHAT, {**STREAM, "seed": 1}, replies.chat_events("No end marker.")[:-1]),
    (RESPONSES, {**ASK, "previous_response_id": "resp_1"}, replies.responses("Later.")),
    (RESPONSES, {**ASK, "tools": [{"type": "code_interpreter"}]}, replies.responses("Ran.")),
]


@pytest.mark.slow
def test_every_finished_reply_is_kept_as_seen_and_only_a_run_serves_it(run, provider, root):
    for *_, reply in POOR:
        provider.will_send(reply)
    with run() as first:
        seen = [first.client.post(path, json=body).content for path, body, _ in POOR]
    assert seen == [replies.body(reply) for *_, reply in POOR]

    with httpx.Client(base_url=provider.url, transport=CacheTransport(Cache(root))) as outside:
        answers = [outside.post(path, json=body) for path, body, _ in POOR]
    assert (any(map(is_hit, answers)), answers[0].json()["choices"][0]["message"]["content"]) == (False, "Reply 10.")
    assert answers[0].headers["cache-status"].endswith('detail="as-seen"')

    with run(offline=True) as second:
        assert [second.client.post(path, json=body).content for path, body, _ in POOR] == seen
    report = peers.audit(root)
    assert (report.verdict, [each.code for each in report.findings]) == ("clean", ["as-seen"] * len(POOR))


def test_r_takes_an_entry_kept_as_seen_for_a_miss_and_a_refresh_replaces_it(block, provider, root):
    provider.will_send(replies.chat("The", "length"))
    with block() as first:
        first.ask()
    (path,) = root.glob("*/*.rds")
    code = "x <- readRDS(args[1]); cat(x$result$ok, x$result$text, x$request$draw)"
    assert run_r(code, path) == "FALSE The 0"
    with block(refresh=True) as second:
        second.ask()
    assert run_r(code, path) == "TRUE Reply 2. 0"


@pytest.mark.slow
def test_a_reply_that_the_program_rejects_and_its_retry_come_back_in_order(run, provider):
    def until_valid(inside):
        return [text := inside.ask(), *([] if text.isdigit() else until_valid(inside))]

    for text in ("seven", "7"):
        provider.will_send(replies.chat(text))
    with run() as first:
        assert until_valid(first) == ["seven", "7"]
    with run(offline=True) as second:
        assert until_valid(second) == ["seven", "7"]


@pytest.mark.slow
def test_a_429_and_the_sdks_retry_are_one_hit_at_draw_0(run, provider, root):
    def ask(inside):
        client = openai.OpenAI(base_url=f"{provider.url}/v1", api_key="k", http_client=inside.client)
        return client.chat.completions.create(**ASK).choices[0].message.content

    provider.will_send({"error": {"message": "Slow down."}}, status=429, headers={"retry-after-ms": "1"})
    with run() as first:
        assert ask(first) == "Reply 2."
    with run(offline=True) as second:
        assert ask(second) == "Reply 2."
    assert (first.counts(), second.counts()) == ((0, 1, 1), (1, 0, 0))
    with httpx.Client(base_url=provider.url, transport=CacheTransport(Cache(root, offline=True))) as outside:
        assert is_hit(outside.post(CHAT, json=ASK))


@pytest.mark.slow
def test_no_kind_of_failure_shifts_the_draws(run, provider):
    events, never = replies.chat_events("Lost."), threading.Event()
    provider.will_send([events[0], BREAK])
    provider.will_send([events[0], replies.event({"error": {"message": "Overloaded."}})])
    provider.will_send([events[0], never])
    provider.will_send(events, before=never)
    with run() as first:
        with pytest.raises(httpx.RemoteProtocolError):
            first.client.post(CHAT, json=STREAM)
        first.client.post(CHAT, json=STREAM)
        with first.client.stream("POST", CHAT, json=STREAM) as response:
            next(response.iter_bytes())
        eventually(lambda: provider.calls[2].left)
        with pytest.raises(httpx.ReadTimeout):
            first.client.post(CHAT, json=STREAM, timeout=2)
        eventually(lambda: len(provider.calls) == 4)
        kept = first.client.post(CHAT, json=STREAM).content
    with run(offline=True) as second:
        assert second.client.post(CHAT, json=STREAM).content == kept
    assert (first.counts(), b"Lost" in kept) == ((0, 1, 4), False)


def test_a_stream_that_the_program_leaves_at_its_finish_reason_is_kept(run, provider):
    events, ending = replies.chat_events("Whole."), threading.Event()
    last = next(place for place, each in enumerate(events) if b'"stop"' in each) + 1
    provider.will_send([*events[:last], ending, *events[last:]])
    with run() as first, first.client.stream("POST", CHAT, json=STREAM) as response:
        threading.Timer(0.3, ending.set).start()
        next(line for line in response.iter_lines() if '"stop"' in line)
    with run(offline=True) as second:
        assert second.client.post(CHAT, json=STREAM).content == b"".join(events)
    assert first.counts() == (0, 1, 0)


def test_blank_lines_that_keep_a_slow_call_alive_reach_the_program(run, provider):
    body, answering = replies.body(replies.chat("Late.")), threading.Event()
    provider.will_send([b"\n", answering, body[:-3], body[-3:]], replies.JSON)
    with run() as first, first.client.stream("POST", CHAT, json=ASK) as response:
        chunks = response.iter_bytes()
        assert next(chunks) == b"\n"
        answering.set()
        assert b"".join(chunks) == body
    with run(offline=True) as second:
        assert second.ask() == "Late."


def test_a_bedrock_stream_that_the_program_leaves_at_its_stop_reason_is_kept(run, provider):
    events, ending, path = replies.bedrock_events("Whole."), threading.Event(), "/model/m/converse-stream"
    provider.will_send([*events[:-1], ending, events[-1]], replies.FRAMES)
    with run() as first, first.client.stream("POST", path, json=ASK) as response:
        threading.Timer(0.3, ending.set).start()
        next(chunk for chunk in response.iter_bytes() if b"stopReason" in chunk)
    with run(offline=True) as second:
        assert second.client.post(path, json=ASK).content == b"".join(events)


def test_a_stream_that_breaks_after_its_finish_reason_still_gives_that(run, provider):
    events = replies.chat_events("Whole.")
    provider.will_send([*events[: next(place for place, each in enumerate(events) if b'"stop"' in each) + 1], BREAK])
    with run() as first, first.client.stream("POST", CHAT, json=STREAM) as response:
        assert any('"stop"' in line for line in response.iter_lines())


def test_a_host_header_of_the_programs_own_is_part_of_the_key(block):
    with block(one_draw=True) as first:
        got = [first.ask(headers={"Host": f"{name}.lab.test"}) for name in ("base", "tuned", "base")]
    assert got == ["Reply 1.", "Reply 2.", "Reply 1."]


def volatile():
    return saying(f"Ticket {uuid.uuid4()}: name a prime.", metadata={"user_id": str(uuid.uuid4())})


@pytest.mark.parametrize("from_the_start", [True, False])
@pytest.mark.slow
def test_volatile_values_hit_with_ignore_and_mask_whenever_the_flags_are_added(run, provider, from_the_start):
    flags = {"ignore": ["metadata.user_id"], "mask": [UUID]}
    with run(**flags if from_the_start else {}) as first:
        sent = [volatile(), volatile()]
        assert list(map(first.ask, sent)) == FOUR[:2]
    assert sent[0]["metadata"]["user_id"].encode() in provider.calls[0].body
    with run(**flags) as second:
        assert [second.ask(volatile()) for _ in range(3)] == FOUR[:3]
    with run(offline=True, **flags) as third:
        assert [third.ask(volatile()) for _ in range(4)] == [*FOUR[:3], 412]


@pytest.mark.parametrize("from_the_start", [True, False])
@pytest.mark.slow
def test_a_server_on_another_port_hits_with_alias(run, provider, from_the_start):
    gone = Provider()
    with run(url=gone.url, alias={gone.address: "local"} if from_the_start else {}) as first:
        assert first.ask() == "Reply 1."
    gone.stop()
    with run(offline=True, alias={provider.address if from_the_start else "127.0.0.1": "local"}) as second:
        assert second.ask() == "Reply 1."


def test_a_flag_costs_nothing_where_the_same_request_was_stored_without_its_prompt(block):
    body = volatile()
    with block(no_prompts=True) as first:
        first.ask(body)
    with block(offline=True, mask=[UUID]) as second:
        assert second.ask(body) == "Reply 1."


@pytest.mark.slow
def test_the_request_is_kept_without_credentials_unless_prompts_are_off(run, provider, root):
    key, body = "my-own-key-Zq7Lm2Vx9Rt4Kp8Wn3Bc", {**ASK, "temperature": 0.5, "extra": {"api_key": "my-other"}}
    with run() as first:
        first.ask(body, f"{CHAT}?key={key}&a=1", headers={"Authorization": f"Bearer {key}", "OpenAI-Beta": "b"})
    with run(no_prompts=True) as second:
        provider.will_send({"error": {}}, status=500)
        assert [second.ask(saying("Private.")) for _ in range(2)] == [500, "Reply 3."]
    (request,) = (entry.request for entry in Cache(root)._session.store.entries() if entry.request)
    assert (request.url, request.headers) == (f"{provider.url}{CHAT}?a=1", (("openai-beta", "b"),))
    assert (request.fields(), request.seconds > 0) == ({**body, "extra": {"api_key": "[redacted]"}}, True)
    stored = [gzip.decompress(data) if ".rds" in name else data for name, data in samples.snapshot(root).items()]
    assert [data for data in stored if b"my-o" in data or b"Private" in data] == []


@pytest.mark.slow
@pytest.mark.parametrize("place", ["server", "bucket"])
def test_a_team_cache_and_a_bucket_work_alike(run, provider, request, place):
    env, location = {}, None
    if place == "server":
        cache = request.getfixturevalue("empty")
        cache.api.patch(cache.url, json={"keep_prompts": True})
        env, location = {"CACHEAPP_TOKEN": cache.server.token("write")}, f"{cache.server.url}/{cache.name}"
    location = location or new_prefix()
    provider.will_send(replies.chat("The", "length"))
    with run(location, env=env, name="first") as first:
        assert [first.ask(volatile()) for _ in range(2)] == ["The", "Reply 2."]
    with run(location, env=env, offline=True, ignore=["metadata"], mask=[UUID]) as second:
        assert [second.ask(volatile()) for _ in range(2)] == ["The", "Reply 2."]
        assert second.ask({**volatile(), "seed": 1}) == 412
    assert second.report["explanations"][0]["differences"] == [{"path": "seed", "was": None, "now": 1}]
    (listed,) = json.loads(request.getfixturevalue("cli")("runs", location, "--json", env=env).stdout)
    assert (listed["name"], listed["misses"], listed["state"]) == ("first", 2, "ended")


@pytest.mark.slow
def test_binary_and_multipart_calls_replay_byte_for_byte(run, provider):
    def calls(client):
        return [
            client.post("/v1/audio/speech", json={"model": "tts", "input": "Seven."}),
            client.post("/v1/audio/transcriptions", data={"model": "w"}, files={"file": ("a.mp3", replies.MP3)}),
            client.post("/model/arn%3Aaws%3Abedrock%3Ar%3A1%3Aprofile%2Fa/converse-stream", json=ASK),
        ]

    provider.will_send(replies.MP3, "audio/mpeg")
    provider.will_send({"text": "Seven."})
    with run() as first:
        live = [(each.headers["content-type"], each.content) for each in calls(first.client)]
    with run(offline=True) as second:
        assert [(each.headers["content-type"], each.content) for each in calls(second.client)] == live
    assert (live[0][1], "profile%2Fa" in provider.calls[2].path) == (replies.MP3, True)


def test_no_header_for_a_cache_reaches_the_provider(run, provider):
    own = {"cacheapp-draw": "1", "cacheapp-run": "paper", "cacheapp-token": "hush"}
    with run() as inside:
        inside.ask(headers=own)
    assert own.keys() & provider.calls[0].headers.keys() == set()


def test_a_flag_never_joins_requests_that_differ_in_what_is_taken_for_a_credential(run, provider):
    def asking(word):
        return {**ASK, "user": "u", "chat_template_kwargs": {"secret": word}}

    with run() as first:
        first.ask(asking("apple"))
    with run(ignore=["user"]) as again:
        assert (again.ask(asking("banana")), again.ask(asking("apple"))) == ("Reply 2.", "Reply 1.")
