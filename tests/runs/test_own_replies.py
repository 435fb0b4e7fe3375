"""A run owns its replies, whatever later lies under their keys."""

import csv
import io
import json
import re
import shlex
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from cacheapp import BadInput, Cache, CacheMiss, Pinned
from tests.support import experiment, replies, running, samples
from tests.support.asks import CHAT, STREAM
from tests.support.experiment import asking, command, run, text_of
from tests.support.programs import eventually, refusal, require, texts_in_r
from tests.support.programs import run as run_program
from tests.support.server import words

QUESTIONS = ["Tea?", "Jam?"]
MONDAY, FRIDAY = ["Reply 1.", "Reply 2."], ["Reply 3.", "Reply 4."]
PROGRAM = f"""
import json, sys, urllib.request
for question in sys.argv[2:]:
    body = json.dumps(dict(model="m", messages=[dict(role="user", content=question)]))
    print(json.load(urllib.request.urlopen(sys.argv[1] + "{CHAT}", body.encode()))["choices"][0]["message"]["content"])
"""


@pytest.fixture
def replay(provider):
    return lambda location, name, asked=QUESTIONS, **options: run(
        location, provider.url, asked, replay=name, **options
    )[1]


@pytest.fixture
def week(root, provider):
    run(root, provider.url, QUESTIONS, "monday")
    run(root, provider.url, QUESTIONS, "friday", read=False)
    return root


@pytest.fixture
def team(serve, tmp_path, monkeypatch):
    served = serve(tmp_path / "team", keep_prompts="on")
    served.address = served.server.url + served.url
    monkeypatch.setenv("CACHEAPP_TOKEN", served.server.admin_token)
    return served


def versions(root):
    return list(root.glob(".cacheapp/versions/*/*.rds"))


def publish(root, name, path):
    return re.search("digest ([0-9a-f]{64})", command("export", root, "--run", name, "-o", path))[1]


def test_after_a_refresh_each_run_replays_publishes_and_shows_its_own(week, replay, serve, tmp_path):
    served = serve(week)
    for name, got, other in (("monday", MONDAY, FRIDAY), ("friday", FRIDAY, MONDAY)):
        command("audit", path := tmp_path / f"{name}.zip", "--expect", publish(week, name, path))
        assert replay(week, name) == replay(path, name) == got
        page = served.web.get(f"{served.url}/runs/{name}")
        assert (got[0] in page.text, other[0] in page.text) == (True, False)
        entry = served.web.words(re.search(r'class="preview" dir="auto" href="([^"&]+)', page.text)[1])
        assert (got[0] in entry, f"Used by {name} stored it" in entry) == (True, True)
    assert [len(served.listed(run=name)) for name in ("monday", "friday")] == [0, 2]
    assert "2 are not among the cache's entries" in served.web.words(f"{served.url}/entries?run=monday")
    with pytest.raises(BadInput, match="a filter would miss them"):
        command("export", week, "--run", "monday", "--model", "m")
    sides = {"a": served.name, "b": served.name, "run_a": "monday", "run_b": "friday"}
    assert re.search("Different replies 2 .* The same in both 0", served.web.words("/compare", params=sides))


def test_putting_the_old_replies_back_changes_neither_run(week, replay, provider, tmp_path):
    before = publish(week, "friday", tmp_path / "before.zip")
    (batch,) = (week / ".cacheapp/trash").iterdir()
    command("restore", week, "--batch", batch.name, "--replace")
    assert run(week, provider.url, QUESTIONS)[1] == replay(week, "monday") == MONDAY
    assert publish(week, "friday", tmp_path / "after.zip") == before
    assert replay(tmp_path / "after.zip", "friday") == FRIDAY


def test_deleting_a_run_takes_the_versions_that_only_it_named(week, replay):
    assert "and 2 earlier versions" in command("runs", week, "--delete", "monday")
    assert (versions(week), replay(week, "friday")) == ([], FRIDAY)


