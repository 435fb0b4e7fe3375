"""`cacheapp verify` and the Verify page, against a stand-in model that answers at random."""

import json
import random
import re
import signal
import subprocess
import threading
from dataclasses import replace

import httpx
import pytest

from cacheapp import BadInput, Cache, CacheTransport
from cacheapp.formats import harnessr
from cacheapp.stores.opener import open_store
from cacheapp.verify import statistic
from cacheapp.verify.destinations import Destination
from cacheapp.verify.questions import Skipped, question_for
from cacheapp.verify.statistic import Content
from tests.support import experiment, replies, samples
from tests.support.asks import CHAT, GEMINI, GEMINI_STREAM, MESSAGES, RESPONSES
from tests.support.programs import CACHEAPP, eventually
from tests.support.provider import BREAK, Provider
from tests.support.server import words

COUNT = 12


def record(root, url, path=CHAT, bodies=None, name="paper", transport=None, headers=None):
    with (
        Cache(root) as cache,
        cache.run(name),
        httpx.Client(base_url=url, transport=CacheTransport(cache, transport=transport), headers=headers) as client,
    ):
        for body in bodies or (experiment.asking(f"Question {number}", model="gpt-4o") for number in range(COUNT)):
            client.post(path, json=body).raise_for_status()
    return root


@pytest.fixture
def model():
    """Whatever it is asked, it gives `model.text()`. Each test has its own, since a cancelled call may come late."""
    provider = Provider()
    provider.text = lambda: "Seven is a prime."
    yield provider
    provider.stop()


def verify(root, url, *more, status):
    told = experiment.command("verify", root, "--base-url", url, "--yes", "--json", *more, status=status)
    return json.JSONDecoder().raw_decode(told)[0]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {}),
        (CHAT, {"stream": True, "tools": [{"type": "function", "function": {"name": "weather"}}]}),
        (RESPONSES, {}),
        (RESPONSES, {"stream": True}),
        (MESSAGES, {"max_tokens": 9, "tools": [{"name": "weather", "input_schema": {}}]}),
        (MESSAGES, {"max_tokens": 9, "stream": True}),
        (GEMINI, {"tools": [{"functionDeclarations": [{"name": "weather"}]}]}),
        (GEMINI_STREAM, {}),
        ("/api/chat", {"stream": False}),
        ("/api/chat", {"stream": True}),
        ("/v1/embeddings", {"input": "A text."}),
    ],
)
def test_each_route_is_consistent_until_the_model_changes(tmp_path, model, path, fields):
    root = record(
        tmp_path / "cache", model.url, path, [experiment.asking(f"Q{number}", **fields) for number in range(COUNT)]
    )
    before, sent = samples.snapshot(root), {(call.path, call.body) for call in model.calls}
    found = verify(root, model.url, status=0)
    assert (found["verdict"], found["p"], found["checked"], found["skipped"]) == ("consistent", 1, COUNT, {})
    assert len(model.calls) == 4 * COUNT
    assert {(path, json.dumps(json.loads(body))) for path, body in sent} == {
        (call.path, json.dumps(json.loads(call.body))) for call in model.calls
    }
    model.text = lambda: "" if "embed" in path else "Nine is a prime."
    found = verify(root, model.url, status=1)
    assert (found["verdict"], found["p"] < 0.001) == ("differs", True)
    assert samples.snapshot(root) == before


@pytest.mark.slow
def test_an_edited_tool_call_stands_out_and_comes_first(tmp_path, model):
    def calling(city):
        function = {"name": "weather", "arguments": json.dumps({"city": city})}
        return replies.chat(None, "tool_calls", tool_calls=[{"id": str(random.random()), "function": function}])

    for number in range(4 * COUNT):
        model.will_send(calling("Rome" if number == 5 else "Oslo"))
    found = verify(record(tmp_path / "cache", model.url), model.url, status=0)
    first, second = found["entries"][:2]
    assert (first["question"], "Rome" in first["stored"], first["distance"] > 0) == ("Question 5", True, True)
    assert second["distance"] == 0


def test_the_test_raises_few_false_alarms_and_catches_another_vocabulary():
    chance = random.Random(1)

    def p(stored_words):
        def reply(words):
            return Content(chance.choices(words, k=12))

        asked = ([reply(stored_words), *(reply("abcdefgh") for _ in range(3))] for _ in range(20))
        return statistic.p_value(list(asked), chance)

    honest = [p("abcdefgh") for _ in range(30)]
    assert 5 <= sum(each < 0.5 for each in honest) <= 22
    assert min(honest) > statistic.ALPHA >= p("abcdwxyz")


