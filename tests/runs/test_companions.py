"""What goes with a model call, through the real SDKs: uploads, jobs, conversations, lists and redirects."""

import gzip
import io
import json
import os
import re
import sys
from contextlib import contextmanager

import anthropic
import httpx
import openai
import pytest
import zstandard
from google import genai
from mistralai.client import Mistral

from cacheapp import BadInput, Cache, CacheTransport, Reply
from cacheapp.core.jsontext import Node
from cacheapp.providers import companions, repeats_prompt
from cacheapp.stores.directory import DirectoryStore
from tests.support import replies
from tests.support.account import Account
from tests.support.asks import ASK, CHAT
from tests.support.experiment import command
from tests.support.samples import snapshot


@pytest.fixture
def account():
    account = Account()
    yield account
    account.stop()


class Sdks:
    def __init__(self, url, http_client):
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="k", http_client=http_client, max_retries=0)
        self.claude = anthropic.Anthropic(base_url=url, api_key="k", http_client=http_client)
        self.gemini = genai.Client(api_key="k", http_options={"base_url": url, "httpx_client": http_client})
        self.mistral = Mistral(api_key="k", server_url=url, client=http_client)
        self.waits = 0

    def wait(self, job, poll, has_ended):
        while not has_ended(job):
            self.waits, job = self.waits + 1, poll(job)
            assert self.waits < 50, "the job never ends"
        return job


@pytest.fixture
def sdks(root, account):
    @contextmanager
    def start(offline=False, refresh=False, **flags):
        with Cache(root, offline=offline, read=not refresh) as cache, cache.run(**flags) as run:
            made = Sdks(account.url, cache.http_client())
            made.run = run
            yield made

    return start


def openai_batch(sdks, question="Name a prime."):
    client = sdks.openai
    line = json.dumps({"custom_id": "q1", "body": {"input": question}}).encode()
    file = client.files.create(file=(f"tmp{os.urandom(4).hex()}.jsonl", line), purpose="batch")
    job = client.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")
    job = sdks.wait(job, lambda job: client.batches.retrieve(job.id), lambda job: job.status != "in_progress")
    if job.status != "completed":
        return job.status
    return client.files.content(job.output_file_id).json()["response"]["body"]["choices"][0]["message"]["content"]


def claude_batch(sdks, question="Name a prime."):
    batches = sdks.claude.messages.batches
    params = {**ASK, "messages": [{"role": "user", "content": question}], "max_tokens": 9}
    job = batches.create(requests=[{"custom_id": "q1", "params": params}])
    sdks.wait(job, lambda job: batches.retrieve(job.id), lambda job: job.processing_status == "ended")
    return next(iter(batches.results(job.id))).result.message.content[0].text


def gemini_batch(sdks, question="Name a prime."):
    batches = sdks.gemini.batches
    job = batches.create(model="m", src=[{"contents": [{"parts": [{"text": question}]}]}])
    job = sdks.wait(job, lambda job: batches.get(name=job.name), lambda job: job.done)
    return job.dest.inlined_responses[0].response.text


def background(sdks, question="Name a prime."):
    responses = sdks.openai.responses
    job = responses.create(model="m", input=question, background=True)
    return sdks.wait(job, lambda job: responses.retrieve(job.id), lambda job: job.status == "completed").output_text


JOBS = pytest.mark.parametrize("job", [openai_batch, claude_batch, gemini_batch, background])


@JOBS
def test_a_job_is_submitted_once_and_a_replay_does_not_wait(sdks, account, root, job):
    with sdks(name="first") as first:
        paid = job(first)
    made = len(account.calls)
    with sdks() as again:
        assert (job(again), again.waits, len(account.calls)) == (paid, 0, made)
    with sdks(offline=True, replay="first") as replay:
        assert (job(replay), replay.waits, len(account.calls)) == (paid, 0, made)
    assert [(each.run.calls, each.run.hits) for each in (first, again, replay)] == [(1, 0), (1, 1), (1, 1)]
    store = DirectoryStore(str(root))
    (read,) = [reply for path in root.glob("*/*.rds") if paid in (reply := store.find(path.stem).reply).text]
    assert read.usage.total > 0


