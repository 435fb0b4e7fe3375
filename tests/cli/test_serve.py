import os
import re
import signal
import socket
import sys
from contextlib import ExitStack

import httpx
import pytest

from cacheapp import Cache
from tests.support import samples
from tests.support.programs import eventually, refusal, resource_limit, run, run_python
from tests.support.samples import ROOT, about, key, plant


@pytest.mark.slow
def test_counters_survive_a_restart_with_two_workers(start_server, clean):
    server = start_server(clean, "--workers", "2")
    token, hit = server.token(), about("xz")["key"]
    for name in (hit, hit, hit, key(1)):
        server.api(token).get(f"/caches/clean/entries/{name}")
    assert server.stop() == 0
    api = start_server().api(token)
    assert [api.get("/caches/clean").json()[name] for name in ("entries", "hits", "misses")] == [25, 3, 1]
    assert api.get("/caches/clean/entries?sort=hits&limit=1").json()["items"][0]["hits"] == 3


@pytest.mark.slow
def test_a_server_stops_although_downloads_have_just_been_dropped(start_server, clean):
    for number in range(24):
        plant(clean, key(number), "." * 1_000_000)
    server = start_server(clean)
    with ExitStack() as stack:
        browser = server.session()
        for _ in range(18):
            stack.enter_context(browser.stream("GET", "/caches/clean/export"))
    assert server.stop() == 0


def test_a_port_in_use_is_refused_also_when_cacheapp_has_it(cli, server):
    assert "is in use" in refusal(cli("serve", "--port", server.url.rpartition(":")[2], status=2))


def test_a_sqlite_that_is_too_old_is_named_with_the_way_out(tmp_path):
    code = "import sqlite3.dbapi2 as old, cacheapp.cli.main as cli; old.sqlite_version_info = 3, 20, 0; cli.main()"
    line = refusal(run_python(code, "serve", "--port", "0", env={"CACHEAPP_HOME": str(tmp_path)}, status=None))
    assert re.search(r'SQLite 3\.\d+ or later is required \(found 3\.20\.0\).*"django<6"', line)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_no_worker_outlives_a_killed_server(start_server):
    server = start_server()
    os.kill(server.process.pid, signal.SIGKILL)

    def port_is_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(server.url.rpartition(":")[2]))) != 0

    assert eventually(port_is_closed)


@pytest.mark.slow
def test_usual_locations_are_offered_and_the_fallback_rule_holds(start_server, tmp_path):
    main, old = tmp_path / "R/harnessr", tmp_path / "R/readgpt"
    plant(main, key(1))
    plant(old, key(2), "From readgpt.")
    server = start_server(env={"R_USER_CACHE_DIR": str(tmp_path)})
    for place in (main, old):
        assert str(place) in server.output
        assert str(place) in server.session().words("/")
    api, name = server.api(), server.add(main)
    assert api.delete(f"/caches/{name}/entries?all=true").json()["removed"] == 1
    assert api.get(f"/caches/{name}/entries/{key(2)}").json()["text"] == "From readgpt."


@pytest.mark.slow
def test_a_large_cache_is_served_while_it_is_indexed_and_shows_runs_that_never_met_the_server(start_server, tmp_path):
    root = tmp_path / "large"
    for number in range(4500):
        plant(root, key(number), f"Reply number{number}.")
    with Cache(root) as cache:
        cache.get(key(1))
    server = start_server(root)
    api = server.api()
    assert api.get(f"/caches/large/entries/{key(4499)}").status_code == 200
    # That hit may have indexed its entry first.
    eventually(lambda: re.search("Indexed large: 4,(499|500) entries", server.output), seconds=90)
    assert [api.get("/caches/large").json()[name] for name in ("entries", "hits")] == [4500, 2]
    assert len(api.get("/caches/large/entries?q=number4499").json()["items"]) == 1
    web = server.session()
    eventually(lambda: "4,500 in the harnessr format" in web.words("/caches/large/audit"), seconds=90)


@pytest.mark.slow
def test_a_full_disk_is_507_and_reads_go_on(start_server, clean):
    api = start_server(clean, preexec_fn=resource_limit("RLIMIT_FSIZE", 4 << 20)).api()
    before = samples.entry_files(clean)
    response = api.put(f"/caches/clean/entries/{key(1)}", json={"text": os.urandom(5 << 20).hex()})
    assert (response.status_code, response.json()["code"], samples.entry_files(clean)) == (507, "disk-full", before)
    assert api.get(f"/caches/clean/entries/{about('xz')['key']}").status_code == 200


@pytest.mark.slow
def test_behind_a_tls_proxy_the_public_address_is_allowed_and_cookies_are_secure(start_server):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = start_server("--port", port, env={"CACHEAPP_URL": "https://cache.example.org"})
    assert server.cli("link").stdout.startswith("https://cache.example.org/signin?code=")
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers={"Host": "cache.example.org"}) as proxy:
        signed_in = proxy.get(server.link.removeprefix(server.url)).headers["set-cookie"]
        csrf = proxy.get("/signin").headers["set-cookie"].partition(";")[0]
        assert "Secure" in signed_in
        headers = {"Cookie": f"{signed_in.partition(';')[0]}; {csrf}", "X-CSRFToken": csrf.partition("=")[2]}
        for origin, status in (("https://cache.example.org", 302), ("https://other.example.org", 403)):
            form = {"create": "1", "name": "team"}
            assert proxy.post("/add", data=form, headers={**headers, "Origin": origin}).status_code == status


@pytest.mark.slow
def test_the_demo(start_server):
    server = start_server("--demo")
    api, web = server.api(), server.session()
    caches = {cache["name"]: cache for cache in api.get("/caches").json()["items"]}
    assert list(caches) == ["demo-evals", "demo-paper", "demo-received", "demo-reports", "demo-runs"]
    assert sum(cache["entries"] for cache in caches.values()) > 2500
    assert (caches["demo-paper"]["frozen"], caches["demo-received"]["trusted"]) == (True, False)
    assert 0 < caches["demo-reports"]["legacy_hits"] < caches["demo-reports"]["hits"]
    assert all("sample data" in web.words(url) for url in ("/", "/caches/demo-evals", "/caches/demo-evals/entries"))
    assert [api.get(f"/caches/{name}/audit").json()["verdict"] for name in caches] == [
        "clean",
        "clean",
        "unsafe",
        "clean",
        "clean",
    ]
    assert len({each["code"] for each in api.get("/caches/demo-received/audit").json()["findings"]}) >= 12


@pytest.mark.slow
def test_manage_py_gives_a_working_dashboard(start_server, clean, tmp_path):
    manage = [sys.executable, str(ROOT / "manage.py")]
    run([*manage, "migrate"], env={"CACHEAPP_HOME": str(tmp_path / "home")})
    server = start_server(command=[*manage, "runserver", "--noreload", "127.0.0.1:0"])
    name, web = server.add(clean), server.session()
    assert web.get("/static/css/base.css").status_code == 200
    plant(clean, key(1), "Added later.")
    eventually(lambda: "Added later" in web.words(f"/caches/{name}/entries?q=later"))
