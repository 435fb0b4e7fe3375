"""Sign-in, forms and figures say only what is true."""

import json
import re

import httpx
import pytest

from cacheapp import Cache, CacheWarning
from tests.support.programs import eventually
from tests.support.samples import SECRET, key, plant
from tests.support.server import words


def test_a_cookie_is_refused_after_its_sign_out_and_other_sign_ins_go_on(server):
    web, other = server.session(), server.session()
    cookies = dict(web.cookies)
    web.submit("/signout")
    assert httpx.get(server.url, cookies=cookies).headers["location"] == "/signin"
    assert other.get("/").url.path == "/"


def test_a_new_token_does_not_inherit_a_revoked_namesakes_entries(empty):
    for number in (1, 2):
        empty.server.api(empty.server.token("write", name="twice")).put(empty.entry(key(number)), json={"text": "A."})
        empty.api.delete("/tokens/twice")
    assert sorted(each["stored_by"] for each in empty.listed()) == ["twice", "twice#2"]


def test_a_refused_form_comes_back_with_its_message(served):
    referer = {"Referer": f"{served.server.url}{served.url}/manage"}
    page = served.web.submit(f"{served.url}/import", files={"file": ("empty.jsonl", b"\n")}, headers=referer)
    assert page.status_code == 422
    assert "holds no entries" in words(page)
    assert "Preview…" in words(page)


def test_an_import_lists_its_skips_and_leaves_prompts_out_of_a_cache_that_keeps_none(empty):
    lines = [{"key": key(1), "text": "Fine.", "prompt": "A private question"}, {"key": key(2), "text": SECRET}]
    page = empty.web.submit(f"{empty.url}/import", files={"file": ("in.jsonl", "\n".join(map(json.dumps, lines)))})
    assert re.search("line 2 secret", words(page))
    assert "The prompts of 1 were left out" in words(page)
    assert empty.api.get(empty.entry(key(1))).json()["prompt"] is None


@pytest.mark.slow
def test_compare_tells_model_and_finish_apart_and_shows_a_late_difference(serve, tmp_path):
    for name, model, finish, last in (("a", "small", "stop", "north"), ("b", "large", "end_turn", "south")):
        plant(tmp_path / name, key(1), model=model)
        plant(tmp_path / name, key(2), finish_reason=finish)
        plant(tmp_path / name, key(3), "Go on. " * 20_000 + last)
    a, b = serve(tmp_path / "a"), serve(tmp_path / "b")
    page = a.web.words(f"/compare?a={a.name}&b={b.name}")
    assert "Different replies 3" in page
    assert all(word in page for word in ("small", "large", "end_turn", "north", "south"))


def test_keys_says_that_an_untrusted_cache_would_not_answer(serve, tmp_path):
    request = {"api": "chat", "base_url": "x", "model": "m", "max_output": 5, "messages": []}
    served = serve(tmp_path / "cache", untrusted="on")
    plant(served.root, served.api.post("/keys", json=request).json()["key"])
    page = words(served.web.submit(f"{served.url}/keys", {"request": json.dumps(request)}))
    assert "is not trusted" in page


def test_hits_in_the_directory_are_not_shown_as_none(empty):
    with Cache(empty.root) as cache:
        cache.put(key(1), "A reply.")
        cache.get(key(1))
    eventually(lambda: empty.stats("hits"))
    assert "Hits not recorded" in empty.web.words(empty.entry(key(1)))


@pytest.mark.parametrize("fallback", ["absent", "above", "https://host.example/team"])
def test_a_fallback_that_would_never_answer_is_refused(server, tmp_path, fallback):
    plant(tmp_path / "above" / "real", key(1))
    (tmp_path / "cache").mkdir()
    given = fallback if ":" in fallback else str(tmp_path / fallback)
    assert server.session().submit("/add", {"path": str(tmp_path / "cache"), "fallback": given}).status_code == 422


def test_a_program_is_warned_of_a_fallback_that_is_not_there(tmp_path):
    with pytest.warns(CacheWarning, match="answers nothing"):
        Cache(tmp_path / "cache", fallback=tmp_path / "absent")


@pytest.mark.slow
def test_the_overview_of_many_caches_comes_in_pages_and_all_are_indexed(start_server, tmp_path):
    roots = [tmp_path / f"c{number:02}" for number in range(52)]
    for root in roots:
        plant(root, key(1))
    server = start_server(*roots)
    browser, api = server.session(), server.api()
    pages = [re.findall(r'href="/caches/(c\d+)"', browser.get("/", params={"page": n}).text) for n in (1, 2)]
    assert (len(pages[0]), pages[1]) == (50, ["c50", "c51"])
    assert 'hx-get="/?page=2"' in browser.get("/?page=2").text
    eventually(lambda: api.get("/caches/c51").json()["entries"] == 1)
