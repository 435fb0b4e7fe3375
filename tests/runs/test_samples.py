"""Each call gets a sample of its own, and a rerun gives it the same one."""

import json
import os
import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from cacheapp import Cache, CacheMiss, CacheTransport, CacheWarning
from cacheapp.core.jsontext import Node
from cacheapp.providers import APIS, sampling
from cacheapp.runs.config import Config
from cacheapp.runs.flags import RunFlags
from cacheapp.runs.log import log_of
from cacheapp.runs.replicates import replicate_in, says_it_resumes
from cacheapp.runs.starting import choose_start
from cacheapp.stores.opener import open_store
from tests.support import replies
from tests.support.asks import ASK, CHAT, RESPONSES, is_hit
from tests.support.experiment import asking, command, run, text_of
from tests.support.programs import eventually
from tests.support.provider import Provider

PRELUDE = f"""
import asyncio, json, os, random, sys, time, urllib.request

def ask(question="Name a prime.", **fields):
    time.sleep(random.random() / 30)
    body = json.dumps(dict(model="m", messages=[dict(role="user", content=question)], **fields))
    answer = urllib.request.urlopen(os.environ["URL"] + "{CHAT}", body.encode())
    return json.load(answer)["choices"][0]["message"]["content"]
"""


@pytest.fixture
def python(cli, provider, tmp_path):
    """Runs a program that has `ask`, with `cacheapp run`."""

    def call(code, *arguments, flags=(), env=None, **options):
        name = f"eval{abs(hash(code))}.py"
        if not (tmp_path / name).exists():
            (tmp_path / name).write_text(PRELUDE + code)
        return cli("run", *flags, sys.executable, name, *arguments, env={"URL": provider.url, **(env or {})}, **options)

    return call


@pytest.mark.parametrize(
    ("line", "replicate"),
    [
        ("eval.py --seed 3", "3"),
        ("eval.py --random-seed=3 --workers 4", "3"),
        ("eval.py --randomSeed -3", "-3"),
        ("eval.py train.seed=3 lr=1", "3"),
        ("eval.py --trial_id b", "b"),
        ("eval.py -T seed=3", "3"),
        ("eval.py --seeds 1 2 --limit 5", "1,2"),
        ("eval.py data.csv 3", "3"),
        ("eval.py --random-state 3", "3"),
        ("eval.py --seed_everything 3", "3"),
        ("eval.py --seeds 0:5", "0:5"),
        ("eval.py --config configs/seed3.yaml --out seed3.json", "3"),
        ("eval.py --data split_seed42.jsonl --config seed3.yaml", "42,3"),
        ("timeout 600 python eval.py", ""),
        ("eval.py --workers 4 --trials 9 --num-seeds 2 --seed-file a.txt --epochs=8 -n 2", ""),
    ],
)
def test_a_commands_seed_is_its_replicate(line, replicate):
    assert (
        replicate_in(["python", *line.split()]).name == replicate_in(["bash", "-c", f"python {line}"]).name == replicate
    )


@pytest.mark.parametrize(
    "line",
    [
        "bash -c 'python eval.py --seed 3; echo done'",
        "bash -euo pipefail -c 'python eval.py --seed 3 2>&1|tee log'",
        "bash -l -c 'export SEED=3; python eval.py'",
        "bash -c 'for seed in $(seq 3 9); do python eval.py; done'",
        "make eval 'ARGS=--seed 3'",
    ],
)
def test_a_seed_is_found_within_a_script(line):
    assert replicate_in(shlex.split(line)).name == "3"


@pytest.mark.parametrize(
    ("api", "body", "samples"),
    [
        ("generate", {"parameters": {"do_sample": False}}, False),
        ("generate", {"parameters": {"do_sample": False, "temperature": 0.8}}, True),
        ("bedrock-invoke", {"text_prompts": [], "seed": 0}, True),
        ("chat", {"seed": 0}, False),
        ("ollama", {"temperature": 0}, True),
        ("ollama", {"options": {"temperature": 0}}, False),
    ],
)
def test_a_call_is_sampled_if_its_server_samples(api, body, samples):
    assert sampling.is_sampled(APIS[api], Node(body)) == samples


