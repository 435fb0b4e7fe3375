"""The providers' own SDKs, through the transports and through the proxy."""

import asyncio
import inspect
import itertools
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import anthropic
import groq
import httpx2
import ollama
import openai
import pytest
from google import genai

from cacheapp import AsyncCacheTransport, Cache, CacheTransport, CacheWarning
from cacheapp.gateway import shared_calls
from cacheapp.stores.directory import DirectoryStore
from tests.support import replies
from tests.support.programs import eventually, run_r
from tests.support.provider import BREAK

MESSAGES = [{"role": "user", "content": "Name a prime."}]


def make(sdk, url, key, cache, is_async):
    """With no cache, the SDK keeps its own HTTP client."""
    http = cache and (cache.async_http_client() if is_async else cache.http_client())
    if sdk == "ollama":
        transport = cache and (AsyncCacheTransport if is_async else CacheTransport)(cache)
        kind = ollama.AsyncClient if is_async else ollama.Client
        return kind(url, headers={"Authorization": f"Bearer {key}"}, transport=transport)
    if sdk == "gemini":
        options = {"base_url": url, "httpx_async_client" if is_async else "httpx_client": http}
        return genai.Client(api_key=key, http_options=options)
    if sdk == "azure":
        kind = openai.AsyncAzureOpenAI if is_async else openai.AzureOpenAI
        return kind(azure_endpoint=url, api_key=key, api_version="2026-01-01", http_client=http)
    if sdk == "groq":
        return (groq.AsyncGroq if is_async else groq.Groq)(base_url=url, api_key=key, http_client=http)
    if sdk == "anthropic":
        return (anthropic.AsyncAnthropic if is_async else anthropic.Anthropic)(
            base_url=url, api_key=key, http_client=http
        )
    return (openai.AsyncOpenAI if is_async else openai.OpenAI)(base_url=f"{url}/v1", api_key=key, http_client=http)


def send(sdk, client, model, stream, is_async):
    if sdk == "gemini":
        models = client.aio.models if is_async else client.models
        return (models.generate_content_stream if stream else models.generate_content)(model=model, contents="Hi")
    if sdk == "embeddings":
        return client.embeddings.create(model=model, input="Hi")
    create, arguments = {
        "ollama": lambda: (client.chat, {"messages": MESSAGES}),
        "anthropic": lambda: (client.messages.create, {"messages": MESSAGES, "max_tokens": 9}),
        "responses": lambda: (client.responses.create, {"input": "Hi"}),
        "completions": lambda: (client.completions.create, {"prompt": "Hi"}),
    }.get(sdk, lambda: (client.chat.completions.create, {"messages": MESSAGES}))()
    return create(model=model, stream=stream, **arguments)


def ask(sdk, url, key, cache, model, *, stream=False, is_async=False):
    """All that the SDK gives its caller."""

    async def run():
        client = make(sdk, url, key, cache, is_async)
        answer = send(sdk, client, model, stream, is_async)
        answer = await answer if inspect.isawaitable(answer) else answer
        pieces = [answer] if not stream else [piece async for piece in answer] if is_async else list(answer)
        return [piece.model_dump(exclude={"sdk_http_response"}, warnings=False) for piece in pieces]

    return asyncio.run(run())


@pytest.mark.parametrize(
    "sdk", ["chat", "completions", "responses", "embeddings", "azure", "anthropic", "gemini", "ollama"]
)
@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.slow
def test_each_api_is_called_once_whichever_way_it_is_asked(sdk, provider, proxy):
    cache, model = Cache(f"{proxy.url}/team", token=proxy.writer), uuid.uuid4().hex
    direct, proxied = (provider.url, "own-key", cache), (f"{proxy.url}/proxy/team/paid", proxy.writer, None)
    ways = [(direct, False), (direct, True), (proxied, False), (proxied, True)]
    for stream in (False,) if sdk == "embeddings" else (False, True):
        # Each way records once, and the next replays it.
        for number, (first, second) in enumerate(itertools.pairwise(ways)):
            calls, name = len(provider.calls), f"{model}-{number}"
            live, replayed = (ask(sdk, *way, name, stream=stream, is_async=mode) for way, mode in (first, second))
            assert (replayed, len(provider.calls)) == (live, calls + 1)
    for entry in proxy.admin.get("/caches/team/entries", params={"limit": 3}).json()["items"]:
        assert (entry["text"].startswith("Reply"), entry["usage"]["input"]) == (sdk != "embeddings", 11)
        assert entry["findings"] == []
    sent = [str(call.headers) + call.path for call in provider.calls]
    assert (proxy.server_key in sent[-1], any("cacheapp_" in each for each in sent)) == (True, False)


@pytest.mark.parametrize("sdk", ["chat", "anthropic", "gemini", "ollama"])
def test_each_sdk_shows_our_message_and_does_not_retry_a_strict_miss(sdk, provider, proxy):
    with pytest.raises(Exception, match="no model is called offline"):
        ask(sdk, provider.url, "none", cache := Cache.in_memory(offline=True), "m")
    with pytest.raises(Exception, match="cacheapp: The token is wrong"):
        ask(sdk, f"{proxy.url}/proxy/team/paid", "cacheapp_" + "0" * 48, None, "m")
    assert (cache.stats().misses, provider.calls) == (1, [])