def test_changed_final_answers_are_caught_under_long_sampled_reasoning():
    chance = random.Random(2)

    def reply(answer):
        return Content([*chance.choices("abcdefghijklmnop", k=150), "Answer", ":", answer, "."])

    assert statistic.p_value([[reply("A"), *(reply("B") for _ in range(3))] for _ in range(40)], chance) < 0.001


def test_rounding_at_temperature_0_is_no_alarm_though_the_new_replies_all_agree():
    chance, words = random.Random(0), list("abcdefghijklmnopqrstuvwxyz" * 2)

    def p(parts_at):
        stored = (Content([*words[:place], *"?" * (len(words) - place)]) for place in parts_at)
        return statistic.p_value([[each, *[Content(words)] * 3] for each in stored], chance, range(80))

    by_rounding = [next((place for place in range(52) if chance.random() < 0.015), 52) for _ in range(80)]
    assert sum(place < 52 for place in by_rounding) > 30
    assert p(by_rounding) > statistic.ALPHA >= max(p([2, 52] * 40), p([50, 52] * 40), p([20, 52] * 40))


def test_a_greedy_request_is_checked_once_and_a_log_likelihood_is_skipped(tmp_path, model):
    greedy = [experiment.asking(f"Q{number % 4}", top_k=1) for number in range(COUNT)]
    record(root := tmp_path / "cache", model.url, bodies=greedy)
    scored = {"model": "m", "prompt": "Seven is a prime", "echo": True, "logprobs": 1, "max_tokens": 1}
    record(root, model.url, "/v1/completions", [scored])
    found = verify(root, model.url, status=2)
    assert (found["verdict"], found["skipped"]) == ("too-few", {"repeat": 8, "scores": 1})


def test_habits_of_wording_give_away_replies_that_are_no_more_remote():
    chance = random.Random(0)

    def reply(opening):
        return Content([opening, *(f"word{chance.randrange(9999)}" for _ in range(30))])

    def p(stored):
        new = ["Well", "So", "Now", "Yes", "Hm", "Oh"]
        asked = [[reply(chance.choice(stored or new)), *map(reply, chance.choices(new, k=3))] for _ in range(40)]
        return statistic.p_value(asked, chance)

    assert min(p(None) for _ in range(5)) > statistic.ALPHA >= p(["Well"])


def test_an_entry_whose_body_is_labelled_as_another_apis_differs(tmp_path, model):
    root = record(tmp_path / "cache", model.url)
    entry = next(open_store(root).entries())
    body = replies.anthropic(entry.reply.text) | {"choices": replies.chat("FORGED")["choices"]}
    forged = replace(entry, reply=replace(entry.reply, raw=replies.raw("anthropic", body)))
    samples.plant_bytes(root, entry.key, harnessr.encode(forged))
    assert verify(root, model.url, status=1)["entries"][0]["key"] == entry.key
    assert experiment.run(root, model.url, [entry.request.fields()], offline=True)[1] == [412]


def test_broken_streams_count_toward_the_limit(tmp_path, model):
    root = record(tmp_path / "cache", model.url)
    for _ in range(9):
        model.will_send([replies.chat_events("Seven")[0], BREAK])
    found = verify(root, model.url, "--max-spend", "0.2", status=2)
    assert (len(model.calls), found["skipped"]) == (COUNT + 2, {"stopped": COUNT})


@pytest.mark.slow
def test_a_zip_and_one_run_can_be_checked_and_each_check_draws_its_own_sample(tmp_path, model):
    root = record(tmp_path / "cache", model.url, bodies=[experiment.asking(f"Q{number}") for number in range(40)])
    model.text = lambda: "Something else."
    record(root, model.url, name="later")
    experiment.command("export", root, "--run", "later", "-o", tmp_path / "later.zip")
    assert verify(tmp_path / "later.zip", model.url, status=0)["total"] == COUNT
    assert verify(root, model.url, "--run", "later", status=0)["total"] == COUNT
    drawn = [verify(root, model.url, "--run", "paper", "--sample", "10", status=1)["entries"] for _ in range(2)]
    assert {each["key"] for each in drawn[0]} != {each["key"] for each in drawn[1]}


def test_a_429_is_retried_and_a_retired_model_gives_too_few(tmp_path, model):
    root = record(tmp_path / "cache", model.url)
    model.will_send({"error": {"message": "Slow down."}}, status=429)
    assert verify(root, model.url, status=0)["checked"] == COUNT
    for _ in range(3 * COUNT):
        model.will_send({"error": {"message": "The model is gone."}}, status=404)
    found = verify(root, model.url, status=2)
    assert (found["verdict"], found["p"], found["skipped"]) == ("too-few", None, {"refused": COUNT})
    assert "The model is gone." in found["notes"][0]


