"""Budgets hold with many calls in flight, and what was spent can be seen."""

import base64
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest

from cacheapp import Cache
from cacheapp.providers import estimates, requests
from tests.support import experiment, replies, running
from tests.support.asks import CHAT
from tests.support.programs import eventually
from tests.support.provider import BREAK
from tests.support.server import Server

# At gpt-4o's list price, each such reply costs $0.01, and its request is estimated at a little more.
COST = 0.01
USAGE = {"prompt_tokens": 0, "completion_tokens": 1000, "total_tokens": 1000}


def question(number, model="gpt-4o", **more):
    return experiment.asking(f"Question {number}", model=model, max_tokens=1000, **more)


def will_cost(provider, count, **more):
    for _ in range(count):
        provider.will_send({**replies.chat("Yes."), "usage": USAGE}, **more)


def at_once(ask, count):
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(ask, range(count)))


def limited(tmp_path, provider, **limits):
    return running.command(
        tmp_path / "cache", provider.url, tmp_path, **{name: [each] for name, each in limits.items()}
    )


@pytest.mark.slow
def test_a_run_stops_within_one_call_of_its_limit_and_the_next_resumes_for_free(tmp_path, provider):
    will_cost(provider, 40)
    with limited(tmp_path, provider, max_spend=0.095) as run:
        got = at_once(lambda number: run.ask(question(number)), 40)
    assert (got.count("Yes."), got.count(402), len(provider.calls), run.status) == (10, 30, 10, 4)
    assert "Refused 30 calls. --max-spend allows $0.095" in run.summary
    assert (run.report["spent"], run.report["exit_status"]) == (pytest.approx(0.1), 4)
    with limited(tmp_path, provider, max_spend=5) as run:
        assert at_once(lambda number: run.ask(question(number)), 40) == ["Yes."] * 40
    assert (run.counts(), len(provider.calls), run.status) == ((10, 30, 0), 40, 0)
    told = experiment.command("stats", tmp_path / "cache")
    assert re.search(r"Spent by model +gpt-4o: \$0.40, 40 calls", told)
    assert "Legacy" not in told


def test_a_background_job_is_charged_its_real_cost(tmp_path, provider):
    done = {**replies.responses("Yes."), "model": "gpt-4o", "usage": {"input_tokens": 0, "output_tokens": 60_000}}
    with limited(tmp_path, provider, max_spend=1) as run:
        for number in range(3):
            provider.will_send({"id": f"resp_{number}", "object": "response", "status": "queued", "output": []})
            provider.will_send(done | {"id": f"resp_{number}"})
            job = run.client.post("/v1/responses", json={"model": "gpt-4o", "input": str(number), "background": True})
            if job.is_success:
                run.client.get(f"/v1/responses/resp_{number}")
    assert (job.status_code, run.report["spent"], "estimate" in run.summary) == (402, pytest.approx(1.2), False)


def test_a_stream_that_broke_off_is_not_counted_as_free(tmp_path, provider):
    will_cost(provider, 1)
    provider.will_send([*replies.chat_events("Yes, and")[:2], BREAK])
    with limited(tmp_path, provider) as run:
        run.ask(question(1))
        with pytest.raises(httpx.RemoteProtocolError):
            run.ask(question(2, stream=True))
    assert "without 1 call of unknown price" in run.summary


def test_the_loser_of_a_race_reports_what_it_paid(tmp_path, provider):
    def spent():
        with Cache(tmp_path / "cache") as cache, cache.run() as run:
            cache.http_client().post(provider.url + CHAT, json=question(1))
        return run.report()["spent"]

    provider.will_send(
        {**replies.chat("No."), "usage": USAGE | {"completion_tokens": 5000}}, before=(go := threading.Event())
    )
    will_cost(provider, 1)
    with ThreadPoolExecutor() as threads:
        loser = threads.submit(spent)
        eventually(lambda: provider.calls)
        assert spent() == pytest.approx(COST)
        go.set()
        assert loser.result() == pytest.approx(5 * COST)


def test_max_calls_is_exact_and_hits_go_on(tmp_path, provider):
    with limited(tmp_path, provider, max_calls=5) as run:
        got = at_once(lambda number: run.ask(question(number, "local")), 20)
    assert (got.count(402), len(provider.calls), run.status) == (15, 5, 4)
    with limited(tmp_path, provider, max_calls=0) as run:
        assert [run.ask(question(number, "local")) for number in range(20)] == got
    assert len(provider.calls) == 5


@pytest.mark.slow
def test_a_call_with_no_price_is_refused_until_one_is_set(tmp_path, provider, cli):
    home = {"CACHEAPP_HOME": str(tmp_path / "home")}
    flags = {"env": home, "max_spend": [1]}
    with running.command(tmp_path / "cache", provider.url, tmp_path, **flags) as run:
        assert run.ask(question(1, "local")) == 402
        assert run.client.post("/v1/batches", json={"input_file_id": "f", "endpoint": CHAT}).status_code == 402
    assert (provider.calls, run.status) == ([], 4)
    assert "The price of local at 127.0.0.1" in run.summary
    cli("price", "local", "--input", "0", "--output", "1000", env={"CACHEAPP_DATABASE_URL": ""})
    with running.command(tmp_path / "cache", provider.url, tmp_path, **flags) as run:
        assert run.ask(question(1, "local")) == "Reply 1."
    assert "Spent $0.0070" in run.summary