def test_a_variable_gives_the_replicate_too_and_a_command_may_say_that_it_resumes():
    variables = {"PL_GLOBAL_SEED": "7", "PYTHONHASHSEED": "1", "REPLICATE_API_TOKEN": "r8", "SHLVL": "2"}
    assert replicate_in(["python", "eval.py"], variables) == ("7", "PL_GLOBAL_SEED")
    in_array = {"SLURM_ARRAY_TASK_ID": "4"}
    assert [replicate_in(["eval.py", *seed], in_array).name for seed in ([], ["--seed=4"], ["--data-seed=42"])] == [
        "4",
        "4",
        "42,4",
    ]
    assert replicate_in(["eval.py", "--seed=4", "--data-seed=5"], in_array).name == "4,5,4"
    assert replicate_in(["eval.py", "--seed=4"], {"LSB_JOBINDEX": "0"}).name == "4"
    secret = [replicate_in(["eval.py"], {"TOTP_SEED": f"JBSWY3DPEHPK3PX{last}"}).name for last in "PQ"]
    assert (len(set(secret)), "JBSW" in "".join(secret)) == (2, False)
    words = [
        "--resume",
        "--resume-from=x",
        "resume=true",
        "eval-retry",
        "--no-resume",
        "resume=false",
        "--max-retries",
        "resumes.csv",
    ]
    assert [says_it_resumes(["program", word]) for word in words] == [True] * 4 + [False] * 4


@pytest.mark.slow
def test_seeds_are_independent_runs_and_each_replays(python, provider):
    code = "print(ask(), ask(), '|', ask(temperature=0), ask(seed=1))"
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda seed: python(code, *seed), [["--seed", "1"], ["--seed", "2"], ["3"]]))
    sampled, fixed = zip(*(each.stdout.split("|") for each in runs), strict=True)
    assert (len(set(re.findall(r"\d+", "".join(sampled)))), len(set(fixed))) == (6, 1)
    assert runs[0].stderr.startswith("cacheapp: Replicate 1, from --seed.")
    paid = len(provider.calls)
    assert python(code, "--workers", "4", "--seed=2", flags=["--offline"]).stdout == runs[1].stdout
    assert python(code, env={"SEED": "3"}).stdout == python(code, flags=["--replicate=3"]).stdout == runs[2].stdout
    assert len(provider.calls) == paid
    assert python(code, "1", flags=["--replicate="]).stdout == python(code).stdout != runs[0].stdout


@pytest.mark.slow
def test_a_number_that_may_be_a_seed_is_pointed_out(python):
    lines = ["--verbose 1 --workers 1", "--verbose 1 --workers 2", "--verbose 2 --workers 2"]
    lines += ["--run 1 --out out1.json", "--run 2 --out out2.json"]
    told = [re.findall(r"as in `(.*)`", python("ask()", *line.split()).stderr) for line in lines]
    assert told == [[], [], ["--verbose 2"], [], ["--run 2"]]


def test_what_continues_a_refresh_is_a_refresh(root):
    store, command = open_store(root, "write"), ["inspect", "eval", "task.py"]
    stopped = choose_start(store, RunFlags(refresh=True), Config(), None, command, None).new_run(
        store, None, command, ""
    )
    log_of(store).save_header(stopped.finish(130).header)
    assert choose_start(store, RunFlags(), Config(), None, ["inspect", "eval-retry", "a.eval"], None).flags.refresh


