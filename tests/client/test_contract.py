"""One suite for every place where a cache can live."""

import asyncio
import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cacheapp import AccessDenied, BadInput, Cache, CacheMiss, CacheWarning, Reply, Request, Usage
from tests.support.programs import eventually
from tests.support.samples import key
from tests.support.services import new_prefix

pytestmark = pytest.mark.filterwarnings("error::cacheapp.CacheWarning")

A, B = key("a"), key("b")
MESSAGES = [{"role": "user", "content": "Name a prime."}]


def request(**more):
    return Request(api="chat", base_url="https://x/v1", model="m", max_output=9, messages=MESSAGES, **more)


def never():
    raise AssertionError("the model was called")


def counters(cache):
    stats = cache.stats()
    return stats.entries, stats.hits, stats.misses, stats.writes


@pytest.fixture(params=["memory", "directory", "server", "bucket"])
def open_cache(request, tmp_path):
    """Opens the same entries again, with other options."""
    if request.param == "directory":
        return lambda **options: Cache(tmp_path / "cache", **options)
    if request.param == "bucket":
        prefix = new_prefix()
        return lambda **options: Cache(prefix, **options)
    if request.param == "server":
        server = request.getfixturevalue("server")
        url = f"{server.url}/{server.add(tmp_path / 'cache')}"
        return lambda **options: Cache(url, token=server.admin_token, **options)
    first = Cache.in_memory()

    def reopen(**options):
        cache = Cache.in_memory(**options)
        cache._session.store = first._session.store
        return cache

    return reopen


@pytest.fixture
def cache(open_cache):
    return open_cache()


def test_a_miss_calls_the_model_and_a_hit_does_not(cache):
    reply = Reply("Sept, 七", "m", "stop", Usage(12, 3, 1, 2, "reported"), True, 200, "m-1", "id", "fp")
    first, second = cache.fetch(A, lambda: reply), cache.fetch(A, never)
    assert (first, first.cached, second, second.cached) == (reply, False, reply, True)
    assert counters(cache) == (1, 1, 1, 1)
    assert f"entries=1 bytes={cache.stats().bytes} hits=1 misses=1 writes=1 legacy_hits=0" in repr(cache)


@pytest.mark.parametrize("value", [{"a": [1, "é"]}, [], 0, False])
def test_any_json_value_comes_back(cache, value):
    assert cache.fetch(A, lambda: value).json() == value
    assert cache.fetch(A, never).json() == value


@pytest.mark.parametrize(
    "reply",
    [
        Reply("x", ok=False),
        Reply(" \n"),
        Reply("cut", finish_reason="MAX_TOKENS"),
        Reply("no", finish_reason="refusal"),
    ],
)
def test_a_bad_reply_is_returned_and_never_stored(cache, reply):
    assert cache.fetch(A, lambda: reply) == reply
    assert cache.put(A, reply) == reply
    assert counters(cache) == (0, 0, 1, 0)


def test_a_reply_that_no_file_can_hold_is_returned_with_a_warning(cache):
    with pytest.warns(CacheWarning, match="NUL"):
        assert cache.fetch(A, lambda: "a\0b").text == "a\0b"
    assert cache.get(A) is None


def test_a_schema_request_stores_only_json_and_replaces_what_is_not(cache):
    asked = request(schema={"type": "object"})
    assert cache.fetch(asked, lambda: "{oops").text == "{oops"
    assert cache.get(asked.key) is None
    cache.put(asked.key, "{stored before")
    assert cache.fetch(asked, lambda: {"a": 1}).cached is False
    assert cache.fetch(asked, never).json() == {"a": 1}


def test_the_first_writer_wins_and_the_loser_gets_its_reply(open_cache):
    loser, winner = open_cache(), open_cache()

    def slow():
        winner.fetch(A, lambda: "first")
        return "second"

    assert loser.fetch(A, slow).text == "first"
    assert loser.put(A, "third").text == "first"
    assert loser.stats().writes == 0
    assert loser.put(A, "fourth", replace=True).text == winner.get(A).text == "fourth"


def test_draws_are_separate_entries_that_come_back_in_order(cache):
    for draw in range(4):
        cache.fetch(request(draw_index=draw), lambda draw=draw: f"sample {draw}")
    assert [cache.fetch(request(draw_index=draw), never).text for draw in (1, 2, 3)] == [
        f"sample {n}" for n in (1, 2, 3)
    ]
    assert cache.fetch(request(), never) == Reply("sample 0", model="m")


def test_distinct_keys_run_side_by_side(cache):
    together = threading.Barrier(4, timeout=20)
    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(lambda n: cache.fetch(key(n), lambda: f"at {together.wait()}"), range(4)))
    assert sorted(reply.text for reply in replies) == ["at 0", "at 1", "at 2", "at 3"]


def at_once(cache, answer):
    """Three tasks and three threads ask for one key. Returns how often the model was called, and what each got."""
    calls, flights = [], cache._session.flights
    joined, join = [], flights.join

    def noted(*arguments, **options):
        joined.append(flight := join(*arguments, **options))
        return flight

    flights.join = noted

    async def model():
        calls.append(1)
        await asyncio.to_thread(eventually, lambda: len(joined) == 6)
        return answer()

    async def main():
        tasks = [asyncio.create_task(cache.afetch(A, model)) for _ in range(3)]
        await asyncio.sleep(0)
        with ThreadPoolExecutor(3) as pool:
            threads = [asyncio.wrap_future(pool.submit(cache.fetch, A, never)) for _ in range(3)]
            return await asyncio.wait_for(asyncio.gather(*tasks, *threads, return_exceptions=True), 30)

    results = asyncio.run(main())
    return len(calls), results


