import html
import io
import re
import shutil
import tarfile
import zipfile

import pytest

from tests.support import samples
from tests.support.samples import RECORDING, about, key, plant
from tests.support.server import words


def test_pages_forbid_everything_but_our_own_assets(served):
    for path in ("/", served.url, "/signin", "/nowhere"):
        policy = served.web.get(path).headers["content-security-policy"]
        assert policy.startswith("default-src 'none'")
        assert "unsafe" not in policy


def test_paging_goes_forward_and_back(serve, tmp_path):
    for number in range(120):
        plant(tmp_path / "c", key(number), created=float(number // 7))
    served = serve(tmp_path / "c")

    def follow(page, rel):
        link = re.search(f'rel="{rel}" href="(.*?)"', page)
        return link and served.web.get(f"{served.url}/entries{html.unescape(link[1])}").text

    def keys(page):
        return re.findall(r'name="key" value="(\w+)"', page)

    first = served.web.get(f"{served.url}/entries").text
    second = follow(first, "next")
    third = follow(second, "next")
    assert (len({*keys(first), *keys(second), *keys(third)}), follow(third, "next")) == (120, None)
    assert (keys(follow(third, "prev")), keys(follow(second, "prev"))) == (keys(second), keys(first))


def test_a_facet_is_counted_without_its_own_choice(served):
    page = served.web.words(f"{served.url}/entries?model=gpt-5-mini")
    assert "gpt-4o-mini 23 gpt-5-mini 1" in page
    assert "Key current 1 " in page


def test_an_entry_shows_its_tool_calls(served):
    raw = samples.chat_raw({"tool_calls": [{"function": {"name": "find_prime", "arguments": '{"below":9}'}}]})
    assert 'Calls find_prime { "below" : 9 }' in served.web.words(served.entry(plant(served.root, key(1), "", raw=raw)))


def test_an_attached_recording_gives_prompts_and_counts_once(served):
    def attach():
        served.web.submit(f"{served.url}/attach", files={"recording": ("run.json", RECORDING.read_bytes())})
        return served.stats("hits", "misses", "legacy_hits")

    assert attach() == attach() == (3, 6, 1)
    assert "user Name a prime." in served.web.words(served.entry(about("legacy key, old shape")["key"]))
    assert "matched by model and text user Fill the row." in served.web.words(
        served.entry(about("structured reply")["key"])
    )
    served.web.submit(f"{served.url}/detach", {"recording": "run.json"})
    assert served.listed(finding="differs-from-recording") == []
    assert attach() == (3, 6, 1)


def test_trust_is_refused_if_the_cache_changed_after_its_audit(serve, clean):
    served = serve(clean, untrusted="on")
    digest = re.search(r'name="digest" value="(\w+)"', served.web.get(f"{served.url}/audit").text)[1]
    plant(clean, key(1))
    assert "changed since that audit" in words(served.web.submit(f"{served.url}/trust", {"digest": digest}))
    assert served.stats("trusted") is False


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("cache/ff", {"type": tarfile.SYMTYPE, "linkname": "elsewhere"}, "It is a link"),
        ("cache/ff", {"type": tarfile.LNKTYPE, "linkname": "cache/8a"}, "It is a link"),
        ("../../escaped", {}, "leaves the folder"),
        ("C:\\escaped", {}, "leaves the folder"),
        ("huge", {"size": 5 << 30}, "limit of 4 GiB"),
    ],
)
@pytest.mark.slow
def test_a_refused_upload_leaves_nothing_behind(server, clean, name, fields, cause):
    archive, info = io.BytesIO(), tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(info, field, value)
    tarfile.TarFile(fileobj=archive, mode="w").add(clean, "cache")
    before = set(server.home.rglob("*"))
    response = server.session().submit("/upload", files={"archive": ("a.tar", archive.getvalue() + info.tobuf())})
    assert cause in words(response)
    assert set(server.home.rglob("*")) == before
    assert server.api().get("/caches").json() == {"items": []}


def test_an_upload_is_audited_with_what_came_beside_it(server, tmp_path):
    for name in ("one", "two"):
        samples.copy("clean", tmp_path / "top" / name)
    (tmp_path / "top/.Renviron").touch()
    with open(shutil.make_archive(tmp_path / "both", "gztar", tmp_path / "top"), "rb") as archive:
        assert "held 2 caches" in words(server.session().submit("/upload", files={"archive": archive}))
    findings = server.api().get("/caches/both-one/audit").json()["findings"]
    assert [(each["code"], each["path"]) for each in findings if each["code"] != "legacy-key"] == [
        ("startup-file", "../.Renviron")
    ]


def test_export_follows_the_filter(served):
    response = served.web.get(f"{served.url}/export?format=zip&key_kind=legacy")
    assert response.headers["content-disposition"] == f'attachment; filename="{served.name}.zip"'
    assert len(zipfile.ZipFile(io.BytesIO(response.content)).namelist()) == 4


def test_a_yes_covers_only_the_entries_that_were_counted(served):
    action = "remove?q=saved"

    def selection(response):
        return {"selection": re.search(r'name="selection" value="(\w+)"', response.text)[1]}

    asked = served.web.get(f"{served.url}/{action}")
    plant(served.root, key(1), "Saved meanwhile.")
    again = served.web.submit(f"{served.url}/{action}", selection(asked))
    assert ("nothing was removed" in words(again), served.stats("entries")) == (True, 26)
    served.web.submit(f"{served.url}/{action}", selection(again))
    assert not samples.path_of(served.root, key(1)).exists()


def test_search_forgives_accents_and_quotes_and_a_quoted_word_is_exact(serve, tmp_path):
    texts = ["A cat.", "A category.", "It’s late.", "Καλημέρα κόσμε", "كَتَبَ الولد"]
    for text in texts:
        plant(tmp_path / "c", key(text), text)
    served = serve(tmp_path / "c")
    for query, text in zip(['"cat"', '"categ', "it's", "καλημερα", "كتب"], texts, strict=True):
        assert [each["text"] for each in served.listed(q=query)] == [text]


def test_an_untrusted_cache_does_not_answer_as_a_fallback(serve, clean, tmp_path):
    main, hit = serve(tmp_path / "main", fallback=str(clean)), about("xz")["key"]
    assert main.api.get(main.entry(hit)).status_code == 200
    serve(clean, untrusted="on")
    assert main.api.get(main.entry(hit)).status_code == 404