CHECKPOINTED = """
done = open("done").read().splitlines() if os.path.exists("done") else []
for number in range(len(done), 6):
    if number == 3 and not done:
        sys.exit(1)
    print(ask("Warm up." if number == 0 else "Name a prime."), file=open("done", "a"), flush=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("says_so", [True, False])
def test_a_program_that_resumes_gets_new_samples_or_is_told(python, tmp_path, says_so):
    python(CHECKPOINTED, status=1)
    resumed = python(CHECKPOINTED, *["--resume"] * says_so)
    if not says_so:
        flag = re.search(r"those are duplicates: run it with (--continue \S+)", resumed.stderr)[1]
        (tmp_path / "done").write_text("".join((tmp_path / "done").read_text().splitlines(True)[:3]))
        python(CHECKPOINTED, flags=flag.split())
    assert len(set((tmp_path / "done").read_text().splitlines())) == 6


@pytest.mark.parametrize(
    ("earlier", "line", "continued"),
    [
        (["eval.py !", "other.py"], "eval.py --resume", 0),
        (["eval.py !", "other.py !"], "eval.py --resume", 0),
        (["eval.py --task a !", *(f"eval.py --task b{n} !" for n in range(25))], "eval.py --task a --resume", 0),
        (["eval.py --workers 4", "eval.py --workers 9 !", "other.py"], "eval.py --workers 4 --resume", 1),
        (["eval.py !", "eval.py --api-key tulip --resume"], "eval.py --api-key tulip --resume", 0),
        (["eval.py !", "eval.py --resume", "eval.py --limit 5 !"], "eval.py --resume", 0),
        (["-m inspect eval task.py", "other.py !"], "-m inspect eval-retry a.eval", 0),
        (["eval.py !", "eval.py"], "eval.py --resume", None),
        (["eval.py -j 8 !", "eval.py -j 4 --resume !"], "eval.py -j 8 --resume", 1),
        (["eval.py -j 8 !", "eval.py -j 4"], "eval.py -j 4 --resume", None),
        (["other.py --seed 7 !"], "eval.py --resume", None),
    ],
)
def test_a_command_that_resumes_finds_its_own_run_whatever_ran_since(root, earlier, line, continued):
    def begin(line):
        command = ["python", *line.removesuffix(" !").split()]
        return choose_start(store, RunFlags(), Config(), None, command, None).new_run(store, None, command, "command")

    store, ids = open_store(root, "write"), []
    for each in earlier:
        header = begin(each).finish(int(each.endswith("!"))).header
        log_of(store).save_header(header)
        ids.append(header.id)
    assert begin(line).header.flags.continues == (None if continued is None else ids[continued])


AT_ONCE = {
    "threads": "from concurrent.futures import ThreadPoolExecutor as P\nfound = [*P(8).map(ask, ['Hello?'] * 8)]",
    "pool": "from multiprocessing.pool import ThreadPool\nfound = ThreadPool(8).map(ask, ['Name a prime.'] * 8)",
    "processes": """
import subprocess
if sys.argv[1:]:
    sys.exit(print(ask()))
children = [subprocess.Popen([sys.executable, __file__, "one"], stdout=subprocess.PIPE, text=True) for _ in range(8)]
found = [each.communicate()[0].strip() for each in children]
""",
    "multiprocessing": """
import multiprocessing
def one(found, place):
    found[place] = int(ask()[6:-1])
shared = multiprocessing.Array("i", 8)
children = [multiprocessing.get_context("fork").Process(target=one, args=(shared, place)) for place in range(8)]
for step in ("start", "join"):
    [getattr(each, step)() for each in children]
found = shared[:]
""",
    "asyncio": """
import httpx
async def one(client):
    await asyncio.sleep(random.random() / 30)
    answer = await client.post(os.environ["URL"] + "/v1/chat/completions", json=dict(model="m", messages=[]))
    return answer.json()["choices"][0]["message"]["content"]
async def best():
    async with httpx.AsyncClient() as client:
        return await asyncio.gather(*(one(client) for _ in range(8)))
found = asyncio.run(best())
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("way", AT_ONCE)
def test_best_of_n_and_its_judge_replay_exactly(python, cli, provider, way):
    code = AT_ONCE[way] + "\nprint(found, ask(f'Which is best? {found}'))"
    first = python(code).stdout
    cli(
        "export",
        "llm-cache",
        "--run",
        json.loads(cli("runs", "llm-cache", "--json").stdout)[0]["id"],
        "-o",
        "calls.jsonl",
    )
    again = [python(code, flags=flags).stdout for flags in ([], ["--offline"], ["--offline", "--cache=calls.jsonl"])]
    assert (again, len(provider.calls)) == ([first] * 3, 9)