def test_a_refresh_keeps_no_version_that_no_run_names(root, provider):
    Cache(root).put(samples.key(1), "Outside any run.")
    with Cache(root, read=False) as cache, cache.run():
        cache.fetch(samples.key(1), lambda: "New.")
    assert versions(root) == []


@pytest.mark.parametrize("is_pinned", [True, False])
@pytest.mark.slow
def test_a_size_limit_drops_unpinned_runs_before_entries_and_spares_a_pinned_one(team, provider, replay, is_pinned):
    asked = [f"Question {number}?" for number in range(12)]
    got = run(team.address, provider.url, asked, "paper")[1]
    if is_pinned:
        team.api.put(f"{team.url}/runs/paper/pin")
    run(team.address, provider.url, asked, "later", read=False, token=team.server.token("write"))
    command("trash", team.root, "--empty", "--yes")
    size = team.api.put(f"{team.url}/limit", json={"max_size": "1GB", "dry_run": True}).json()["preview"]["disk_bytes"]
    team.api.put(f"{team.url}/limit", json={"max_size": size - 20_000})
    eventually(lambda: "standing limit swept" in team.web.words("/log", params={"cache": team.name}))
    if is_pinned:
        assert replay(team.address, "paper", asked) == got
    else:
        eventually(lambda: not versions(team.root))
        assert len(list(team.root.glob("??/*.rds"))) == 12
        assert [each["name"] for each in team.api.get(f"{team.url}/runs").json()["items"]] == ["later"]


@pytest.mark.slow
@pytest.mark.parametrize("with_remote", [False, True])
def test_two_runs_that_stream_the_same_call_at_once_keep_what_they_got(team, provider, tmp_path, replay, with_remote):
    roots = [tmp_path / "one", tmp_path / ("two" if with_remote else "one")]
    flags, provider.gate = {"remote": [team.address]} if with_remote else {}, threading.Event()
    both_are_in = threading.Barrier(3)

    def experiment(number):
        (folder := tmp_path / f"report{number}").mkdir()
        with running.command(roots[number], provider.url, folder, name=f"run{number}", **flags) as inside:
            both_are_in.wait()
            return [text_of(inside.client.post(CHAT, json=STREAM))]

    with ThreadPoolExecutor() as pool:
        results = pool.map(experiment, range(2))
        both_are_in.wait()
        with suppress(AssertionError):
            eventually(lambda: len(provider.calls) == 2, seconds=45 if with_remote else 1)
        provider.gate.set()
        got = list(results)
    assert len({*got[0], *got[1]}) == len(provider.calls) == 1 + with_remote
    for number, name in enumerate(["run0", "run1"]):
        for place in [roots[number], *[team.root] * with_remote]:
            publish(place, name, tmp_path / "paper.zip")
            assert replay(tmp_path / "paper.zip", name, [STREAM]) == got[number]
    assert with_remote or run(roots[0], provider.url, [STREAM])[1] == got[0]


def calling(call_id):
    return replies.chat(
        "Looking.", "tool_calls", tool_calls=[{"id": call_id, "function": {"name": "f", "arguments": "{}"}}]
    )


@pytest.mark.parametrize(
    "first_replies",
    [
        [calling("call_ann"), calling("call_bob")],
        [replies.chat("Looking.", reasoning=text) for text in ("Hmm.", "Aha.")],
        [replies.chat("Looking.") | {"logprobs": [value]} for value in (-0.1, -0.2)],
    ],
)
@pytest.mark.slow
def test_replies_that_read_alike_conflict_and_each_run_stays_its_own(team, provider, tmp_path, first_replies):
    def agent(location, **options):
        with Cache(location, offline="replay" in options) as cache, cache.run(**options):
            return cache.http_client().post(provider.url + CHAT, json=asking("Go.")).json()

    for name, reply in zip(["ann", "bob"], first_replies, strict=True):
        provider.will_send(reply)
        agent(tmp_path / name, name=name)
        pushed = json.loads(command("push", tmp_path / name, team.address, "--json"))
    assert (pushed["already_there"], pushed["skipped"][0]["reason"], pushed["versions"]) == (0, "conflict", 1)
    assert re.search(r"\[-.+-\]", command("diff", tmp_path / "ann", tmp_path / "bob", status=1))
    for name, reply in zip(["bob", "ann"], reversed(first_replies), strict=True):
        command("pull", team.address, tmp_path / "third", "--run", name)
        assert agent(tmp_path / "third", replay=name) == agent(team.address, replay=name) == reply