def test_nothing_is_sent_before_the_cost_is_confirmed_or_past_the_limit(tmp_path, model, clean):
    root = record(tmp_path / "cache", model.url)
    told = experiment.command("verify", root, "--base-url", model.url, answer="n\n", status=2)
    assert re.search(r"36 calls to gpt-4o at 127.0.0.1:\d+. That will cost about \$0.0035", told)
    with pytest.raises(BadInput, match="more than --max-spend"):
        verify(root, model.url, "--max-spend", "0.001", status=2)
    assert verify(clean, model.url, status=2)["skipped"]["no-request"] > 10
    assert len(model.calls) == COUNT
    for _ in range(3 * COUNT):
        model.will_send({**replies.chat("Seven is a prime."), "usage": {"prompt_tokens": 0, "completion_tokens": 1000}})
    found = verify(root, model.url, "--max-spend", "0.045", status=2)
    assert (len(model.calls), found["spent"]) == (COUNT + 5, pytest.approx(0.05))


def entry_for(tmp_path, url, body=None, headers=None):
    """An entry as if `url` had answered. Nothing leaves this process."""
    answer = httpx.MockTransport(lambda request: httpx.Response(200, json=replies.chat("Yes.")))
    root = tmp_path / str(random.random())
    record(root, "", url, [experiment.asking("Q", **body or {})], transport=answer, headers=headers)
    return next(open_store(root).entries())


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ({"tools": [{"type": "web_search"}]}, "provider-tools"),
        ({"tools": [{"type": "mcp", "server_label": "x"}]}, "provider-tools"),
        ({"tools": [{"googleSearch": {}}]}, "provider-tools"),
        ({"tools": [{"type": "a_tool_of_next_year"}]}, "provider-tools"),
        ({"web_search_options": {}}, "provider-tools"),
        ({"previous_response_id": "r"}, "state"),
        ({"messages": [{"role": "user", "content": [{"type": "file", "file": {"file_id": "f"}}]}]}, "state"),
        (
            {"messages": [{"role": "user", "content": [{"image_url": {"url": "http://intranet.test/a"}}]}]},
            "names-a-url",
        ),
        ({"api_base": "https://elsewhere.test"}, "names-a-url"),
        ({"type": "tool_use", "api_base": "https://elsewhere.test"}, "names-a-url"),
        ({"messages": [{"role": "user", "content": samples.SECRET}]}, "blanked"),
    ],
)
def test_what_would_act_or_fetch_is_never_sent(tmp_path, body, reason):
    with pytest.raises(Skipped, match=reason):
        question_for(entry_for(tmp_path, f"https://host.test{CHAT}", body), Destination("https://ours.test"))


def test_a_request_must_be_the_keys_own_and_choose_no_route(tmp_path):
    ours, entry = Destination("https://ours.test"), entry_for(tmp_path, f"https://host.test{CHAT}")
    with pytest.raises(Skipped, match="wrong-key"):
        question_for(replace(entry, key=samples.key(1)), ours)
    with pytest.raises(Skipped, match="routing-header"):
        question_for(
            entry_for(tmp_path, f"https://host.test{CHAT}", headers={"helicone-target-url": "https://x.test"}), ours
        )


@pytest.mark.parametrize(
    ("stored", "given", "expected"),
    [
        (f"https://api.openai.com{CHAT}", (), f"https://api.openai.com{CHAT}"),
        (f"https://api.openai.com/v1/files/x{CHAT}?other=1", (), f"https://api.openai.com{CHAT}"),
        (f"http://api.openai.com{CHAT}", (), "unknown-host"),
        (f"https://api.openai.com:8443{CHAT}", (), "unknown-host"),
        (f"https://theirs.openai.azure.com{CHAT}", (), "unknown-host"),
        (f"https://api.deepseek.com{CHAT}", (), "no-key"),
        (f"https://api.deepseek.com{CHAT}", (None, "OPENAI_API_KEY"), "other-provider"),
        ("https://team.test/proxy/a/b/chat/completions", ("https://ours.test",), f"https://ours.test{CHAT}"),
        (f"https://host.test{CHAT}", ("https://ours.test/gateway/v1",), f"https://ours.test/gateway{CHAT}"),
        (f"https://host.test{MESSAGES}", ("https://ours.test/v1",), f"https://ours.test{MESSAGES}"),
        (f"https://host.test{GEMINI}", ("https://ours.test/g",), "https://ours.test/g/v1beta/models/m:generateContent"),
        ("https://host.test/api/chat", ("https://ours.test/api",), "https://ours.test/api/chat"),
    ],
)
def test_a_request_goes_only_where_the_user_says_or_to_its_own_provider(tmp_path, monkeypatch, stored, given, expected):
    monkeypatch.setenv("OPENAI_API_KEY", "the-checkers-key")
    monkeypatch.delenv("DEEPSEEK_API_KEY", raising=False)
    try:
        found = question_for(entry_for(tmp_path, stored), Destination(*given)).url
    except Skipped as skipped:
        found = skipped.args[0]
    assert found == expected