def test_callers_keep_their_draws_in_a_block_too(root, provider):
    def program(order):
        def in_turn(ask):
            def one(number):
                eventually(lambda: len(done) == order.index(number))
                found = ask("Name a prime.")
                done.append(number)
                return found

            done = []
            with ThreadPoolExecutor(4) as pool:
                return list(pool.map(one, range(4)))

        return in_turn

    assert run(root, provider.url, program([0, 1, 2, 3]))[1] == run(root, provider.url, program([2, 0, 3, 1]))[1]


TESTS = """
import pytest

@pytest.fixture(scope="session")
def shared():
    return ask()

@pytest.mark.parametrize("name", "abc")
def test_one(name, shared):
    got = f"{shared} {ask()}"
    if not os.path.exists(name):
        open(name, "w").write(got)
    assert open(name).read() == got
"""


@pytest.mark.slow
def test_each_test_replays_its_own_alone_in_any_order_and_on_xdist(cli, provider, tmp_path):
    (tmp_path / "test_it.py").write_text(PRELUDE + TESTS)
    for flags, chosen in [
        ([], []),
        (["--offline"], ["test_it.py::test_one[b]"]),
        (["--offline"], ["test_it.py::test_one[c]", "test_it.py::test_one[a]"]),
        (["--offline"], ["-n", "3"]),
    ]:
        cli("run", *flags, sys.executable, "-m", "pytest", "-q", *chosen, env={"URL": provider.url})
    assert len({(tmp_path / name).read_text() for name in "abc"}) + 1 == len(provider.calls) == 4


NOTEBOOK = """
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance(user_ns={"ask": ask})
cells = ["first = ask()", "second = ask()", "print(first, second, ask(first + second))"]
for number in sys.argv[1].split(",")[1:]:
    shell.run_cell(cells[int(number)]).raise_error()
"""


@pytest.mark.slow
def test_a_cell_that_is_run_again_gets_its_replies_again(python, provider, tmp_path):
    env = {"IPYTHONDIR": str(tmp_path / "ipython")}
    first = python(NOTEBOOK, "cells,1,0,0,1,2,0,1,2", env=env).stdout.splitlines()
    assert first == ["Reply 2. Reply 1. Reply 3."] * 2 == python(NOTEBOOK, "cells,0,1,2,2", env=env).stdout.splitlines()
    assert len(provider.calls) == 3


INSPECT = """
import secrets, types
module = sys.modules["inspect_ai.log._samples"] = types.ModuleType("samples")
ask("A changed Inspect breaks nothing.")
for epoch in map(int, sys.argv[1].split(",")[1:]):
    module.sample_active = lambda: types.SimpleNamespace(task="t", sample=types.SimpleNamespace(id=1), epoch=epoch)
    code = secrets.token_hex(4)
    print(epoch, answer := ask(), ask(f"[BEGIN SUBMISSION ({code})]\\n{answer}\\n[END SUBMISSION ({code})]"))
"""


@pytest.mark.slow
def test_an_epoch_is_a_scope_and_the_graders_code_is_left_out(python, provider):
    first = python(INSPECT, "epochs,1,2,3").stdout.splitlines()
    assert python(INSPECT, "epochs,3,1", flags=["--offline"]).stdout.splitlines() == [first[2], first[0]]
    assert len(provider.calls) == 7