def test_a_stream_with_no_token_counts_is_charged_an_estimate_and_an_error_nothing(tmp_path, provider):
    provider.will_send({"error": {"message": "Busy."}}, status=500)
    provider.will_send([each for each in replies.chat_events("word " * 4000) if b"usage" not in each])
    with limited(tmp_path, provider, max_spend=0.02) as run:
        statuses = [run.client.post(CHAT, json=question(number, stream=True)).status_code for number in range(3)]
    assert statuses == [500, 200, 402]
    assert "For 1 call that gave no token counts, that is an estimate." in run.summary


@pytest.mark.slow
def test_a_caller_who_gives_up_is_charged_the_estimate_and_holds_nobody_up(tmp_path, provider):
    will_cost(provider, 1, before=threading.Event())
    will_cost(provider, 2)
    with limited(tmp_path, provider, max_spend=0.015) as run:
        with pytest.raises(httpx.ReadTimeout):
            run.ask(question(0), timeout=6)
        assert [run.ask(question(number)) for number in (1, 2)] == ["Yes.", 402]


@pytest.mark.slow
def test_a_refresh_that_a_budget_stopped_goes_on_where_it_was(tmp_path, provider):
    def ask_all(**flags):
        with running.command(tmp_path / "cache", provider.url, tmp_path, **flags) as run:
            return [run.ask(question(number)) for number in range(3)], run

    ask_all()
    assert ask_all(refresh=True, max_calls=[2])[0] == ["Reply 4.", "Reply 5.", 402]
    assert "stopped early, so 1 hit had a reply from before it" in ask_all(offline=True)[1].summary
    got, second = ask_all(refresh=True, max_calls=[2])
    assert (got, second.status, "keeps the 2 new replies" in second.summary) == (
        ["Reply 4.", "Reply 5.", "Reply 6."],
        0,
        True,
    )
    assert ask_all(refresh=True)[0][0] == "Reply 7."


def test_each_prompt_of_a_list_is_estimated_to_get_a_reply():
    def tokens(prompt):
        where, body = requests.target("https://host.test/v1/completions"), {"prompt": prompt, "max_tokens": 10}
        return estimates.at_most(requests.read(where, where.route, {}, json.dumps(body).encode(), 0)).output

    assert list(map(tokens, ["a", ["a", "b"], [1, 2, 3], [[1], [2], [3]]])) == [10, 20, 10, 30]


def test_only_a_file_is_estimated_as_one():
    def tokens(content):
        where, body = requests.target(f"https://host.test{CHAT}"), json.dumps(experiment.asking(content)).encode()
        return estimates.at_most(requests.read(where, where.route, {}, body, 0)).input

    assert tokens("ACGT" * 50_000) > 100_000
    assert tokens(base64.b64encode(replies.PNG * 600).decode()) < 3_000


@pytest.fixture
def new_token(proxy, request):
    proxy.admin.delete("/caches/team/entries?all=true")
    name = re.sub(r"\W", "", request.node.name)[-60:].lstrip("_")

    def make(budget, suffix=""):
        made = proxy.admin.post("/tokens", json={"name": name + suffix, "role": "write", "budget": budget}).json()
        client = httpx.Client(base_url=f"{proxy.url}/proxy/team/paid", headers={"x-api-key": made["token"]}, timeout=30)
        request.addfinalizer(client.close)
        client.name, client.token = made["name"], made["token"]
        return client

    return make


def spent_by(proxy, name):
    return next(each["spent"] for each in proxy.admin.get("/tokens").json()["items"] if each["name"] == name)


def test_a_tokens_budget_refuses_misses_in_each_sdks_shape_and_hits_go_on(proxy, provider, new_token):
    client = new_token(0.025)
    will_cost(provider, 20)
    statuses = at_once(lambda number: client.post(CHAT, json=question(number)).status_code, 20)
    assert (statuses.count(200), statuses.count(402), len(provider.calls)) == (3, 17, 3)
    assert client.post(CHAT, json=question(statuses.index(200))).status_code == 200
    sent = []
    for sdk, base, ask in (
        (openai, "/v1", lambda made: made.chat.completions.create(**question("new"))),
        (anthropic, "", lambda made: made.messages.create(**question("new", "claude-haiku-4-5"))),
    ):
        http = sdk.DefaultHttpxClient(event_hooks={"request": [sent.append]})
        options = {"base_url": f"{proxy.url}/proxy/team/paid{base}", "api_key": client.token, "http_client": http}
        with pytest.raises(sdk.APIStatusError, match=r"has used its budget of \$0.025"):
            ask(sdk.Client(**options))
    assert len(sent) == 2
    assert spent_by(proxy, client.name) == pytest.approx(3 * COST)
    assert proxy.admin.patch(f"/tokens/{client.name}", json={"budget": 1}).json()["budget"] == 1
    assert client.post(CHAT, json=question("new")).status_code == 200