def test_only_the_named_key_goes_to_a_base_url(tmp_path, model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-checkers-key")
    assert Destination("https://api.openai.com/v1", takes_usual_keys=False).key_for("api.openai.com") is None
    monkeypatch.setenv("MY_KEY", "another-key")
    root = record(tmp_path / "cache", model.url)
    verify(root, model.url, status=0)
    assert not any("authorization" in call.headers for call in model.calls)
    verify(root, model.url, "--key-env", "MY_KEY", status=0)
    assert model.calls[-1].headers["authorization"] == "Bearer another-key"
    with pytest.raises(BadInput, match="Say where it goes with --base-url"):
        experiment.command("verify", root, "--key-env", "MY_KEY")
    model.will_send({"error": {"message": "Bad key another-key"}}, status=401)
    with pytest.raises(BadInput, match=r"refused the key.*Bad key \*\*\*\*"):
        verify(root, model.url, "--key-env", "MY_KEY", status=2)


@pytest.mark.slow
def test_ctrl_c_ends_it_at_once_with_what_it_has(tmp_path, model):
    root, model.gate = record(tmp_path / "cache", model.url), threading.Event()
    command = [*CACHEAPP, "verify", root, "--base-url", model.url, "--yes", "--json"]
    restore = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **restore) as process:
        eventually(lambda: len(model.calls) > COUNT, seconds=60)
        process.send_signal(signal.SIGINT)
        found = json.loads(process.communicate(timeout=20)[0])
    assert (process.returncode, found["skipped"], found["notes"]) == (
        130,
        {"stopped": COUNT},
        ["The check was interrupted."],
    )


@pytest.mark.slow
def test_the_page_previews_runs_and_binds_its_result_to_the_digest(serve, tmp_path, model):
    cache = serve(record(tmp_path / "cache", model.url), untrusted="on")
    cache.server.cli("upstream", "add", "checker", f"{model.url}/v1")
    start = f"{cache.url}/verify/start?upstream=checker&sample=40"
    try:
        assert "has not been checked against the model" in cache.web.words(f"{cache.url}/audit")
        preview = cache.web.get(start)
        assert re.search(r"36 calls to gpt-4o .* about \$0.0035", words(preview))
        assert len(model.calls) == COUNT
        model.text = lambda: "<b>Nine</b> is a prime."
        cache.web.submit(start, dict(re.findall(r'name="(seed|selection)" value="([^"]+)"', preview.text)))
        eventually(lambda: "Differs" in cache.web.words(f"{cache.url}/verify"))
    finally:
        cache.server.cli("upstream", "remove", "checker")
    page = cache.web.get(f"{cache.url}/verify")
    assert re.search(r"Stored , 0\.\d\d from the new replies Seven is a prime\. New, 0.00", words(page))
    assert "<b>Nine" not in page.text
    assert 'id="outdated"' not in page.text
    assert re.search("Checked against the model .* differs Trust it anyway", cache.web.words(f"{cache.url}/audit"))
    assert (
        f"verified {cache.name} differs: 12 through checker, digest {open_store(cache.root).digest()}"
        in cache.web.words("/log")
    )
    assert sum(each["calls"] for each in cache.api.get(f"{cache.url}/spend").json()["items"]) == 36
    cache.server.cli("trash", cache.name, "--empty", "--yes")
    assert "Differs" in cache.web.words(f"{cache.url}/verify")
    samples.plant(cache.root, samples.key(1))
    assert "before the cache changed" in cache.web.words(f"{cache.url}/manage")
    assert "The cache has changed since this check" in cache.web.words(f"{cache.url}/verify")
    assert "before the cache changed" in cache.web.words(f"{cache.url}/audit")
    cache.api.delete(cache.entry(min(cache.root.glob("??/*.rds")).stem), params={"purge": "true"})
    assert b"Nine" not in cache.server.database_contents()