@pytest.mark.slow
def test_a_list_that_is_made_from_a_set_hits(python, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    code = "print(ask(required=list(set('abcdefghij'))))"
    assert python(code).stdout == python(code, flags=["--offline"]).stdout


def llama(name):
    return {
        "/v1/models": {"data": [{"id": "m", "owned_by": "llamacpp", "meta": {"size": 1}}]},
        "/props": {"model_path": name},
    }


@pytest.mark.parametrize(
    "serving",
    [
        llama,
        lambda name: llama("base") | {"/lora-adapters": [{"path": "tuned.gguf", "scale": "AB".index(name)}]},
        lambda name: {"/v1/models": {"data": [{"id": "m", "root": name, "created": os.urandom(1)[0]}]}},
        lambda name: {
            "/v1/models": {"data": [{"id": "other:latest"}, {"id": "m:latest"}]},
            "/api/tags": {"models": [{"name": "m:latest", "digest": name}]},
        },
    ],
    ids=["llama.cpp", "LoRA", "vLLM", "Ollama"],
)
def test_other_weights_behind_one_name_are_another_model(root, provider, serving):
    got = []
    for name in "ABA":
        provider.says, provider.asked = serving(name), []
        got.append(run(root, provider.url, ["Tea?", "Jam?"], name)[1][0])
        assert provider.asked.count("/v1/models") == 1
    assert (got, "has other weights" in command("why", root, "B")) == (["Reply 1.", "Reply 3.", "Reply 1."], True)
    provider.says = {}
    assert run(root, provider.url, ["Tea?", "Jam?"], replay="B")[1][0] == "Reply 3."
    with Cache(root, offline=True) as cache, cache.run():
        assert "Reply 1." in cache.http_client().post(provider.url + CHAT, json=asking("Tea?")).text


def test_an_alias_never_gives_one_servers_replies_for_anothers(root, provider):
    tuned, rules = Provider(), {"alias": {"127.0.0.1": "local"}}
    provider.says, tuned.says = llama("base"), llama("tuned")
    tuned.will_send(replies.chat("Tuned."))

    def ask(*servers, offline=False):
        with Cache(root, offline=offline) as cache, cache.run(**rules):
            return [text_of(cache.http_client().post(each.url + CHAT, json=asking("Tea?"))) for each in servers]

    try:
        assert (ask(provider), ask(provider, tuned)) == (["Reply 1."], ["Reply 1.", "Tuned."])
    finally:
        tuned.stop()
    assert ask(tuned, provider, offline=True) == ["Tuned.", "Reply 1."]


def test_an_embedding_server_that_takes_no_model_is_asked_for_its_own(root, provider):
    def embed(model, vector):
        provider.says = {"/info": {"model_id": model}}
        provider.will_send(json.dumps([vector]).encode())
        with Cache(root) as cache, cache.run():
            return cache.http_client().post(f"{provider.url}/embed", json={"inputs": ["Tea?"]}).json()[0]

    assert [embed("bge", [0.1]), embed("e5", [0.2]), embed("bge", [0.3])] == [[0.1], [0.2], [0.1]]
    provider.reset()
    embed(None, [0.4])
    with pytest.warns(CacheWarning, match="could not be checked"):
        assert embed(None, [0.5]) == [0.4]


def test_a_server_that_is_busy_or_loading_never_passes_for_the_weights_before(root, provider):
    def reply(name, *statuses):
        provider.says = llama(name) | {"statuses": list(statuses)}
        return run(root, provider.url, ["Tea?"])[1][0]

    assert [reply("A", 429), reply("B", 500), reply("A")] == ["Reply 1.", "Reply 2.", "Reply 1."]
    assert [reply("C", 503), reply("D", 503)] == ["Reply 3.", "Reply 4."]
    with pytest.warns(CacheWarning, match="could not be checked. They are taken to be those of"):
        assert reply("A", 500, 500, 500) == "Reply 1."


def test_a_local_image_is_keyed_by_its_content(root, provider, tmp_path):
    frame, got = tmp_path / "a frame.png", []
    for content in (b"cat", b"dog", b"cat"):
        frame.write_bytes(content)
        got += run(root, provider.url, [asking([{"type": "image_url", "image_url": {"url": frame.as_uri()}}])])[1]
    assert got == ["Reply 1.", "Reply 2.", "Reply 1."]


def test_a_run_warns_where_the_provider_holds_what_it_cannot_know(root, provider):
    def turns(*bodies):
        with Cache(root) as cache, cache.run():
            for body in bodies:
                cache.http_client().post(provider.url + RESPONSES, json={"model": "m", "input": "Hi."} | body)

    turns({"conversation": "conv_1"}, {})
    with pytest.warns(CacheWarning, match="a conversation that began before it"):
        turns({"conversation": "conv_1"})
    provider.will_send({"error": {"code": "previous_response_not_found"}}, status=400)
    with pytest.warns(CacheWarning, match="may have forgotten"):
        turns({}, {"previous_response_id": "resp_1"})


def test_a_named_scope_is_part_of_a_graders_key(root, provider):
    graded = asking("[BEGIN DATA (0123abcd)]")
    for scope, expected in (("a", "Reply 1."), ("b", "Reply 2."), ("a", "Reply 1.")):
        with Cache(root) as cache, cache.run():
            sent = cache.http_client().post(provider.url + CHAT, json=graded, headers={"Cacheapp-Scope": scope})
        assert expected in sent.text


def test_a_run_on_a_local_server_replays_at_another_port(root, provider):
    provider.says, elsewhere = llama("/models/a.gguf"), "http://localhost:1"
    got = run(root, provider.url, ["Tea?", "Tea?"], "final")[1]
    assert run(root, elsewhere, ["Tea?", "Tea?"], replay="final")[1] == got
    alias = {"alias": {"127.0.0.1": "local", "localhost": "local"}}
    assert run(root, elsewhere, ["Tea?", "Tea?"], offline=True, rules=alias)[1] == got
    assert run(root, elsewhere, ["Tea?"], offline=True)[1] == [412]


def test_an_agents_random_call_id_is_named_as_the_cause(root, provider, tmp_path, monkeypatch):
    def agent(ask):
        ask(body := asking("Tea?"))
        call = {"id": f"call_{os.urandom(12).hex()}", "type": "function", "function": {"name": "f", "arguments": "{}"}}
        body["messages"] += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call["id"]}]
        ask(body)

    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        run(root, provider.url, agent)
    assert "`messages[2].tool_call_id`" in command("why", root, "--save")
    assert "tool_call_id" in (tmp_path / "cacheapp.toml").read_text()


