import os
import shutil

import pytest

from cacheapp import Unavailable
from tests.support import samples
from tests.support.programs import eventually, run_r
from tests.support.samples import about, key, plant

TEXTS = {
    "japanese": "要約：今期の売上は12%増加しました。GPU代も",
    "korean": "매출이 증가했습니다",
    "thai": "รายได้เพิ่มขึ้น",
    "hindi": "राजस्व बढ़ा",
    "french": "Le CAFÉ d'Œdipe, Straße",
    "russian": "Выручка выросла",
    "code": 'C++ and a_b, "quoted" (100%) NOT near*',
    "plain": "C and a b quoted 100 growing strongly",
    "emoji": "done🤖 ❤️",
}
SEARCHES = {
    "売上": "japanese",
    "上は12": "japanese",
    "増": "japanese",
    "売増": "",
    "gpu": "japanese",
    "１２％": "japanese",
    "매출": "korean",
    "เพิ่ม": "thai",
    "राजस्व": "hindi",
    "cafe": "french",
    "strasse": "french",
    "ВЫРУЧКА": "russian",
    "c++": "code",
    "a_b": "code",
    "%": "code japanese",
    "100%": "code",
    "100": "code plain",
    '"': "code",
    "NOT": "code",
    "near*": "code",
    "quoted grow": "plain",
    '"growing strongly"': "plain",
    '"strongly growing"': "",
    "🤖": "emoji",
    "❤": "emoji",
    "done ": "emoji",
    "'; DROP TABLE x; --": "",
    "\\ \0 \u200d \u0301 ^ {a}:": "",
    key("thai")[:6].upper(): "thai",
}


def test_search_takes_any_characters(serve, tmp_path):
    for name, text in TEXTS.items():
        plant(tmp_path / "c", key(name), text)
    served, names = serve(tmp_path / "c"), {key(name): name for name in TEXTS}
    found = {query: " ".join(sorted(names[each["key"]] for each in served.listed(q=query))) for query in SEARCHES}
    assert found == SEARCHES
    assert {served.web.get(f"{served.url}/entries", params={"q": query}).status_code for query in SEARCHES} == {200}


@pytest.mark.slow
def test_a_search_with_more_matches_than_are_counted_still_pages_and_removes_them_all(serve, tmp_path):
    for number in range(5200):
        plant(
            tmp_path / "c",
            key(number),
            "common, word" if number > 9 else "word, common",
            created=number * 1000.0,
            model=f"m{number % 2}",
        )
    served = serve(tmp_path / "c")
    eventually(lambda: not served.stats("indexing"), seconds=90)
    assert "At least 5,001 entries" in served.web.words(f"{served.url}/entries?q=common,")
    first = served.listed(q="common,", model="m1", sort="date-asc", limit=2)
    assert [each["key"] for each in first] == [key(11), key(13)]
    assert served.api.delete(f"{served.url}/entries?q=common,").json()["removed"] == 5190


def test_files_that_r_adds_and_removes_show_up(served):
    new = samples.path_of(served.root, key(1))
    run_r(
        "x <- readRDS(args[1]); x$result$text <- 'Written by R.'; dir.create(dirname(args[2]), FALSE)\n"
        "saveRDS(x, args[2]); unlink(args[1])",
        served.root / about("xz")["path"],
        new,
    )
    eventually(lambda: served.listed(q="written") and not served.listed(q="xz"))
    assert served.stats("entries") == 25


def test_a_file_rewritten_in_place_shows_up(served):
    source = samples.path_of(served.root.parent, plant(served.root.parent, about("xz")["key"], "Rewritten."))
    (served.root / about("xz")["path"]).write_bytes(source.read_bytes())
    assert eventually(lambda: served.listed(q="rewritten"))


@pytest.mark.parametrize("mount_point_stays", [False, True])
@pytest.mark.slow
def test_a_missing_directory_is_shown_as_such_and_keeps_its_history(served, mount_point_stays):
    served.api.get(served.entry(about("xz")["key"]))
    away = served.root.rename(served.root.with_name("away"))
    if mount_point_stays:
        served.root.mkdir()
    assert "is not there" in served.server.cli("index", served.name, status=2).stderr
    assert served.stats("missing", "entries", "hits") == (True, 25, 1)
    for page in (served.url, f"{served.url}/entries", f"{served.url}/audit", f"{served.url}/manage"):
        assert "This cache is not there" in served.web.words(page)
    assert served.api.put(served.entry(key(1)), json={"text": "x"}).json()["code"] == "missing"
    shutil.rmtree(served.root, ignore_errors=True)
    away.rename(served.root)
    assert served.listed(q="xz")[0]["hits"] == 1


@pytest.mark.slow
def test_old_usage_reports_go_once_they_are_counted(start_server, clean):
    folder = clean / ".cacheapp" / "usage"
    folder.mkdir(parents=True)
    for run in range(10_003):
        (folder / f"{run}.json").write_text('{"hits": 1}' if run < 5 else "{}")
        os.utime(folder / f"{run}.json", (run, run))
    server = start_server(clean)
    eventually(lambda: server.sql("SELECT count(*) FROM cacheapp_usagerun") == [(10_000,)])
    assert sorted(int(path.stem) for path in folder.iterdir()) == list(range(3, 10_003))
    assert server.api().get("/caches/clean").json()["hits"] == 5


def test_progress_reaches_its_end_although_an_entry_goes_meanwhile(admin, tmp_path):
    from cacheapp.server.caches import registering
    from cacheapp.server.index import indexer

    doomed, *_ = (samples.path_of(tmp_path, each) for each in [plant(tmp_path, key(number)) for number in range(3)])
    told = []

    def progress(done, total):
        told.append((done, total))
        doomed.unlink(missing_ok=True)

    indexer.sync(registering.add_all(admin, str(tmp_path))[0], progress=progress)
    assert told == [(0, 3), (2, 3), (3, 3)]


def test_an_index_is_built_where_an_insert_returns_no_ids_as_on_sqlite_3_34(admin, clean, monkeypatch):
    from django.db import connection

    from cacheapp.server.caches import registering
    from cacheapp.server.index import indexer

    monkeypatch.setattr(type(connection.features), "can_return_rows_from_bulk_insert", False)
    (cache,) = registering.add_all(admin, str(clean))
    indexer.sync(cache)
    assert sum(group.entries for group in cache.groups.all()) == 25


def test_a_disk_that_goes_during_a_first_index_keeps_its_history(admin, clean):
    from cacheapp.server.caches import registering, registry
    from cacheapp.server.index import indexer

    (cache,) = registering.add_all(admin, str(clean))
    waiting = registry.get(admin, cache.name)
    indexer.sync(cache)
    clean.rename(clean.with_name("away"))
    clean.mkdir()
    with pytest.raises(Unavailable, match="is not there"):
        indexer.sync(waiting)
    assert sum(group.entries for group in cache.groups.all()) == 25