@pytest.mark.parametrize(("text", "counted"), [("Seven.", (1, 5, 1, 1)), (" ", (0, 0, 6, 0))])
def test_threads_and_tasks_share_one_call_whether_or_not_it_is_stored(cache, text, counted):
    calls, replies = at_once(cache, lambda: text)
    assert (calls, [reply.text for reply in replies], counters(cache)) == (1, [text] * 6, counted)


def test_a_shared_call_that_fails_leaves_nobody_waiting(cache):
    calls, errors = at_once(cache, lambda: 1 / 0)
    assert (calls, [type(error) for error in errors]) == (1, [ZeroDivisionError] * 6)
    assert cache.fetch(A, lambda: "later").text == "later"


def test_a_cancelled_task_hands_the_call_to_another(cache):
    async def main():
        started = asyncio.Event()

        async def for_ever():
            started.set()
            await asyncio.Event().wait()

        leader = asyncio.create_task(cache.afetch(A, for_ever))
        await started.wait()
        quitter, follower = (asyncio.create_task(cache.afetch(A, lambda: "mine")) for _ in range(2))
        await asyncio.sleep(0)
        quitter.cancel()
        leader.cancel()
        return await asyncio.wait_for(follower, 20)

    assert asyncio.run(main()).text == "mine"


def test_afetch_keeps_the_store_and_a_plain_function_off_the_loop(cache, monkeypatch):
    store, threads = cache._session.store, []
    for name in ("lookup", "put"):
        method = getattr(store, name)
        monkeypatch.setattr(
            store, name, lambda *a, _m=method, **k: (threads.append(threading.get_ident()), _m(*a, **k))[1]
        )
    asyncio.run(cache.afetch(A, lambda: threads.append(threading.get_ident()) or "x"))
    assert len(threads) == 3
    assert threading.get_ident() not in threads


def test_a_call_may_fetch_its_own_key(cache):
    assert cache.fetch(A, lambda: cache.fetch(A, lambda: "inner").text + "!").text == "inner"


def test_read_false_refreshes_but_a_bad_reply_keeps_the_old_one(open_cache):
    open_cache().put(A, "old")
    refresh = open_cache(read=False)
    assert [refresh.fetch(A, lambda text=text: text).text for text in ("new", " ")] == ["new", " "]
    assert (open_cache().get(A).text, counters(refresh)) == ("new", (1, 0, 0, 1))


def test_write_false_calls_the_model_and_changes_nothing(open_cache):
    open_cache().put(A, "old")
    reader = open_cache(write=False)
    assert (reader.fetch(A, never).text, reader.fetch(B, lambda: "new").text) == ("old", "new")
    with pytest.raises(AccessDenied):
        reader.clear()
    assert counters(reader) == (1, 1, 1, 0)


def test_offline_replays_and_calls_nothing(open_cache):
    open_cache().put(A, "old")
    replay = open_cache(offline=True)
    assert replay.fetch(A, never).text == "old"
    with pytest.raises(CacheMiss):
        replay.get(B)
    with pytest.raises(CacheMiss, match=B):
        replay.fetch(B, never)


@pytest.mark.slow
def test_delete_and_clear(cache):
    for name in (A, B, key("c")):
        cache.fetch(name, lambda: "x")
    assert (cache.delete(A), cache.delete(A), cache.get(A), cache.clear()) == (True, False, None, 2)
    assert counters(cache) == (0, 0, 0, 0)
    assert cache.stats().hit_rate is None


@pytest.mark.parametrize("bad", ["", "../x", A.upper(), A[:16], None])
def test_a_bad_key_is_an_error_before_the_model_is_paid(cache, bad):
    with pytest.raises(BadInput, match="64 lower-case hex"):
        cache.fetch(bad, never)


def test_copies_share_their_counters(cache):
    cache.put(A, "x")
    for clone in (copy.copy(cache), copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))):
        clone.get(A)
    assert cache.stats().hits == 3


def test_wrappers_share_entries_only_through_an_id(cache):
    calls = []

    def model(messages, temperature=0):
        calls.append(1)
        return f"call {len(calls)}"

    anonymous = cache.wrap(model)
    assert [ask(MESSAGES).text for ask in (anonymous, anonymous, cache.wrap(model))] == ["call 1", "call 1", "call 2"]
    assert [cache.wrap(model, id=name)(MESSAGES).text for name in "aab"] == ["call 3", "call 3", "call 4"]
    ask = cache.wrap(model, id="a")
    assert ask(temperature=0, messages=MESSAGES, draw_index=0).text == "call 3"
    assert [ask(MESSAGES, draw_index=1).text, ask(MESSAGES, 1).text] == ["call 5", "call 6"]


def test_none_is_a_blank_reply(cache):
    assert (cache.fetch(A, lambda: None).text, cache.get(A)) == ("", None)


def test_a_cancelled_task_still_stores_what_its_thread_was_paid_for(cache):
    started, finish = threading.Event(), threading.Event()

    async def main():
        task = asyncio.create_task(cache.afetch(A, lambda: (started.set(), finish.wait(20), "paid")[-1]))
        await asyncio.to_thread(started.wait)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    finish.set()
    assert eventually(lambda: cache.get(A)).text == "paid"