@pytest.mark.slow
def test_each_projects_default_folder_is_its_own_and_shows_own_prices(python, cli, tmp_path):
    python("ask()")
    cli("price", "m", "--input", "1000000", "--output", "0")
    assert json.loads(cli("runs", "llm-cache", "--json").stdout)[0]["spent"] > 0
    assert "unknown" not in cli("stats", "llm-cache").stdout
    cli("add", "llm-cache")
    assert [each["name"][-10:] for each in json.loads(cli("list", "--json").stdout)] == ["-llm-cache"]


@pytest.mark.slow
def test_a_file_of_weights_goes_by_its_content(python, provider, tmp_path):
    got = []
    for name, matrix in [("model", b"A"), ("model", b"B"), ("moved", b"A")]:
        (path := tmp_path / f"{name}.gguf").write_bytes(bytes(100_000) + matrix * 2_000 + bytes(4_000_000))
        provider.says = llama(str(path))
        got.append(python("print(ask())").stdout.strip())
    assert got == ["Reply 1.", "Reply 2.", "Reply 1."]


@pytest.mark.slow
def test_a_mix_of_snapshots_is_named_and_can_be_undone(python, cli, provider):
    code = "[ask(question) for question in sys.argv[1:]]"
    for snapshot, status, questions in [("m-jan", 0, "a"), ("m-jun", 3, "ab")]:
        provider.will_send(replies.chat("Yes.") | {"model": snapshot})
        told = python(code, *questions, status=status).stderr
    assert "m was answered by m-jan (1 reply) and m-jun (1 reply)" in told
    python(code, *"ab", flags=["--offline"], status=3)
    assert "m was answered by m-jan (1 entry) and m-jun" in cli("audit", "llm-cache", status=1).stdout
    assert len(cli("export", "llm-cache", "--served-model", "m-jun").stdout.splitlines()) == 1
    assert "Moved 1 entry" in cli("delete", "llm-cache", "--model", "m-jan", "--yes").stdout
    provider.will_send(replies.chat("Yes.") | {"model": "m-jun"})
    python(code, *"ab")


