"""Search finds what the words say. Under `.ci/services` this runs on PostgreSQL too."""

import json

import pytest

from tests.support import samples
from tests.support.samples import key, plant

WORDS = [f"word{number}x" for number in range(20)]
CALL = {"function": {"name": "go", "arguments": json.dumps({"to": "north\nwalrus", "city": "Málaga"})}}
TEXTS = {
    "in order": "Un café noir, merci.",
    "out of order": "noir, un café",
    "japanese": "東京 大阪 の間",
    "reversed": "大阪 東京",
    "escaped": '{"a": "one\\nzebra", "b": "Z\\u00fcrich"}',
    "twenty": " ".join(WORDS),
    "nineteen": " ".join(WORDS[:19]),
}
SEARCHES = {
    '"café noir"': ["in order"],
    "“café noir”": ["in order"],
    "„café noir“": ["in order"],
    "café noir": ["in order", "out of order"],
    '"東京 大阪"': ["japanese"],
    "zebra": ["escaped"],
    "Zürich": ["escaped"],
    "walrus": ["call"],
    "Málaga": ["call"],
    " ".join(WORDS): ["twenty"],
}


@pytest.fixture
def planted(serve, tmp_path):
    for name, text in TEXTS.items():
        plant(tmp_path / "cache", key(name), text)
    plant(tmp_path / "cache", key("call"), "", raw=samples.chat_raw({"tool_calls": [CALL]}, "tool_calls"))
    return serve(tmp_path / "cache")


def test_each_search_finds_just_its_entries(planted):
    names = {key(name): name for name in [*TEXTS, "call"]}
    assert {q: sorted(names[each["key"]] for each in planted.listed(q=q)) for q in SEARCHES} == SEARCHES


def test_removing_a_phrase_leaves_its_words_in_another_order(planted):
    assert planted.api.delete(f"{planted.url}/entries", params={"q": '"café noir"'}).json()["removed"] == 1
    assert [each["text"] for each in planted.listed(q="café")] == ["noir, un café"]


def test_every_model_can_be_chosen(serve, tmp_path):
    for number in range(30):
        plant(tmp_path / "cache", key(number), model=f"model-{number}")
    served = serve(tmp_path / "cache")
    page = served.web.get(f"{served.url}/entries").text
    assert all(f'href="?model=model-{number}"' in page for number in range(30))
