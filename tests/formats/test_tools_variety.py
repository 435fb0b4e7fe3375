"""What other tools' caches hold besides the samples' chat replies. None of it is a false alarm or a silent misread."""

import json
import struct

import diskcache
import pytest

from cacheapp.core.errors import Unusable
from cacheapp.formats import pickles
from cacheapp.formats.tools import ag2, dspy, litellm
from cacheapp.stores import discovery
from cacheapp.stores.opener import open_store
from tests.support import peers
from tests.support.samples import DATA

# Each was written by the release that it is named for.
PICKLES = DATA / "peers" / "pickles"
OPENAI_OBJECT = (PICKLES / "openai-0.28.1.pickle").read_bytes()
PLAIN_STATE = b"(K\x03V<\nNNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
OPENAI_CLASS = b"copenai.openai_object\nOpenAIObject\n"


def dtype(code="f4", copy=b"\x88", state=PLAIN_STATE):
    return b"cnumpy\ndtype\n(V" + code.encode() + b"\n\x89" + copy + b"tR" + state


def array(data, kind=None, shape=b"K\x02"):
    buffer = b"C" + bytes([len(data)]) + data
    return b"cnumpy._core.numeric\n_frombuffer\n(" + buffer + (kind or dtype()) + b"(" + shape + b"tVC\ntR."


def planted(tmp_path, sample, value):
    path = peers.copy(sample, tmp_path)
    key = peers.plant_row(next(path.rglob("cache.db")), value)
    return next(each for each in peers.inspected(path) if each.key == key)


def codes(found):
    return [code for code, _ in found.problems]


def test_early_autogen_is_read_with_the_key_that_it_kept_and_its_timeouts(tmp_path):
    with diskcache.Cache(tmp_path / "41") as cache:
        cache.set(json.dumps({"model": "gpt-4", "prompt": "Slow."}), -1)
    peers.sql(
        tmp_path / "41/cache.db", "INSERT INTO Cache (key, raw, mode, value) VALUES ('{}', 1, 4, ?)", OPENAI_OBJECT
    )
    found = {each.entry.reply.text: each for each in peers.inspected(tmp_path)}
    reply = found["Seven."].entry.reply
    assert (reply.model, reply.usage.output, codes(found[""])) == ("gpt-4", 2, ["failed"])
    assert found["Seven."].problems == [("secret", 'Its stored headers or settings hold a value for "api_key".')]


@pytest.mark.parametrize("name", sorted(path.name for path in PICKLES.glob("numpy-*")))
def test_a_numpy_matrix_reads_the_same_in_each_of_its_forms(name):
    assert pickles.read((PICKLES / name).read_bytes(), dspy.EXPECTED).value == [[[1, 2, 3], [4, 5, 6]]] * 7


def test_an_array_in_dspy_is_an_embedding_whatever_its_bytes_spell(tmp_path):
    found = planted(tmp_path, "dspy-legacy", array("\u202e?".encode() + struct.pack("<f", 0.5)))
    assert (found.entry.reply.parts.embedding_sizes, found.problems) == ((2,), [])


@pytest.mark.parametrize(
    ("tool", "data", "code"),
    [
        (dspy, array(bytes(16), dtype("O8")), "code"),
        (dspy, array(bytes(8), dtype(state=PLAIN_STATE.replace(b"K\x00", b"K?"))), "code"),
        (dspy, array(bytes(8), dtype(copy=b"\x89")), "code"),
        (dspy, array(bytes(8), dtype(state=PLAIN_STATE * 2)), "code"),
        (dspy, array(bytes(8), b"VO\n"), "code"),
        (dspy, b"cnumpy\nndarray\n(K\x01tR.", "code"),
        (dspy, b"cnumpy\nload\n.", "code"),
        (dspy, b"cnumpy\ndtype\n.", "code"),
        (dspy, array(bytes(8), shape=b"J\xff\xff\xff\x7fK\x00"), "too-large"),
        (dspy, array(bytes(4)), "unreadable"),
        (litellm, array(bytes(8)), "code"),
        (ag2, OPENAI_CLASS + b"(NNNNNNVhttp://127.0.0.1\ntR.", "code"),
        (ag2, OPENAI_CLASS + b")R}Vextend\n" + OPENAI_CLASS + b"sb(Ne.", "code"),
        (dspy, OPENAI_OBJECT, "code"),
    ],
)
def test_any_other_use_of_those_globals_is_refused(tool, data, code):
    with pytest.raises(Unusable) as raised:
        pickles.read(data, tool.EXPECTED)
    assert raised.value.code == code


