"""A confirmation destroys what it counted, and nothing else. Another tab changes the cache in between."""

import csv
import io
import json
import re

import pytest

from tests.support import samples
from tests.support.programs import eventually
from tests.support.samples import SECRET, key, plant
from tests.support.server import words


def hidden_fields(page):
    return dict(re.findall(r'<input type="hidden" name="(selection|again)" value="(\w*)"', page.text))


def held(served):
    return {path.stem for path in served.root.glob("*/*.rds")}


def trashed(served):
    return {path.stem for path in served.root.glob(".cacheapp/trash/*/*/*.rds")}


def test_emptying_the_trash_asks_again_if_more_came(empty):
    first, second = plant(empty.root, key(1)), plant(empty.root, key(2))
    empty.api.delete(empty.entry(first))
    question = empty.web.get(f"{empty.url}/empty-trash")
    empty.api.delete(empty.entry(second))
    again = empty.web.submit(f"{empty.url}/empty-trash", hidden_fields(question))
    assert "nothing was removed" in words(again)
    assert "Delete 2 entries" in words(again)
    assert trashed(empty) == {first, second}
    assert "Deleted 2 entries" in words(empty.web.submit(f"{empty.url}/empty-trash", hidden_fields(again)))
    assert trashed(empty) == set()


@pytest.mark.parametrize("options", [{}, {"purge": "on"}])
@pytest.mark.slow
def test_a_clear_never_takes_an_entry_that_was_not_counted(empty, options):
    plant(empty.root, key(1))
    question = empty.web.get(f"{empty.url}/clear")
    plant(empty.root, key(2))
    again = empty.web.submit(f"{empty.url}/clear", hidden_fields(question) | options)
    assert "Clear 2 entries" in words(again)
    assert held(empty) == {key(1), key(2)}
    plant(empty.root, key(3))
    done = empty.web.submit(f"{empty.url}/clear", hidden_fields(again) | options)
    assert "still holds 1 entry that came after the count" in words(done)
    assert held(empty) == {key(3)}


def test_a_purge_that_counted_nothing_removes_nothing(empty):
    plant(empty.root, key(1))
    assert "Clear 1 entry" in words(empty.web.submit(f"{empty.url}/clear", {"purge": "on"}))
    assert held(empty) == {key(1)}


def test_a_prune_by_size_removes_what_was_previewed_from_a_cache_in_use(empty):
    for number in range(4):
        plant(empty.root, key(number), created=1_700_000_000.0 + number)
    size = sum(samples.path_of(empty.root, key(number)).stat().st_size for number in (2, 3))
    url = f"{empty.url}/prune?max_size={size}B"
    question = empty.web.get(url)
    assert "2 entries of 4 will go" in words(question)
    empty.api.get(empty.entry(key(0)))
    empty.api.put(empty.entry(key(9)), json={"text": "New."})
    assert "Moved 2 entries" in words(empty.web.submit(url, hidden_fields(question)))
    assert held(empty) == {key(2), key(3), key(9)}
    assert f"at most {size} B" in empty.web.words("/log", params={"cache": empty.name})


def test_a_size_needs_a_unit_on_the_page(served):
    page = served.web.get(f"{served.url}/prune", params={"max_size": "500"})
    assert page.status_code == 422
    assert "such as 500MB" in words(page)
    assert 'name="max_size" value="500"' in page.text


def test_a_purge_takes_the_copies_of_its_secret_from_the_trash(empty):
    for number, text in enumerate([f"Use {SECRET}", f"Or {SECRET} instead", "Harmless."]):
        plant(empty.root, key(number), text)
    empty.api.delete(empty.entry(key(1)))
    empty.api.delete(empty.entry(key(2)))
    empty.api.put(empty.entry(key(0)), params={"replace": "true"}, json={"text": f"Still {SECRET}"})
    done = empty.web.submit(f"{empty.url}/remove", {"key": key(0), "purge": "on"})
    assert "Also deleted 2 copies from the trash" in words(done)
    assert (held(empty), trashed(empty)) == (set(), {key(2)})


def test_an_overwritten_entry_is_logged_and_can_be_put_back(empty):
    empty.api.put(empty.entry(key(1)), json={"text": "Das alte Wort."})
    empty.api.put(empty.entry(key(1)), params={"replace": "true"}, json={"text": "The new word."})
    assert f"replaced {empty.name} {key(1)}" in empty.web.words("/log", params={"cache": empty.name})
    manage = empty.web.get(f"{empty.url}/manage")
    assert "Das alte Wort." in words(manage)
    batch = re.search(r'name="batch" value="([^"]+)"', manage.text)[1]
    empty.web.submit(f"{empty.url}/restore", {"batch": batch, "replace": "1"})
    assert empty.api.get(empty.entry(key(1))).json()["text"] == "Das alte Wort."
    assert "The new word." in empty.web.words(f"{empty.url}/manage")


def test_the_trash_shows_every_batch_with_its_reason(empty):
    for number in range(22):
        plant(empty.root, key(number), f"Reply number {number}.")
    for number in range(21):
        empty.api.delete(empty.entry(key(number)))
    assert empty.api.delete(f"{empty.url}/entries", params={"q": "number"}).json()["removed"] == 1
    assert re.search(r"removed .* by boss: .*number", empty.web.words(f"{empty.url}/manage"))
    assert "Reply number 0." in empty.web.words(f"{empty.url}/manage?page=2")


def exported(served, ticked=(), **params):
    response = served.web.submit(f"{served.url}/export", {"key": list(ticked)}, params=params)
    return [json.loads(line)["key"] for line in response.text.splitlines()]


def test_the_start_of_a_key_selects_the_same_entry_to_list_export_and_remove(served):
    wanted = next(each for each in sorted(held(served)) if len(each) == 64)
    assert [each["key"] for each in served.listed(q=wanted[:5])] == exported(served, q=wanted[:5]) == [wanted]
    url = f"{served.url}/remove?q={wanted[:5]}"
    served.web.submit(url, hidden_fields(served.web.get(url)))
    assert trashed(served) == {wanted}


def test_ticked_rows_are_what_is_exported(served):
    ticked = sorted(held(served))[:2]
    assert exported(served, ticked) == ticked
    table = served.web.submit(f"{served.url}/export?format=csv", {"key": ticked}).content.decode("utf-8-sig")
    assert [row["key"].lstrip("'") for row in csv.DictReader(io.StringIO(table))] == ticked


def test_the_export_menu_counts_what_it_cannot_decode(empty):
    plant(empty.root, key(1))
    samples.plant_bytes(empty.root, key(2), b"not an entry")
    eventually(lambda: "1 entry cannot be decoded" in empty.web.words(f"{empty.url}/entries"))
    assert exported(empty) == [key(1)]
