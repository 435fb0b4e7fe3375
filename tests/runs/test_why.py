"""Explanations of misses."""

import copy
import json
import shlex
import uuid

import httpx
import pytest

from cacheapp import Cache, CacheTransport
from cacheapp.core.reply import Entry, KeptRequest, Reply
from cacheapp.runs.differences import Difference
from cacheapp.runs.explainer import Explainer
from cacheapp.runs.flags import RunFlags
from cacheapp.runs.record import RunCall, RunHeader, RunRecord
from cacheapp.runs.scanning import ScannedIndex
from tests.support import replies
from tests.support.asks import ASK, CHAT
from tests.support.samples import SECRET, key

SYSTEM = " ".join(f"Rule {number} says that every answer must be short." for number in range(40))
URL = "https://llm.example.org/v1/chat/completions"
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"city": {"type": "string"}}}}}


def request_for(number, system=SYSTEM):
    turns = [
        {"role": "system", "content": system},
        {"role": "user", "content": f"What is {number} times seven, roughly?"},
    ]
    return {"model": "small", "temperature": 0, "tools": [copy.deepcopy(TOOL)], "messages": turns}


@pytest.fixture(scope="module")
def explainer():
    """More requests share the system prompt than any one feature is indexed for."""
    store = Cache.in_memory()._session.store
    for number in range(600):
        store.put(Entry(key(number), Reply("A."), 1.0, request=KeptRequest(URL, json.dumps(request_for(number)))))
    index = ScannedIndex(store)
    index.read()
    return Explainer(store, index)


def explain(explainer, body, url=URL, flags=None):
    call = RunCall(2.0, key("miss"), 0, "miss", "offline", request=KeptRequest(url, json.dumps(body)))
    (told,) = explainer.explain(RunRecord(RunHeader("run", 2.0, flags=flags or RunFlags()), [call]))
    return told


def changed(body, path, value):
    *steps, last = path
    place = body
    for step in steps:
        place = place[step]
    place[last] = value(place[last]) if callable(value) else value
    return body


SYSTEM_TEXT, QUESTION = ("messages", 0, "content"), ("messages", 1, "content")
CITY = ("tools", 0, "function", "parameters", "properties", "city", "type")


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (
            SYSTEM_TEXT,
            lambda text: text.replace("17 says", "17 hints"),
            "`messages[0].content` has 'hints' in place of 'says'",
        ),
        (SYSTEM_TEXT, lambda text: text + " Today is Monday", "`messages[0].content` gained 'Today is Monday'"),
        (
            QUESTION,
            lambda text: text.replace("roughly", "exactly"),
            "`messages[1].content` has 'exactly' in place of 'roughly'",
        ),
        (("temperature",), 0.7, "`temperature` changed from 0 to 0.7"),
        (("model",), "large", "`model` changed from 'small' to 'large'"),
        (("seed",), 1, "`seed` was added as 1"),
        (CITY, "number", "`tools[0].function.parameters.properties.city.type` changed from 'string' to 'number'"),
        (
            ("messages",),
            lambda turns: [turns[0], {"role": "system"}, turns[1]],
            '`messages[1]` was added as {"role": "system"}',
        ),
    ],
)
def test_one_change_is_named_alone_against_the_right_request(explainer, path, value, message):
    for number in (0, 300, 599):
        told = explain(explainer, changed(request_for(number), path, value))
        assert (told.reason, told.nearest, told.message, len(told.differences)) == ("changed", key(number), message, 1)


def test_a_changed_host_is_named_and_another_question_is_new(explainer):
    told = explain(explainer, request_for(5), URL.replace("llm.", "other."))
    assert (told.nearest, told.differences) == (key(5), [Difference("host", "llm.example.org", "other.example.org")])
    other = explain(explainer, changed(request_for(5), ("messages", 1, "content"), "Où est la gare ?"))
    assert (other.reason, other.nearest, other.differences) == ("new", None, ())


def test_a_message_shows_no_secret_and_a_strangers_mask_takes_no_time(explainer):
    body = request_for(5, f"{SYSTEM} {SECRET} {'a' * 200}!")
    told = explain(explainer, body, flags=RunFlags(mask=["(a+)+$", "(?=x)"]))
    assert ("sk-proj-[redacted]" in told.message, SECRET[9:20] in told.message) == (True, False)


def reasons(inside):
    return [each["reason"] for each in inside.report["explanations"]]


def saying(text, **fields):
    return {**ASK, "messages": [{"role": "user", "content": text}], **fields}


def test_each_reason(block, provider, root, cli):
    with block() as first:
        provider.will_send({"error": {}}, status=500)
        for text in ("It fails.", "Remove me.", "Ask twice.", "Warm me up."):
            first.ask(saying(text))
    assert reasons(first) == ["new"] * 3
    cli("delete", root, first.report["explanations"][0]["key"], "--purge")
    with block(name="second") as second:
        for text in ("It fails.", "Remove me.", "Ask twice.", "Ask twice.", "Quelque chose"):
            second.ask(saying(text))
        second.ask(saying("Warm me up.", temperature=1))
    assert reasons(second) == ["not-stored", "removed", "new-draw", "new", "changed"]
    assert json.loads(cli("why", root, "second", "--json").stdout) == second.report
    assert "1 miss: `temperature` was added as 1" in cli("why", root).stdout


@pytest.mark.slow
def test_the_flag_that_an_explanation_names_makes_the_misses_hit(command, provider):
    def calls(inside):
        return [inside.ask(saying(f"Case {n} of job {uuid.uuid4()}.", user=uuid.uuid4().hex)) for n in range(3)]

    with command() as first:
        paid = calls(first)
    with command(offline=True) as second:
        calls(second)
    (flag,) = {each["flag"] for each in second.report["explanations"]}
    assert (second.status, "3 misses: `messages[0].content` holds another id; `user` differs" in second.summary) == (
        3,
        True,
    )
    option, field, mask, _, ignore = shlex.split(flag)
    assert (option, field) == ("--mask-in", "messages[0].content")
    with command(offline=True, mask=[mask], ignore=[ignore, "mistyped"]) as third:
        assert calls(third) == paid
    assert "No call matched mistyped" in third.summary


def test_an_agents_misses_are_grouped_under_the_first_call_that_diverged(block, provider, cli, root):
    def agent(inside, weather):
        turns = [{"role": "user", "content": "Plan my day."}]
        for result in ("calendar: empty", f"weather: {weather}", "trains: late", "done"):
            turns += [{"role": "assistant", "content": inside.ask({**ASK, "messages": turns})}]
            turns += [{"role": "tool", "content": result}]
        inside.ask({**ASK, "messages": turns})

    with block() as first:
        agent(first, "rain")
    with block() as second:
        agent(second, "sun")
    root_miss, *rest = second.report["explanations"]
    assert root_miss["differences"] == [{"path": "messages[4].content", "was": "weather: rain", "now": "weather: sun"}]
    assert (root_miss["follows"], [each["follows"] for each in rest]) == (None, [root_miss["key"]] * 2)
    assert "has 'sun' in place of 'rain'. 2 more followed from it" in cli("why", root).stdout


def test_a_412_outside_a_run_carries_the_line(block, provider, root):
    provider.will_send(replies.chat("The", "length"))
    with block() as first:
        first.ask()
    with httpx.Client(base_url=provider.url, transport=CacheTransport(Cache(root, offline=True))) as client:
        assert "only a run serves that" in client.post(CHAT, json=ASK).text
        assert "Why: `model` changed from 'm' to 'n'" in client.post(CHAT, json={**ASK, "model": "n"}).text