@JOBS
def test_a_run_that_was_cut_short_takes_up_the_same_job(sdks, account, job):
    account.polls = 3
    with pytest.raises(ZeroDivisionError), sdks() as killed:  # noqa: PT012
        killed.wait = lambda *arguments: 1 / 0
        job(killed)
    with sdks() as resumed:
        assert job(resumed) == f"Done {next(iter(account.jobs))}"
    assert len(account.jobs) == 1


def test_a_job_that_failed_or_has_gone_is_submitted_again(sdks, account):
    account.ending = "failed"
    with sdks() as failing:
        assert openai_batch(failing) == "failed"
    account.jobs.clear()
    with sdks() as again:
        assert openai_batch(again) == "failed"
    account.ending = "completed"
    account.jobs.clear()
    with sdks() as third:
        paid = openai_batch(third)
    with sdks(offline=True) as replay:
        assert (openai_batch(replay), len(account.made("POST", "/batches"))) == (paid, 3)


@pytest.mark.parametrize(
    ("counts", "has_failed"),
    [
        ({"succeeded": 9, "expired": 1}, False),
        ({"errored": 9}, True),
        ({"succeeded": 9, "canceled": 1}, True),
        ({"completed": 0, "failed": 9}, True),
        ({"completed": 1, "failed": 8}, False),
    ],
)
def test_a_batch_with_replies_is_not_paid_for_again_unless_it_was_cancelled(counts, has_failed):
    assert companions.has_failed(Node({"processing_status": "ended", "request_counts": counts})) == has_failed


def test_each_seed_gets_a_batch_of_its_own_and_a_refresh_a_new_one(sdks):
    got = []
    for flags in ({"replicate": 1}, {"replicate": 2}, {"replicate": 1, "refresh": True}, {"replicate": 2}):
        with sdks(**flags) as run:
            got.append(openai_batch(run))
    assert (len(set(got)), got[3]) == (3, got[1])


def test_a_jobs_miss_is_explained_by_what_was_submitted(sdks, root):
    def causes(job, **changes):
        with sdks() as run:
            job(run, **changes)
        return [each["message"] for each in json.loads(command("why", root, "--json"))["explanations"]]

    for job, cause in [
        (openai_batch, "the uploaded `file` has other content"),
        (claude_batch, "`requests[0].params.messages[0].content` gained 'big'"),
        (gemini_batch, ".contents[0].parts[0].text` changed from 'Name a prime.' to 'Name a big prime.'"),
        (background, "`input` gained 'big'"),
    ]:
        causes(job)
        (told,) = causes(job, question="Name a big prime.")
        assert told.endswith(cause)


