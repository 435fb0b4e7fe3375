import json
from random import Random

import pytest

from cacheapp import BadInput, Request, canonical_key
from cacheapp.core.keys.r_hash import format_double
from tests.support import samples
from tests.support.programs import require, run, run_r

FIELDS = {"api": "chat", "base_url": "u", "model": "m", "max_output": 9, "messages": [{"role": "user", "content": "a"}]}


def with_tuples(value):
    if isinstance(value, dict):
        return tuple(value["$vector"]) if "$vector" in value else {k: with_tuples(v) for k, v in value.items()}
    return [with_tuples(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("vector", samples.load("harnessr-keys.json"), ids=lambda vector: vector["name"])
def test_harnessr_vectors(vector):
    request = Request(**with_tuples(vector["request"]))
    assert (request.key, request.legacy_key) == (vector["key"], vector["legacy_key"])


@pytest.mark.parametrize("vector", samples.load("skill-bench-keys.json"), ids=lambda vector: vector["name"])
def test_skill_bench_vectors(vector):
    assert canonical_key(**vector["request"]) == vector["key"]


def test_doubles_are_written_as_r_writes_them():
    random = Random(1)
    numbers = [0.1 + 0.2, 1e5, 1e-4, 0.00015, 123456.0, 1e15, 1e22, -1.5e-7, 1 / 3, 99999.5, 1e-300, 110000.0]
    numbers += [
        round(random.uniform(-9, 9), random.randint(0, 9)) * 10.0 ** random.randint(-12, 12) for _ in range(300)
    ]
    # `format` with 15 digits is the rule itself; `as.character` has changed between releases of R.
    printed = run_r("for (x in as.numeric(args)) cat(format(x, digits = 15), '\\n')", *(f" {n.hex()}" for n in numbers))
    assert [format_double(number) for number in numbers] == printed.split()


def test_canonical_key_agrees_with_ruby_on_exponents_and_key_order():
    config = {"é": 1e-05, "Z": 1e16, "a": [1.5e-9, 100.0, 10**20], "😀": True, "ｚ": None}
    fields = {"provider": "p", "model": "m", "system_prompt": "\b\f\x00", "messages": [], "provider_config": config}
    script = """
      sort = ->(v) { v.is_a?(Hash) ? v.sort.to_h.transform_values(&sort) : v.is_a?(Array) ? v.map(&sort) : v }
      exit 3 if JSON.generate([1e-5]) != "[1.0e-05]"
      puts Digest::SHA256.hexdigest(JSON.generate(sort.(JSON.parse(STDIN.read))))"""
    request = json.dumps({**fields, "tools": None, "temperature": None})
    done = run([require("ruby"), "-Eutf-8", "-rjson", "-rdigest", "-e", script], input=request, status=None)
    if done.returncode == 3:
        pytest.skip("this release of Ruby's json gem spells exponents in another way")
    assert canonical_key(**fields) == done.stdout.strip()


@pytest.mark.parametrize(
    "message", [{"role": "user", "content": "a", "name": "x"}, {"role": "user", "content": [{"type": "image"}]}]
)
def test_a_message_that_the_key_would_not_cover_points_to_canonical_key(message):
    with pytest.raises(BadInput, match="canonical_key"):
        Request(**FIELDS | {"messages": [message]})


@pytest.mark.parametrize(
    "change",
    [
        {"api": "x"},
        {"draw_index": -1},
        {"max_output": 1.5},
        {"temperature": "1"},
        {"extra": {"a": (1, "b")}},
        {"model": None},
    ],
)
def test_bad_fields_are_refused(change):
    with pytest.raises(BadInput):
        Request(**FIELDS | change)


def test_a_value_deeper_than_r_reads_is_refused():
    value = 1
    for _ in range(32):
        value = [value]
    assert Request(**FIELDS, extra=value).key
    with pytest.raises(BadInput, match="32 levels"):
        Request(**FIELDS, extra=[value])


def test_a_request_does_not_follow_its_list_of_messages():
    messages = [{"role": "user", "content": "a"}]
    request = Request(**FIELDS | {"messages": messages})
    messages.append({"role": "assistant", "content": "b"})
    assert request == Request(**FIELDS)