def test_a_mirror_leaves_local_runs_their_replies(tmp_path, provider, replay):
    for name in ("mine", "theirs"):
        run(tmp_path / name, provider.url, QUESTIONS, name)
    command("pull", tmp_path / "theirs", tmp_path / "mine", "--mirror")
    assert (replay(tmp_path / "mine", "mine"), run(tmp_path / "mine", provider.url, QUESTIONS)[1]) == (MONDAY, FRIDAY)


@pytest.mark.parametrize(
    "ending", ["failed with exit status 1", "got no reply", pytest.param("was interrupted", marks=pytest.mark.slow)]
)
def test_the_name_of_a_run_that_stopped_short_is_refused(root, provider, tmp_path, ending):
    good = run(root, provider.url, QUESTIONS, "ci")[0]
    if "failed" in ending:
        with suppress(KeyError):
            run(root, provider.url, lambda ask: {}["early"], "ci")
    elif "no reply" in ending:
        provider.will_send({"error": {}}, status=401)
        run(root, provider.url, ["Gin?"], "ci")
    else:
        with running.command(root, provider.url, tmp_path, name="ci") as inside:
            inside.ask(asking("Tea?"))
            inside.process.kill()
        killed = json.loads(command("runs", root, "--json"))[0]["id"]
        assert "was interrupted" in command("export", root, "--run", killed, "-o", tmp_path / "killed.zip")
    for start in (["prune", root, "--keep-run"], ["export", root, "--run"], ["limit", root, "--pin"]):
        with pytest.raises(BadInput, match=f"{ending}.* succeeded is {good}"):
            command(*start, "ci")
    assert len(samples.entry_files(root)) == 2
    assert "No entry was removed" in command("prune", root, "--keep-run", good)


@pytest.mark.parametrize("change", ["edit", "edit and list", "drop", "drop its lines"])
def test_the_digest_covers_the_record(week, tmp_path, change):
    digest = publish(week, "monday", tmp_path / "paper.zip")
    zipfile.ZipFile(tmp_path / "paper.zip").extractall(folder := tmp_path / "unpacked")
    (header,) = folder.glob(".cacheapp/runs/*.json")
    header.unlink() if change == "drop" else header.write_text(
        header.read_text().replace('"command":["', '"command":["x')
    )
    if change == "edit and list":
        command("unfreeze", folder)
        command("freeze", folder)
    elif change == "drop its lines":
        listing = folder / ".cacheapp/SHA256SUMS"
        listing.write_text("".join(line for line in listing.read_text().splitlines(True) if "runs" not in line))
    assert "danger: drift" in command("audit", folder, "--expect", digest, status=1)
    with pytest.raises(BadInput, match="not the expected"):
        command("pull", folder, tmp_path / "copy", "--expect", digest)
    if change == "edit":
        assert json.loads(command("import", folder, tmp_path / "copy", "--json"))["skipped"][0]["reason"] == "drift"