def test_an_unpriced_model_is_refused_only_under_a_budget_and_an_own_key_is_not_charged(proxy, provider, new_token):
    capped, free = new_token(5), new_token(None, "2")
    assert "is not known" in capped.post(CHAT, json=question(1, "local")).json()["error"]["message"]
    assert free.post(CHAT, json=question(1, "local")).status_code == 200
    own = {"Cacheapp-Token": capped.token, "x-api-key": "my-own"}
    assert capped.post(CHAT, json=question(2, "local"), headers=own).status_code == 200
    will_cost(provider, 2)
    assert [capped.post(CHAT, json=question(n), headers=each).status_code for n, each in enumerate([own, {}])] == [
        200
    ] * 2
    eventually(lambda: spent_by(proxy, capped.name) > 0)
    assert spent_by(proxy, capped.name) == pytest.approx(COST)


def test_another_token_does_not_share_a_refusal(proxy, provider, new_token):
    capped, free, gate = new_token(0.005), new_token(None, "2"), threading.Event()
    will_cost(provider, 1, before=gate)

    def waiting():
        return float(re.search(r"^cacheapp_proxy_waiting (.*)", proxy.admin.get(f"{proxy.url}/metrics").text, re.M)[1])

    with ThreadPoolExecutor(3) as threads:
        sent = []
        for count, (client, number) in enumerate([(capped, 1), (capped, 2), (free, 2)], 1):
            sent.append(threads.submit(client.post, CHAT, json=question(number)))
            eventually(lambda count=count: waiting() == count and provider.calls)
        gate.set()
    assert [each.result().status_code for each in sent] == [200, 402, 200]


def test_spend_is_shown_by_token_model_and_day_also_for_what_was_not_stored(proxy, provider, new_token):
    client = new_token(None)
    will_cost(provider, 1)
    provider.will_send({**replies.chat("Cut", "length"), "usage": USAGE})
    provider.will_send([*replies.chat_events("Unstored")[:-2], replies.event({"choices": [], "usage": USAGE})])
    for number in (1, 1, 2):
        client.post(CHAT, json=question(number))
    client.post(CHAT, json=question(3, stream=True), headers={"Cacheapp-Mode": "no-store"})
    eventually(lambda: spent_by(proxy, client.name) == pytest.approx(3 * COST))
    proxy.admin.delete("/caches/team/entries?all=true")
    (row,) = (each for each in proxy.admin.get("/caches/team/spend").json()["items"] if each["token"] == client.name)
    assert (row["model"], row["calls"], row["dollars"]) == ("gpt-4o", 3, pytest.approx(3 * COST))
    web = proxy.session()
    assert f"{client.name} 3 3,000 $0.0300" in web.words("/caches/team")
    assert row["day"] in web.words("/caches/team?spend=day").partition("By day")[2]
    labels = f'{{cache="team",model="gpt-4o",token="{client.name}"}}'
    assert f"cacheapp_spent_dollars_total{labels} 0.03" in proxy.admin.get(f"{proxy.url}/metrics").text
    assert f"{client.name}: $0.0300, 3 calls" in proxy.cli("stats", "team").stdout


def test_a_budget_is_set_on_the_command_line_and_on_the_tokens_page(proxy):
    def budget():
        return next(each["budget"] for each in proxy.admin.get("/tokens").json()["items"] if each["name"] == "capped")

    proxy.cli("token", "create", "capped", "--role", "write", "--budget", "$1,000")
    assert budget() == 1000
    web = proxy.session()
    page = re.search(r'href="([^"]+)">of \$1,000', web.get("/tokens").text)[1]
    assert web.submit(page, {"budget": "nan"}).status_code == 422
    web.submit(page, {"budget": "2.50"})
    assert budget() == 2.5
    proxy.cli("token", "budget", "capped", "--none")
    assert budget() is None


@pytest.mark.slow
def test_two_workers_share_a_budget_and_a_killed_one_is_charged_its_estimates(tmp_path, provider):
    def start():
        return Server(tmp_path / "home", "--workers", "2", env={"PROVIDER_KEY": "the-servers-key"})

    def ask(number):
        return httpx.post(
            f"{server.url}/proxy/team/paid{CHAT}", json=question(number), headers=key, timeout=60
        ).status_code

    server = start()
    try:
        server.api().post("/caches", json={"name": "team"})
        server.cli("upstream", "add", "paid", provider.url, "--key-env", "PROVIDER_KEY", "--cache", "team")
        key = {"x-api-key": server.cli("token", "create", "ann", "--role", "write", "--budget", "0.195").stdout.strip()}
        will_cost(provider, 5, before=threading.Event())
        with ThreadPoolExecutor(5) as threads:
            for number in range(5):
                threads.submit(ask, f"lost {number}")
            eventually(lambda: len(provider.calls) == 5)
            server.kill()
        server = start()
        will_cost(provider, 60)
        assert at_once(ask, 60).count(200) == 15
    finally:
        server.stop()