def test_a_rule_for_a_job_is_saved(sdks, root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for day in (1, 2):
        with sdks() as run:
            background(run, f"Today is 2026-03-0{day}. Name a prime.")
    assert "1 of 1 miss would have hit" in command("why", root, "--save")


def test_a_jobs_row_has_the_question_the_draw_and_the_scope_of_its_submission(sdks, root):
    for _ in range(2):
        with sdks(name="paper", replicate=2) as run:
            said = [background(run), background(run)]
        rows = map(json.loads, command("export", root, "--run=paper", "--calls").splitlines())
        told = [(row["question"], row["text"], row["draw"], row["scope"]) for row in rows]
        assert told == [("Name a prime.", text, draw, "replicate 2") for draw, text in enumerate(said)]


def test_export_says_when_a_run_sent_its_provider_what_is_not_kept(sdks, root, tmp_path):
    def unfinished(run):
        run.wait = lambda job, poll, has_ended: poll(job)
        background(run, "Name another.")

    def with_a_vector_store(run):
        run.openai.vector_stores.create(file_ids=[])

    for program, is_told in ((background, False), (unfinished, True), (with_a_vector_store, True)):
        with sdks(name="paper") as run:
            about_a_file(run)
            program(run)
        assert ("may not replay" in command("export", root, "--run=paper", "-o", tmp_path / "p.zip")) == is_told


def test_a_link_to_an_upload_is_renewed_for_a_new_question_and_is_not_published(sdks, account, root):
    def ask(question):
        with sdks(name="paper") as run:
            file = run.openai.files.create(file=("report.pdf", b"A report."), purpose="ocr")
            link = run.openai.get(f"/files/{file.id}/url", cast_to=object)["url"]
            parts = [{"type": "text", "text": question}, {"type": "document_url", "document_url": link}]
            run.openai.chat.completions.create(model="m", messages=[{"role": "user", "content": parts}])
        return link

    first = ask("Sum up.")
    assert (ask("Sum up."), len(account.calls)) == (first, 3)
    account.files.clear()
    assert ask("Who wrote it?") == first
    (sent,) = re.findall(r"windows.net/([\w-]+)\?se=1&sig=(\w+)", account.calls[-1].body.decode())
    assert (sent[0] in account.files, sent[1] in first) == (True, False)
    with pytest.raises(BadInput, match="a URL with a credential"):
        command("export", root, "--run=paper")


def test_a_mask_for_ids_takes_no_file_for_another(sdks):
    got = []
    for content in (b"Alpha.", b"Bravo."):
        with sdks(mask=[r"file-\w+"]) as run:
            got.append(about_a_file(run, content=content)[0])
    assert got[0] != got[1]


@pytest.mark.parametrize("chosen", [[], ["--run=paper"]])
def test_an_export_without_prompts_refuses_a_reply_that_repeats_its_instructions(root, provider, tmp_path, chosen):
    provider.will_send({**replies.responses("Seven."), "instructions": "A private rubric."})
    with Cache(root) as cache, cache.run("paper"):
        asked = {"model": "m", "input": "Name a prime.", "instructions": "A private rubric."}
        cache.http_client().post(f"{provider.url}/v1/responses", json=asked)
    export = ["export", root, *chosen, "--no-prompts", "-o", tmp_path / "p.jsonl"]
    with pytest.raises(BadInput, match="repeats its request's instructions"):
        command(*export)
    assert not (tmp_path / "p.jsonl").exists()
    command(*export, "--allow-secrets")
    assert "A private rubric." in (tmp_path / "p.jsonl").read_text()


@pytest.mark.parametrize(
    ("api", "body", "repeats"),
    [
        ("job-results", {"response": {"body": {"instructions": "A rubric."}}}, True),
        ("job-results", {"response": {"body": {"instructions": None, "text": '{"role": "user"}'}}}, False),
        ("object", {"data": [{"role": "user", "content": "Hi."}]}, True),
    ],
)
def test_a_batchs_results_and_a_conversations_items_may_repeat_a_prompt(api, body, repeats):
    assert repeats_prompt(Reply(raw=replies.raw(api, body))) == repeats


def test_no_rule_takes_one_upload_for_another_of_its_size(root, provider):
    def transcribe(audio, **rules):
        provider.will_send({"text": audio.decode()})
        with Cache(root) as cache, cache.run(**rules):
            sent = {"data": {"model": "whisper-1"}, "files": {"file": ("clip.wav", audio)}}
            return cache.http_client().post(f"{provider.url}/v1/audio/transcriptions", **sent).json()["text"]

    assert [transcribe(b"one"), transcribe(b"two")] == ["one", "two"]
    (told,) = json.loads(command("why", root, "--json"))["explanations"]
    assert (told["message"], told["flag"]) == ("the uploaded `file` has other content", None)
    assert transcribe(b"six", mask=["[0-9a-f]{8,}"]) == "six"


def about_a_file(sdks, question="Sum up.", content=b"A report."):
    file = sdks.openai.files.create(file=("report.pdf", content), purpose="user_data")
    parts = [{"type": "input_file", "file_id": file.id}, {"type": "input_text", "text": question}]
    text = sdks.openai.responses.create(model="m", input=[{"role": "user", "content": parts}]).output_text
    return text, file.id, sdks.openai.files.delete(file.id).deleted


def test_a_question_about_an_upload_hits_and_a_new_one_uploads_again(sdks, account):
    with sdks() as first:
        paid = about_a_file(first)
    for offline in (False, True):
        with sdks(offline=offline) as again:
            assert (about_a_file(again), len(account.calls)) == (paid, 3)
    with sdks() as changed:
        text, name, _ = about_a_file(changed, "Who wrote it?")
        other = about_a_file(changed, content=b"Another report.")
    assert (text != paid[0], name, other[0] != paid[0], account.files) == (True, paid[1], True, {})


def test_a_request_that_is_not_cached_finds_the_upload_too(sdks, account):
    for _ in range(2):
        with sdks() as run:
            file = run.openai.files.create(file=("report.pdf", b"A report."), purpose="assistants")
            assert run.openai.vector_stores.create(file_ids=[file.id]).sizes[0] > 9
            run.openai.files.delete(file.id)
    assert (account.files, run.run.report()["reached"]) == ({}, [account.address])


def test_geminis_upload_in_pieces_is_keyed_by_its_bytes(sdks, account, root):
    def ask(run, size, question="Sum up."):
        file = run.gemini.files.upload(file=io.BytesIO(b"x" * size), config={"mime_type": "text/plain"})
        return run.gemini.models.generate_content(model="m", contents=[file, question]).text

    with sdks() as first:
        paid = ask(first, 9_000_000)
    account.files.clear()
    with sdks() as again:
        assert (ask(again, 9_000_000), len(account.calls)) == (paid, 3)
    with sdks() as changed:
        assert [ask(changed, 9_000_000, "Why?")[-9:], ask(changed, 7)[-3:]] == ["[9000000]", "[7]"]
    assert not any(b"secret-session" in gzip.decompress(path.read_bytes()) for path in root.glob("*/*.rds"))


def openai_turns(sdks, *turns):
    name = sdks.openai.conversations.create().id
    return [sdks.openai.responses.create(model="m", conversation=name, input=turn).output_text for turn in turns]


def mistral_turns(sdks, first, *turns):
    talks = sdks.mistral.beta.conversations
    started = talks.start(model="m", inputs=first)
    later = [talks.append(conversation_id=started.conversation_id, inputs=turn) for turn in turns]
    return [each.outputs[0].content for each in (started, *later)]


@pytest.mark.parametrize("talk", [openai_turns, mistral_turns])
@pytest.mark.slow
def test_a_turn_that_misses_sees_just_the_turns_that_the_program_saw(sdks, talk):
    for offline, turns, hits in ((False, "abc", 0), (True, "abc", 3), (False, "axy", 1), (False, "axz", 2)):
        with sdks(offline=offline) as run:
            assert talk(run, *turns) == [" / ".join(turns[:end]) for end in (1, 2, 3)]
        assert run.run.hits == hits


@pytest.mark.slow
def test_a_list_of_models_is_asked_online_and_served_offline(run, provider, root):
    def listed(inside):
        return inside.client.get("/v1/models").content, inside.ask()

    seen = []
    for name, created, offline in (("a", 1, False), ("a", 2, False), ("a", 3, True), ("b", 4, False)):
        provider.says["/v1/models"] = {"object": "list", "data": [{"id": name, "created": created}, {"id": "m"}]}
        provider.asked.clear()
        with run(offline=offline) as inside:
            seen.append(listed(inside))
        assert (bool(provider.asked), inside.report["calls"], inside.report["kept"]) == (not offline, 1, 1)
    assert (seen[:3], b'"b"' in seen[3][0]) == ([seen[0]] * 3, True)


def test_a_redirect_is_kept(run, provider):
    provider.will_send(b"Moved", status=307, headers={"location": "/v2/chat/completions?v=2"})
    for offline in (False, False, True):
        with run(offline=offline) as inside:
            assert (inside.ask(follow_redirects=True), len(provider.calls)) == ("Reply 2.", 2)
    assert inside.counts() == (1, 0, 0)


def test_online_a_redirect_to_another_host_is_not_taken_from_the_cache(block, provider):
    provider.will_send(b"Moved", status=307, headers={"location": "https://elsewhere.test/v1/chat/completions"})
    with block() as first:
        assert first.ask() == 307
    with block(offline=True) as replay:
        assert replay.ask() == 307
    with block() as again:
        assert again.ask() == "Reply 2."


def test_a_hit_has_the_headers_that_programs_read_and_no_others(run, provider, root):
    counts = {"x-amzn-bedrock-input-token-count": "7", "x-amzn-bedrock-output-token-count": "3"}
    provider.will_send({"embeddings": [[0.5]]}, headers={**counts, "set-cookie": "a=b", "openai-organization": "org-1"})
    for offline in (False, True):
        with run(offline=offline) as inside:
            headers = inside.client.post("/model/m/invoke", json={"texts": ["7"]}).headers
    assert {name: headers.get(name) for name in (*counts, "set-cookie")} == {**counts, "set-cookie": None}
    (path,) = root.glob("*/*.rds")
    assert (
        DirectoryStore(str(root)).find(path.stem).reply.usage.total,
        b"org-1" in gzip.decompress(path.read_bytes()),
    ) == (10, False)


@pytest.mark.parametrize(("encoding", "pack"), [("gzip", gzip.compress), ("zstd", zstandard.compress)])
def test_a_compressed_request_is_keyed_by_what_it_says(run, provider, encoding, pack):
    packed = pack(json.dumps(ASK).encode())
    with run() as first:
        first.client.post(CHAT, content=packed, headers={"content-encoding": encoding})
    with run(offline=True) as replay:
        assert (replay.ask(), provider.calls[0].body) == ("Reply 1.", packed)


OWN = [
    ("/api/surveys/7/responses", {"answer": "yes"}),
    ("/api/chat", {"messages": [{"role": "user", "content": "Hello"}]}),
    ("/courses/3/completions", {"student": 9}),
    ("/generate", {"prompt": "invoice"}),
    ("/v1/messages", {"to": "+1555", "body": "Hello"}),
    ("/api/v1/files", {"name": "a.txt"}),
    ("/batches", {"size": 3}),
]


def test_a_programs_own_app_is_left_alone(run, provider, root):
    for offline in (False, False, True):
        with run(offline=offline) as inside:
            assert {inside.client.post(path, json=body).status_code for path, body in OWN[:5]} == {200}
            offline or [inside.client.post(path, json=body) for path, body in OWN[5:]]
    assert (len(provider.calls), list(root.glob("*/*.rds")), inside.status or 0) == (19, [], 0)


def test_so_it_is_by_a_transport_outside_a_run(provider, root):
    with httpx.Client(base_url=provider.url, transport=CacheTransport(Cache(root))) as client:
        for path, body in OWN * 2:
            client.post(path, json=body)
    assert (len(provider.calls), root.exists() and snapshot(root)) == (14, False)


def events(*payloads):
    return [replies.event(each) for each in payloads]


STEP = {"type": "model_output", "content": [{"type": "text", "text": "Seven."}]}
TOKENS = [{"token": {"text": "Seven"}, "generated_text": None}, {"token": {"text": "."}, "generated_text": "Seven."}]
ENDED = {"meta_info": {"finish_reason": {"type": "stop"}}}
SAID = {"type": "message.output.delta", "output_index": 0}
NEW_ROUTES = {
    "interactions": ("/v1beta/interactions", {"model": "m", "input": "7"}, {"status": "completed", "steps": [STEP]}),
    "interactions, streamed": (
        "/v1beta/interactions",
        {"model": "m", "input": "7", "stream": True},
        events(
            {"event_type": "step.start", "index": 0, "step": {"type": "model_output"}},
            *({"event_type": "step.delta", "index": 0, "delta": {"type": "text", "text": t}} for t in ("Seven", ".")),
            {"event_type": "interaction.completed", "interaction": {"id": "i", "status": "completed"}},
        ),
    ),
    "TGI": ("/generate", {"inputs": "7"}, {"generated_text": "Seven."}),
    "TGI at its root": ("/", {"inputs": "7", "parameters": {}}, b'[{"generated_text": "Seven."}]'),
    "TGI, streamed": ("/generate_stream", {"inputs": "7"}, events(*TOKENS)),
    "SGLang": ("/generate", {"text": "7", "sampling_params": {}}, {"text": "Seven.", **ENDED}),
    "SGLang, streamed": (
        "/generate",
        {"text": "7", "sampling_params": {}, "stream": True},
        [*events({"text": "Seven", "meta_info": {}}, {"text": "Seven.", **ENDED}), b"data: [DONE]\n\n"],
    ),
    "vLLM": ("/generate", {"prompt": "7", "max_tokens": 9}, {"text": ["Seven."]}),
    "llama.cpp": ("/completion", {"prompt": "7"}, {"content": "Seven.", "stop": True, "stop_type": "eos"}),
    "llama.cpp, streamed": (
        "/completion",
        {"prompt": "7", "stream": True},
        events({"content": "Seven.", "stop": False}, {"content": "", "stop": True, "stop_type": "limit"}),
    ),
    "Databricks": ("/serving-endpoints/m/invocations", {"messages": []}, replies.chat("Seven.")),
    "Mistral, streamed": (
        "/v1/conversations",
        {"model": "m", "inputs": "7", "stream": True},
        events({**SAID, "content": "Seven"}, {**SAID, "content": "."}, {"type": "conversation.response.done"}),
    ),
}


@pytest.mark.parametrize("name", NEW_ROUTES)
def test_a_route_is_read_and_replayed(block, provider, root, name):
    path, asked, said = NEW_ROUTES[name]
    provider.will_send(said)
    with block() as first:
        paid = first.client.post(path, json=asked).content
    with block(offline=True) as replay:
        assert replay.client.post(path, json=asked).content == paid
    (file,) = root.glob("*/*.rds")
    assert DirectoryStore(str(root)).find(file.stem).reply.text == "Seven."


def test_sagemakers_stream_is_read_across_its_frames(block, provider, root):
    data = b"".join(replies.chat_events("Seven."))
    provider.will_send(
        [replies.frame(data[at : at + 50], "PayloadPart") for at in range(0, len(data), 50)], replies.FRAMES
    )
    for offline in (False, True):
        with block(offline=offline) as inside:
            assert inside.client.post("/endpoints/m/invocations-response-stream", json={"inputs": "7"}).is_success
    (file,) = root.glob("*/*.rds")
    assert DirectoryStore(str(root)).find(file.stem).reply.text == "Seven."


PROGRAM = """
import sys
from tests.runs import test_companions as jobs
sdks = jobs.Sdks(sys.argv[1], None)
print(len(sdks.openai.models.list().data), jobs.about_a_file(sdks, sys.argv[2]))
print(jobs.openai_turns(sdks, "a", sys.argv[2]))
print([job(sdks) for job in (jobs.openai_batch, jobs.claude_batch, jobs.gemini_batch, jobs.background)])
"""


@pytest.mark.slow
def test_all_of_it_is_published_and_replayed_under_the_command(cli, account, root):
    def run(*flags, question="b"):
        command = sys.executable, "-c", PROGRAM, account.url, question
        return cli("run", "--replicate=", *flags, *command, env={"PYTHONPATH": os.getcwd()})

    run("--cache", root)
    second = run("--cache", root, "--name", "final", question="c")
    account.stop()
    cli("export", root, "--run", "final", "-o", "paper.zip")
    cli("audit", "paper.zip")
    replay = run("--cache", "paper.zip", "--offline", question="c")
    assert (replay.stdout, len(account.jobs), "'a / c'" in second.stdout) == (second.stdout, 4, True)
    assert "7 calls: 7 hits" in replay.stderr