@pytest.mark.slow
def test_a_zip_of_a_frozen_cache_has_its_digest_and_all_its_runs(week, replay, tmp_path):
    digest = command("freeze", week).split()[0]
    path = tmp_path / "all.zip"
    assert digest in command("export", week, "-o", path)
    assert (replay(path, "monday"), replay(path, "friday")) == (MONDAY, FRIDAY)
    command("pull", path, tmp_path / "copy", "--expect", digest)
    command("pull", week, tmp_path / "one", "--run", "monday", "--expect", publish(week, "monday", tmp_path / "m.zip"))
    assert replay(tmp_path / "copy", "monday") == replay(tmp_path / "one", "monday") == MONDAY


@pytest.mark.slow
def test_a_size_limit_spares_a_live_run_until_it_ends(team, provider):
    samples.plant(team.root, samples.key("old"))

    def program(ask):
        got = [ask(f"Question {number}?") for number in range(30)]
        team.api.put(f"{team.url}/limit", json={"max_size": "120kB"})
        eventually(lambda: "while a run is going" in (team.api.get(f"{team.url}/limit").json()["problem"] or ""))
        assert len(list(team.root.glob("??/*.rds"))) == len(got)
        assert "still going" in words(team.web.get(f"{team.url}/runs/live/publish"))

    run(team.root, provider.url, program, "live")
    eventually(lambda: len(list(team.root.glob("??/*.rds"))) < 30)


def test_a_pin_holds_by_path_and_after_the_cache_is_registered_anew(root, provider, serve, replay):
    run(root, provider.url, QUESTIONS, "paper")
    first = serve(root)
    first.api.put(f"{first.url}/runs/paper/pin")
    first.web.submit(f"{first.url}/unregister")
    samples.plant(root, samples.key("old"))
    assert "Moved 1 entry" in command("prune", root, "--max-size", "1B")
    again = serve(root)
    assert again.api.post(f"{again.url}/prune", json={"max_size": 1}).json()["removed"] == 0
    assert replay(root, "paper") == MONDAY
    with pytest.raises(Pinned, match="Unpin it first"):
        command("runs", root, "--delete", "paper")


def test_a_clear_or_delete_of_pinned_replies_says_so_and_asks(team, provider, replay):
    run(team.root, provider.url, QUESTIONS, "paper")
    command("limit", team.root, "--pin", "paper")
    key = next(team.root.glob("*/*.rds")).stem
    for place in (team.root, team.address):
        assert "takes 2 replies of the pinned run paper" in command("clear", place, answer="n\n", status=1)
        assert "takes 1 reply of the pinned run" in command("delete", place, key, answer="n\n", status=1)
        with pytest.raises(Pinned):
            Cache(place).clear()
    assert team.api.delete(team.entry(key)).json()["code"] == "pinned"
    assert team.server.api(team.server.token("write")).delete(f"{team.entry(key)}?pinned=true").status_code == 403
    assert "takes 2 replies of the pinned run" in team.web.words(f"{team.url}/clear")
    assert "Remove all the same" in words(team.web.submit(f"{team.url}/remove", {"key": key}))
    assert replay(team.root, "paper") == MONDAY
    assert "That took 1 reply" in words(team.web.submit(f"{team.url}/remove", {"key": key, "pinned": "1"}))
    with pytest.raises(BadInput, match=r"1 reply moved to the trash\. To undo that: cacheapp restore"):
        replay(team.root, "paper")


def test_nobody_can_change_the_record_of_a_run_that_has_ended(team, provider):
    path = f"{team.url}/runs/{run(team.address, provider.url, QUESTIONS)[0]}"
    header, (call, _) = team.api.get(path).json(), team.api.get(f"{path}/calls").json()["items"]
    assert team.api.put(path, json=header | {"ended": None}).status_code == 409
    assert team.api.post(f"{path}/calls", json={"items": [call | {"reply": "0" * 64}]}).status_code == 409
    assert team.api.put(path, json=header | {"command": ["other"]}).is_success
    assert team.api.get(path).json() == header