@pytest.mark.parametrize(
    ("sample", "value", "text"),
    [
        ("dspy-legacy", [{"text": "Oslo | A city.", "pid": 7, "score": 21.5}], "passage 1: Oslo | A city."),
        ("litellm", {"response": '{"id": "r", "results": [{"index": 1, "relevance_score": 0.5}]}'}, "document 1: 0.5"),
        ("litellm", {"response": '{"text": "Spoken words.", "usage": null}'}, "Spoken words."),
    ],
)
def test_a_retrieval_a_ranking_and_a_transcript_are_replies(tmp_path, sample, value, text):
    found = planted(tmp_path, sample, value)
    assert (found.entry.reply.text, found.problems) == (text, [])


@pytest.mark.parametrize(
    ("value", "text", "tokens", "expected"),
    [
        ({"output": "Hi.", "tokenUsage": {"prompt": 3, "completion": 2}}, "Hi.", 5, []),
        ({"output": [{"a": "é"}]}, '[{"a": "é"}]', None, []),
        ({"embedding": [0.5, 1], "tokenUsage": {}}, "", None, []),
        ({"output": "Hi", "finishReason": "length"}, "Hi", None, ["truncated"]),
        ({"output": "No.", "isRefusal": True}, "No.", None, ["failed"]),
        ({"output": {"message": {"content": [{"text": "Hi."}]}}, "stopReason": "end_turn"}, "Hi.", None, []),
    ],
)
def test_promptfoo_stores_what_scripts_and_sdks_return(tmp_path, value, text, tokens, expected):
    pair = ["keyv:python:provider.py", {"value": json.dumps({"value": json.dumps(value)})}]
    (tmp_path / "cache.json").write_text(json.dumps({"cache": [pair], "lastExpire": 0}))
    (found,) = peers.inspected(tmp_path)
    assert (found.entry.reply.text, found.entry.reply.usage.total, codes(found)) == (text, tokens, expected)


def langchain_row(tmp_path, llm, response):
    path = tmp_path / ".langchain.db"
    peers.sql(path, "CREATE TABLE full_llm_cache (prompt, llm, idx, response)")
    peers.sql(path, "INSERT INTO full_llm_cache VALUES ('Name a prime.', ?, 0, ?)", llm, response)
    return peers.inspected(path)[0]


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("\n\nSeven.", []),
        ("7", []),
        ('{"prime": 7}', []),
        ("", ["empty"]),
        ('{"prime": ', ["broken-json"]),
        ('{"lc": 1, "type": "constr', ["unreadable"]),
    ],
)
def test_a_langchain_row_may_hold_the_plain_text_of_its_reply(tmp_path, response, expected):
    found = langchain_row(tmp_path, "[]", response)
    assert (found.entry.reply.text, codes(found)) == (response, expected)


@pytest.mark.parametrize(
    ("llm", "model"),
    [
        ("[('_type', 'openai'), ('model_name', 'small'), ('stop', None)]", "small"),
        ("[('_type', 'huggingface_hub'), ('repo_id', 'org/small')]", "org/small"),
        ("""{"lc": 1, "kwargs": {"model": "small"}}---[('stop', None), ('tools', [{'model': 'T'}])]""", "small"),
        ("""{"lc": 1, "kwargs": {"model": "small"}}---[('model', 'large')]""", "large"),
        ("[('_type', 'fake'), ('model', None)]", None),
    ],
)
def test_langchains_model_is_in_the_llm_column(tmp_path, llm, model):
    assert langchain_row(tmp_path, llm, "Seven.").entry.reply.model == model


def test_langchains_first_table_is_read_and_removed_from(tmp_path):
    peers.sql(path := tmp_path / "old.db", "CREATE TABLE llm_cache (prompt, llm, response, PRIMARY KEY (prompt, llm))")
    peers.sql(path, "INSERT INTO llm_cache VALUES ('Name a prime.', ?, 'Seven.')", "[('model_name', 'small')]")
    store = open_store(tmp_path)
    (entry,) = store.entries()
    assert (entry.prompt, entry.reply.model, entry.reply.text) == ("Name a prime.", "small", "Seven.")
    assert (store.remove([entry.key]).count, store.size().entries) == (1, 0)
    assert (store.restore().count, list(store.entries())) == (1, [entry])


def test_another_programs_table_of_that_name_is_not_langchains(tmp_path):
    beside = peers.copy("langchain", tmp_path) / ".langchain.db"
    for path in (tmp_path / "app.db", beside):
        peers.sql(path, "CREATE TABLE llm_cache (hash, response)")
    assert (discovery.at(str(tmp_path / "app.db")), peers.messages(beside, "uninspectable")) == ([], [])