def test_r_reads_what_a_transport_stored(provider, tmp_path):
    ask("anthropic", provider.url, "key", Cache(tmp_path), "m", stream=True)
    (path,) = tmp_path.glob("*/*.rds")
    assert run_r("r <- readRDS(args[1])$result; cat(r$text, r$model, r$usage$input)", path) == "Reply 1. m 11"


def test_a_draw_block_holds_for_its_own_thread_or_task(provider):
    cache = Cache.in_memory()
    client, inside = make("chat", provider.url, "key", cache, False), threading.Barrier(4)
    all_inside = asyncio.Barrier(4)

    def in_thread(draw):
        with cache.draw(draw):
            inside.wait()
            return send("chat", client, "m", False, False).choices[0].message.content

    async def in_task(draw):
        with cache.draw(draw):
            await all_inside.wait()
            reply = await send("chat", make("chat", provider.url, "key", cache, True), "m", False, True)
            return reply.choices[0].message.content

    async def tasks():
        return await asyncio.gather(*map(in_task, range(4)))

    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(in_thread, range(4)))
    assert (asyncio.run(tasks()), len(set(texts)), len(provider.calls)) == (texts, 4, 4)

    wrapped = cache.wrap(lambda: uuid.uuid4().hex, id="backend")
    with cache.draw(2):
        drawn = wrapped()
    assert wrapped(draw_index=2) == drawn != wrapped()


def test_threads_and_tasks_share_one_call_even_if_its_first_task_is_cancelled(provider):
    cache, url, body = Cache.in_memory(), f"{provider.url}/v1/chat/completions", {"model": "m", "stream": True}
    provider.gate = threading.Event()

    async def stampede():
        async with cache.async_http_client() as client:
            first = asyncio.create_task(client.post(url, json=body))
            await asyncio.to_thread(eventually, lambda: provider.calls)
            others = [client.post(url, json=body) for _ in range(5)]
            others += [asyncio.wrap_future(threads.submit(cache.http_client().post, url, json=body)) for _ in range(3)]
            answers = asyncio.gather(*others)
            await asyncio.to_thread(eventually, lambda: shared_calls.waiting_callers() == 9)
            first.cancel()
            provider.gate.set()
            return {answer.content for answer in await answers}

    with ThreadPoolExecutor(3) as threads:
        assert asyncio.run(stampede()) == {b"".join(replies.chat_events("Reply 1."))}
    assert (len(provider.calls), cache.stats().hits, cache.stats().misses) == (1, 8, 1)


def test_a_cancelled_call_frees_the_upstream_and_a_failure_reaches_every_caller(provider):
    cache, url = Cache.in_memory(), f"{provider.url}/v1/chat/completions"
    provider.gate = threading.Event()

    async def calls():
        async with cache.async_http_client(timeout=30) as client:
            task = asyncio.create_task(client.post(url, json={"n": 1}))
            await asyncio.to_thread(eventually, lambda: provider.calls)
            task.cancel()
            await asyncio.to_thread(eventually, lambda: provider.calls[0].left)
            provider.will_send([BREAK], replies.JSON, before=provider.gate)
            answers = asyncio.gather(*(client.post(url, json={}) for _ in range(4)), return_exceptions=True)
            await asyncio.to_thread(eventually, lambda: shared_calls.waiting_callers() == 4)
            provider.gate.set()
            return await answers

    assert {type(error) for error in asyncio.run(calls())} == {httpx2.RemoteProtocolError}
    assert (len(provider.calls), cache.stats().entries) == (2, 0)


def test_the_caches_modes_hold_for_its_client(provider, tmp_path):
    def text(cache):
        return ask("chat", provider.url, "key", cache, "m")[0]["choices"][0]["message"]["content"]

    assert [text(Cache(tmp_path, write=False)), text(Cache(tmp_path, keep_prompts=True))] == ["Reply 1.", "Reply 2."]
    (path,) = tmp_path.glob("*/*.rds")
    assert DirectoryStore(str(tmp_path)).lookup(path.stem).question() == MESSAGES
    assert [text(Cache(tmp_path, read=False)), text(Cache(tmp_path, offline=True))] == ["Reply 3."] * 2
    assert [text(off := Cache.from_env()), text(off)] == ["Reply 4.", "Reply 5."]
    DirectoryStore(str(tmp_path)).freeze()
    with pytest.warns(CacheWarning, match="frozen"):
        assert text(Cache(tmp_path, read=False)) == "Reply 6."


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_an_sdk_that_is_built_on_httpx_takes_the_same_client(provider, tmp_path, is_async, stream):
    cache = Cache(tmp_path)
    first, again = (ask("groq", provider.url, "k", cache, "m", stream=stream, is_async=is_async) for _ in range(2))
    texts = [choice["delta" if stream else "message"]["content"] for piece in first for choice in piece["choices"]]
    assert (first == again, "".join(filter(None, texts)), len(provider.calls)) == (True, "Reply 1.", 1)