@pytest.mark.parametrize("asked", [QUESTIONS[:1], [*QUESTIONS, "Tea?"], ["Tea?", "Jam?", "Gin?"]])
def test_a_replay_that_asks_for_less_or_for_anything_else_fails(week, replay, provider, asked):
    run(week, provider.url, ["Gin?", "Tea?", "Tea?"])
    with pytest.raises(CacheMiss, match="The replay differs"):
        replay(week, "monday", asked)


@pytest.mark.slow
def test_the_printed_commands_work_as_they_stand(cli, provider, tmp_path):
    (tmp_path / "eval.py").write_text(PROGRAM)
    (tmp_path / "out dir").mkdir()
    who = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in (["init"], ["add", "eval.py"], [*who, "commit", "-m", "Add the eval"]):
        run_program([require("git"), *step], cwd=tmp_path)
    program = [sys.executable, "eval.py", provider.url, *QUESTIONS]
    first = cli("run", "--name", "paper", "--no-prompts", "--ignore", "user", *program).stdout
    cli("run", "--refresh", "--ignore", "user", *program)
    for file in ("out dir/paper.zip", "calls.jsonl"):
        for line in re.findall(r"it: (.*)", cli("export", "llm-cache", "--run", "paper", "-o", file).stdout):
            printed = cli(*shlex.split(line)[1:]).stdout
        assert printed == first
    assert "did not ask for 1 call" in cli("run", "--replay", "paper", *program[:-1], status=3).stderr
    assert "takes its rules" in refusal(cli("run", "--replay", "paper", "--one-draw", *program, status=2))
    header = json.loads(cli("runs", "llm-cache", "--json").stdout)[-1]
    assert (len(header["commit"]), header["tree_changed"], header["clients"][0][:13]) == (40, False, "Python-urllib")
    assert len(provider.calls) == 4


def test_publishing_says_when_a_run_cannot_be_replayed(root, provider, serve, tmp_path):
    provider.will_send({"error": {}}, status=400)
    run(root, provider.url, QUESTIONS, "paper")
    told = "cannot be replayed in full: no reply was kept for 1 call"
    assert told in command("export", root, "--run", "paper", "-o", tmp_path / "paper.zip")
    served = serve(root)
    page = served.web.words(f"{served.url}/runs/paper/publish")
    (tmp_path / "page.zip").write_bytes(served.web.get(f"{served.url}/export?run=paper&format=zip").content)
    command("audit", tmp_path / "page.zip", "--expect", re.search("[0-9a-f]{64}", page)[0])
    assert told in page
    with pytest.raises(CacheMiss, match="did not ask for 1 call"):
        run(root, provider.url, QUESTIONS[1:], replay="paper")


def test_the_calls_of_a_run_are_a_table(week, provider):
    provider.will_send({"error": {}}, status=500)
    provider.will_send(replies.chat("=1+1"))
    run(week, provider.url, ["Tea?", "Tea?", "Tea?"], "third")
    monday = list(map(json.loads, command("export", week, "--run", "monday", "--calls").splitlines()))
    assert [(row["question"], row["text"], row["tokens"]) for row in monday] == [
        ("Tea?", MONDAY[0], 18),
        ("Jam?", MONDAY[1], 18),
    ]
    rows = csv.DictReader(io.StringIO(command("export", week, "--run", "third", "--calls", "--format", "csv")))
    assert [(row["question"], row["outcome"], row["draw"], row["text"]) for row in rows] == [
        ("Tea?", "hit", "0", FRIDAY[0]),
        ("Tea?", "uncached", "1", ""),
        ("Tea?", "miss", "1", "'=1+1"),
    ]


def test_the_causes_of_a_run_stay_as_they_were_told(root, provider, serve):
    def why(name):
        return [each["message"] for each in json.loads(command("why", root, name, "--json"))["explanations"]]

    for name in ("red", "green", "blue"):
        run(root, provider.url, [asking("Tea?", system=f"You are a {name} waiter.")], name)
    told, served = why("blue"), serve(root)
    assert ("green" in told[0], "red" in told[0]) == (True, False)
    run(root, provider.url, [asking("Tea?", system="You are a green waiter.")], read=False)
    command("clear", root, "--yes")
    assert why("blue") == told
    assert served.api.get(f"{served.url}/runs/blue/why").json()["explanations"][0]["message"] == told[0]


