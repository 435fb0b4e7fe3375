"""What is particular to `cache.run()`."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from cacheapp import BadInput, Cache, CacheMiss, Reply, Request
from tests.support.programs import run_python
from tests.support.samples import key

FIELDS = {"api": "chat", "base_url": "https://llm.example.org/v1", "model": "small", "max_output": 9}
REQUEST = Request(**FIELDS, messages=[{"role": "user", "content": "Name a prime."}])


def test_fetch_and_wrap_keep_their_draws_and_what_they_saw(root):
    cache, texts = Cache(root), iter("abc")
    ask = cache.wrap(lambda question: next(texts), id="model")
    with cache.run("poor") as run:
        assert [ask("q").text, ask("q").text, ask("q", draw_index=1).text] == ["a", "a", "b"]
        cache.fetch(REQUEST, lambda: Reply("The", finish_reason="length"))
        cache.fetch(key(1), lambda: Reply("", ok=False))
    assert (run.name, run.calls, run.hits, run.misses, run.uncached) == ("poor", 5, 1, 3, 1)
    assert cache.get(REQUEST) is None
    with cache.run():
        assert (cache.get(REQUEST).text, cache.get(key(1))) == ("The", None)


def test_a_call_that_raises_is_in_the_run(root):
    async def fail():
        raise ConnectionError

    with (cache := Cache(root)).run() as run:
        with pytest.raises(ZeroDivisionError):
            cache.fetch(key(1), lambda: 1 / 0)
        with pytest.raises(ConnectionError), ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, cache.afetch(key(1), fail)).result()
    assert (run.calls, run.uncached) == (2, 2)


def test_a_strict_miss_says_why(root):
    with (cache := Cache(root)).run():
        cache.fetch(REQUEST, lambda: "Seven.")
    with pytest.raises(CacheMiss, match=r"Why: `temperature` was added as 0\.5"):
        Cache(root, offline=True).get(Request(**FIELDS, messages=REQUEST.messages, temperature=0.5))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mask": "("}, "regular expression"),
        ({"ignore": "a..b"}, "not a field"),
        ({"alias": {"a b": "c"}}, "not a host"),
    ],
)
def test_a_bad_rule_is_refused_before_the_run_begins(root, options, cause):
    with pytest.raises(BadInput, match=cause), Cache(root).run(**options):
        pass
    assert not root.exists()


def test_runs_do_not_nest_and_an_error_ends_one(root):
    cache = Cache(root)
    with pytest.raises(BadInput, match="do not nest"), cache.run() as outer, cache.run():
        pass
    with cache.run() as later:
        pass
    assert (outer.report()["exit_status"], later.report()["exit_status"]) == (1, 0)


def test_a_worker_process_says_that_it_is_outside_the_run(root):
    with (cache := Cache(root)).run():
        sent = pickle.dumps(cache).hex()
    code = f"import pickle; pickle.loads(bytes.fromhex('{sent}')).get('{key(1)}')"
    assert "does not reach into another process" in run_python(code).stderr