def test_a_mix_that_the_provider_gave_to_one_run_is_not_the_caches(root, provider, recwarn):
    for snapshot in ("m-jan", "m-jun", "m-dec"):
        provider.will_send(replies.chat("Yes.") | {"model": snapshot})
    for _ in range(2):
        run(root, provider.url, ["Tea?", "Jam?"])
    assert not [each for each in recwarn if each.category is CacheWarning]
    with pytest.warns(CacheWarning, match="mixes models"):
        run(root, provider.url, ["Tea?", "Gin?"])


@pytest.mark.parametrize(
    "name", ["x-model", "x-litellm-model", "x-portkey-azure-resource-name", "serve_multiplexed_model_id"]
)
def test_a_header_that_chooses_the_model_is_part_of_the_key(empty, provider, name):
    empty.server.cli("upstream", "add", empty.name, provider.url) if name == "x-model" else None
    with httpx.Client(transport=CacheTransport(Cache(empty.root))) as client:
        answers = [
            client.post(provider.url + CHAT, json=ASK, headers={name: value, "x-trace": value + str(number)})
            for number, value in enumerate("aba")
        ]
    assert list(map(is_hit, answers)) == [False, False, True]
    if name == "x-model":
        url, token = (
            f"{empty.server.url}/proxy/{empty.name}/{empty.name}{CHAT}",
            {"Cacheapp-Token": empty.server.admin_token},
        )
        assert [is_hit(httpx.post(url, json=ASK, headers={name: value, **token}, timeout=30)) for value in "bc"] == [
            True,
            False,
        ]


def test_a_named_header_is_part_of_the_key(root, provider):
    def asked(tenant):
        with (cache := Cache(root)).run(header=["X-Tenant"]):
            return is_hit(cache.http_client().post(provider.url + CHAT, json=ASK, headers={"x-tenant": tenant}))

    assert list(map(asked, "aba")) == [False, False, True]


@pytest.mark.filterwarnings("ignore:.*a conversation that began before it")
def test_a_turn_is_keyed_with_the_turns_that_the_provider_holds(root, provider):
    def hits(name):
        with (cache := Cache(root)).run():
            bodies = ({"model": "m", "conversation": "conv_1", "input": text} for text in (f"I am {name}", "Who am I?"))
            return [is_hit(cache.http_client().post(provider.url + RESPONSES, json=body)) for body in bodies]

    assert list(map(hits, "ABA")) == [[False, False], [False, False], [True, True]]


def test_a_replicate_reaches_a_servers_proxy_and_its_page_tells_of_repeats(empty, provider, tmp_path):
    empty.server.cli("upstream", "add", empty.name, provider.url)
    url, token = (
        f"{empty.server.url}/proxy/{empty.name}/{empty.name}{CHAT}",
        {"Cacheapp-Token": empty.server.admin_token},
    )
    for replicate in (1, 2):
        with (cache := Cache(tmp_path / "mine")).run(replicate=replicate):
            for _ in range(4):
                cache.http_client().post(url, json=ASK, headers=token)
    assert (len(provider.calls), "same sampled reply" in empty.web.words(empty.url)) == (8, False)
    for _ in range(4):
        httpx.post(url, json=ASK, headers=token, timeout=30)
    eventually(lambda: "The token boss was given the same sampled reply many times" in empty.web.words(empty.url))


def test_a_servers_proxy_reads_no_file_that_a_request_names(empty, provider, tmp_path):
    empty.server.cli("upstream", "add", empty.name, provider.url)
    url, frame = f"{empty.server.url}/proxy/{empty.name}/{empty.name}{CHAT}", tmp_path / "frame.png"
    body = asking([{"type": "image_url", "image_url": {"url": frame.as_uri()}}])
    for name in ("cat", "dog"):
        frame.write_text(name)
        headers = {"Cacheapp-Token": empty.server.admin_token, "Cacheapp-Run": name}
        assert text_of(httpx.post(url, json=body, headers=headers, timeout=30)) == "Reply 1."


def test_a_replay_has_its_runs_replicate(root, provider):
    first = run(root, provider.url, ["Tea?"], "one", rules={"replicate": 1})[1]
    assert run(root, provider.url, ["Tea?"], replay="one")[1] == first
    with pytest.raises(CacheMiss):
        run(root, provider.url, ["Tea?"] * 2, replay="one")