def test_parallel_runs_report_nothing_as_removed(root, provider):
    provider.gate = threading.Event()
    with ThreadPoolExecutor() as pool:
        results = [pool.submit(run, root, provider.url, QUESTIONS) for _ in range(2)]
        eventually(lambda: provider.calls)
        provider.gate.set()
    for result in results:
        assert "removed" not in command("why", root, result.result()[0])


class TestARecordingIsARun:
    @pytest.fixture
    def traced(self, served):
        """Its first step has no key, so that only its model and text match it to an entry."""
        recording = json.loads(samples.RECORDING.read_text("utf-8"))
        del recording["steps"][0]["params_sent"]
        served.web.submit(f"{served.url}/attach", files={"recording": ("trace", json.dumps(recording))})
        served.calls = served.api.get(f"{served.url}/runs/trace/calls").json()["items"]
        return served

    def test_it_owns_an_entry_that_was_matched_by_text(self, traced):
        assert traced.calls[0]["key"] in [each["key"] for each in traced.listed(run="trace")]
        assert "Used by trace" in traced.web.words(traced.entry(traced.calls[0]["key"]))

    def test_its_hit_rate_is_that_of_the_summary(self, traced):
        rate = re.search(r"Hit rate (\S+%)", traced.web.words(traced.url))[1]
        assert f"Hit rate {rate}" in traced.web.words(f"{traced.url}/runs/trace")

    def test_its_export_is_refused_before_it_begins_if_an_entry_is_missing(self, traced):
        traced.api.delete(traced.entry(traced.calls[1]["key"]))
        refused = traced.api.get(f"{traced.url}/export?run=trace&format=zip")
        assert (refused.status_code, "moved to the trash" in refused.json()["detail"]) == (409, True)

    def test_its_prompts_go_into_a_zip_and_an_import(self, traced, serve, tmp_path):
        (path := tmp_path / "run.zip").write_bytes(traced.api.get(f"{traced.url}/export?run=trace&format=zip").content)
        assert {bool(json.loads(line)["prompt"]) for line in command("export", path).splitlines()} == {True}
        for name, form in (("keeps", {"keep_prompts": "on"}), ("drops", {})):
            target = serve(tmp_path / name, **form)
            told = words(target.web.submit(f"{target.url}/import", {"source": traced.name}))
            assert any(each["prompt"] for each in target.listed(run="trace")) == bool(form)
            assert ("were left out" in told) != bool(form)

    def test_a_zip_of_the_whole_cache_has_all_its_replies(self, traced, tmp_path):
        (path := tmp_path / "all.zip").write_bytes(traced.api.get(f"{traced.url}/export?format=zip").content)
        assert "Wrote" in command("export", path, "--run", "trace", "-o", tmp_path / "run.zip")

    def test_its_pin_holds_by_path(self, traced):
        traced.api.put(f"{traced.url}/runs/trace/pin")
        command("prune", traced.root, "--max-size", "1B")
        assert traced.api.get(f"{traced.url}/export?run=trace&format=zip").is_success
        assert traced.calls[0]["key"] in {path.stem for path in traced.root.glob("*/*.rds")}


def test_r_loads_the_replies_of_a_published_run_that_was_refreshed_since(tmp_path, provider):
    _, got = experiment.run(tmp_path / "cache", provider.url, ["One", "Two"], "paper")
    experiment.run(tmp_path / "cache", provider.url, ["One", "Two"], "later", read=False)
    experiment.command("export", tmp_path / "cache", "--run", "paper", "-o", tmp_path / "paper.zip")
    assert texts_in_r(tmp_path / "paper.zip", tmp_path) == got
