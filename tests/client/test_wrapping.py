import asyncio
from dataclasses import dataclass
from functools import partial

import pytest

from cacheapp import BadInput, Cache


def test_wrap_keys_every_kind_of_argument():
    @dataclass
    class Options:
        effort: str

    ask = Cache.in_memory().wrap(lambda *args, **kwargs: "x", id="f")
    properties = [{"properties": {"a": 1, "b": 2}}, {"properties": {"b": 2, "a": 1}}]
    distinct = [1, 1.0, True, "1", [1], {1: 1}, {"1": 1}, {1}, b"1", Options("low"), Options("high"), *properties]
    assert [ask(value).cached for value in distinct] == [False] * len(distinct)
    assert [ask(a={"x": 1, "y": 2}, b=0).cached, ask(b=0, a={"y": 2, "x": 1}).cached] == [False, True]
    with pytest.raises(BadInput, match="cannot be part of a key"):
        ask(object())


def test_wrap_as_a_decorator_on_an_async_function_that_wants_its_draw():
    @Cache.in_memory().wrap(id="f")
    async def ask(messages, draw_index=0):
        return f"draw {draw_index}"

    replies = [asyncio.run(ask([], draw_index=2)) for _ in range(2)]
    assert [(reply.text, reply.cached) for reply in replies] == [("draw 2", False), ("draw 2", True)]


def test_wrap_keys_what_a_partial_binds_and_the_data_in_a_default():
    cache, client = Cache.in_memory(), object()

    def ask(client, model, prompt, options={"client": client}):  # noqa: B006
        return model

    assert [cache.wrap(partial(ask, client, model), id="f")("hi").text for model in "aba"] == ["a", "b", "a"]
    assert cache.stats().hits == 1
    ask.__defaults__[0]["seed"] = 1
    assert cache.wrap(partial(ask, client, "a"), id="f")("hi").cached is False


def test_wrap_on_a_method_keys_the_instance():
    @dataclass
    class Model:
        name: str

        @Cache.in_memory().wrap(id="f")
        def ask(self, prompt):
            return self.name

    assert [(reply.text, reply.cached) for reply in (Model(name).ask("hi") for name in "aba")] == [
        ("a", False),
        ("b", False),
        ("a", True),
    ]
