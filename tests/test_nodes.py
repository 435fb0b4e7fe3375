"""Two nodes on one PostgreSQL and one bucket. Run them through `.ci/services`."""

import re
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psutil
import pytest

from cacheapp import Cache
from cacheapp.server import database
from tests.support import experiment, services
from tests.support.programs import CACHEAPP, eventually, refusal, run, run_python, texts_in_r
from tests.support.samples import key, plant
from tests.support.server import Server


@pytest.fixture
def nodes(tmp_path):
    """They start at once, on an empty database, and share no folder."""
    env = {"CACHEAPP_DATABASE_URL": services.new_database(), "CACHEAPP_STORAGE": services.new_prefix()}
    with ThreadPoolExecutor(2) as pool:
        started = list(pool.map(lambda name: Server(tmp_path / name, env=env), ("one", "two")))
    token = started[0].token(name="boss")
    for node in started:
        node.admin = node.api(token)
    assert started[0].admin.post("/caches", json={"name": "team"}).status_code == 201
    yield started
    for node in started:
        node.stop()
        assert "Traceback" not in node.output, node.output


def entry(number):
    return f"/caches/team/entries/{key(number)}"


def figures(node, *names):
    described = node.admin.get("/caches/team").json()
    return [described[name] for name in names]


def watchers(node):
    """The connections that hold the claim to watch a cache."""
    here = "database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    return node.sql(
        f"SELECT pid FROM pg_locks WHERE {here} AND locktype = 'advisory' AND classid = {database.WATCHING}"
    )


def test_what_one_node_does_holds_on_the_other(nodes):
    one, two = nodes
    for number in range(10):
        first, second = nodes if number % 2 else nodes[::-1]
        assert first.admin.get(entry(number)).status_code == 404
        assert first.admin.put(entry(number), json={"text": f"東京の天気 {number}"}).status_code == 201
        assert second.admin.put(entry(number), json={"text": "Later."}).json()["text"] == f"東京の天気 {number}"
        assert second.admin.get(entry(number)).status_code == 200
    for node in nodes:
        eventually(lambda node=node: figures(node, "entries", "hits", "misses", "writes") == [10] * 4)
        assert len(node.admin.get("/caches/team/entries?q=天気").json()["items"]) == 10

    one.admin.patch("/caches/team", json={"frozen": True})
    assert two.admin.put(entry("new"), json={"text": "No."}).status_code == 423
    two.admin.patch("/caches/team", json={"frozen": False})

    browser, writer = one.session(token := one.token("write", name="leaver")), two.api(token)
    assert "天気" in browser.words(f"{two.url}{entry(3)}")
    assert browser.submit(f"{two.url}/caches/team/remove", {"key": key(3)}).status_code == 200
    assert (one.admin.get(entry(3)).status_code, one.admin.post("/caches/team/restore").json()["restored"]) == (404, 1)
    assert writer.get(entry(3)).status_code == 200
    one.cli("token", "revoke", "leaver")
    eventually(lambda: writer.get(entry(3)).status_code == 401, seconds=10)
    assert "Sign in" in browser.words(f"{two.url}/")


def test_one_node_watches_and_killing_it_loses_nothing(nodes):
    direct = Cache(f"{nodes[0].env['CACHEAPP_STORAGE']}/caches/team")
    (claim,) = eventually(lambda: watchers(nodes[0]))
    port = nodes[0].sql(f"SELECT client_port FROM pg_stat_activity WHERE pid = {claim[0]}")[0][0]
    leader, other = sorted(
        nodes,
        key=lambda node: (
            port not in {each.laddr.port for each in psutil.Process(node.process.pid).net_connections("tcp")}
        ),
    )
    for number in range(20):
        assert leader.admin.put(entry(number), json={"text": "Kept."}).status_code == 201
    leader.kill()

    direct.put(key("direct"), "From the Python client.")
    direct.close()
    assert {other.admin.get(entry(number)).json()["text"] for number in range(20)} == {"Kept."}
    eventually(lambda: figures(other, "entries", "verdict") == [21, "clean"])
    assert len(watchers(other)) == 1
    assert watchers(other) != [claim]


def test_a_node_that_cannot_read_a_cache_leaves_it_to_another(start_server):
    prefix, env = services.new_prefix(), {"CACHEAPP_DATABASE_URL": services.new_database()}
    Cache(f"{prefix}/team").put(key(1), "Kept.")
    wrong = start_server(env=env | {"AWS_SECRET_ACCESS_KEY": "wrong"})
    run([*CACHEAPP, "add", f"{prefix}/team"], env=wrong.env | services.AWS)
    eventually(lambda: "The index is behind" in wrong.output)
    api = start_server(env=env).api()
    Cache(f"{prefix}/team").put(key(2), "Kept.")
    eventually(lambda: api.get("/caches/team").json()["entries"] == 2)
    assert wrong.output.count("The index is behind") == 1


def test_a_bucket_takes_one_long_change_at_a_time(nodes):
    one, two = nodes
    one.sql(
        "INSERT INTO cacheapp_job (cache_id, kind, actor, heartbeat, done, total, ended, failed, message) "
        "SELECT id, 'clear', 'boss', 1e12, 0, 0, false, false, '' FROM cacheapp_cache"
    )
    refused = two.admin.patch("/caches/team", json={"frozen": True}).json()
    assert (refused["code"], figures(two, "frozen")) == ("busy", [False])


def test_nodes_go_on_after_their_connections_to_the_database_are_cut(nodes):
    one, two = nodes
    one.admin.put(entry(1), json={"text": "Kept."})
    eventually(lambda: watchers(one))
    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    one.sql(f"SELECT pg_terminate_backend(pid) {others}")
    assert [node.admin.get(entry(1)).status_code for node in nodes] == [200, 200]
    eventually(lambda: figures(two, "hits", "entries") == [2, 1] and len(watchers(one)) == 1)


def test_an_upload_to_one_node_is_audited_on_the_other(nodes, suspect, tmp_path):
    (suspect / ".Rprofile").write_text("stop()")
    with open(shutil.make_archive(tmp_path / "sent", "zip", tmp_path, "suspect"), "rb") as archive:
        nodes[0].session().submit("/upload", files={"archive": archive})
    report = nodes[1].admin.get("/caches/sent/audit").json()
    assert (report["entries"], "startup-file" in {finding["code"] for finding in report["findings"]}) == (25, True)
    assert not list(nodes[0].home.rglob("*.rds"))


def test_a_key_is_found_by_its_index_in_a_cache_that_is_newer_than_the_statistics(nodes):
    def fill(cache_id):
        nodes[0].sql(
            "INSERT INTO cacheapp_indexedentry (cache_id, group_id, key, stamp, place, created, size, tokens, hits) "
            f"SELECT {cache_id}, 1, md5(n::text) || md5(n::text), 0, '', n, 1, 1, 0 FROM generate_series(1, 3000) n"
        )

    fill(100)
    nodes[0].sql("ANALYZE")
    fill(101)
    plan = nodes[0].sql(f"EXPLAIN SELECT id FROM cacheapp_indexedentry WHERE cache_id = 101 AND key = '{key(1)}'")
    assert "one_row_per_entry" in str(plan)


def test_more_requests_than_connections_wait_their_turn(nodes):
    node = nodes[0]
    node.admin.put(entry(1), json={"text": "Kept."})
    with ThreadPoolExecutor(48) as pool:
        answers = pool.map(node.admin.get, ["/caches/team/entries", "/caches/team", entry(1)] * 150)
        assert {answer.status_code for answer in answers} == {200}
    assert "cannot be saved" not in node.output


def test_downloads_that_stall_hold_no_connection(nodes, clean):
    node = nodes[0]
    for number in range(24):
        plant(clean, key(number), "." * 1_000_000)
    browser, url = node.session(), f"/caches/{node.add(clean)}/export"
    with ExitStack() as stack:
        downloads = [stack.enter_context(browser.stream("GET", url)) for _ in range(18)]
        assert {download.status_code for download in downloads} == {200}
        assert node.admin.get("/caches").status_code == 200


def test_the_commands_take_a_bucket(cli, clean):
    prefix = services.new_prefix()
    assert "Imported" in cli("import", clean, prefix).stdout
    assert "Verdict: clean" in cli("audit", prefix).stdout
    assert "Registered shared" in cli("add", f"{prefix}/", "--name", "shared").stdout
    assert cli("export", "shared").stdout == cli("export", prefix).stdout != ""
    assert "NoSuchBucket" in refusal(cli("add", "s3://no-such-bucket/x", status=2))
    assert "SignatureDoesNotMatch" in refusal(cli("audit", prefix, env={"AWS_SECRET_ACCESS_KEY": "wrong"}, status=2))


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_prefix_is_searched_for_caches_and_a_mistyped_one_is_refused(cli):
    prefix = services.new_prefix()
    for name in ("one", "more/two"):
        Cache(f"{prefix}/caches/{name}").put(key(1), "Kept.")
    Cache(f"{prefix}/caches/one").put(key(2), "Removed.")
    Cache(f"{prefix}/caches/one").delete(key(2))
    assert "nothing under" in refusal(cli("freeze", f"{prefix}/typo", status=2))
    cli("add", f"{prefix}/caches")
    assert sorted(cli("index").stdout.splitlines()) == ["one: 1 entry, 1 updated", "two: 1 entry, 1 updated"]


@pytest.mark.parametrize("setting", [{"AWS_ENDPOINT_URL": "127.0.0.1:9"}, {"AWS_ACCESS_KEY_ID": "test\n"}])
def test_a_malformed_aws_variable_is_a_clear_error_and_costs_no_model_call(cli, setting):
    prefix = services.new_prefix()
    assert "AWS_" in cli("audit", prefix, env=setting, status=2).stderr.splitlines()[-1]
    code = "import sys; from cacheapp import Cache; print(Cache(sys.argv[1]).fetch('a' * 64, lambda: 'paid').text)"
    assert run_python(code, prefix, env=setting).stdout == "paid\n"


def test_a_silent_bucket_is_given_up_and_costs_no_model_call():
    services.new_prefix()
    code = "from cacheapp import Cache; c = Cache('s3://b')\nfor k in 'abc': print(c.fetch(k * 64, lambda: k).text)"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        # `run` ends the program before the two minutes that an upload may take have passed.
        done = run_python(code, env={"AWS_ENDPOINT_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"})
    assert (done.stdout, done.stderr.count("CacheWarning")) == ("a\nb\nc\n", 1)


def test_a_bucket_works_after_a_fork_and_in_a_server_that_was_started_on_one(start_server):
    prefix = services.new_prefix()
    code = """
import multiprocessing, sys
from cacheapp import Cache
cache = Cache(sys.argv[1])
cache.put("a" * 64, "Seven.")
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(cache.get, ["a" * 64]).get(20).text)
"""
    assert run_python(code, f"{prefix}/team").stdout == "Seven.\n"
    assert start_server(f"{prefix}/team").api().get(f"/caches/team/entries/{'a' * 64}").json()["text"] == "Seven."


def test_a_database_or_bucket_that_is_down_is_a_clear_error_and_costs_no_model_call(cli):
    services.new_prefix()
    with closing(socket.socket()) as closed:
        closed.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{closed.getsockname()[1]}"
        line = refusal(cli("list", env={"CACHEAPP_DATABASE_URL": f"postgres://me:hunter2@{place}/x"}, status=2))
        assert ("refused" in line, "hunter2" in line) == (True, False)
        code = "from cacheapp import Cache; c = Cache('s3://b')\nfor k in 'abc': print(c.fetch(k * 64, lambda: k).text)"
        done = run_python(code, env={"AWS_ENDPOINT_URL": f"http://{place}"})
    assert (done.stdout, done.stderr.count("CacheWarning")) == ("a\nb\nc\n", 1)


def test_runs_compare_and_publish_work_across_nodes_and_r_loads_the_zip(nodes, provider, tmp_path):
    one, two = nodes
    token = one.token(name="author")
    one.admin.patch("/caches/team", json={"keep_prompts": True})
    eventually(lambda: figures(two, "keep_prompts") == [True])
    asked = ["First?", "Second?"]
    monday, got = experiment.run(f"{one.url}/team", provider.url, asked, "monday", token=token)
    friday, _ = experiment.run(f"{two.url}/team", provider.url, asked, "friday", token=token, read=False)
    web = two.session()
    assert re.search("friday .* monday ", web.words("/caches/team/runs"))
    assert re.search("First. Reply 1. .* Second. Reply 2.", web.words(f"/caches/team/runs/{monday}"))
    compared = web.words("/compare", params={"a": "team", "run_a": monday, "b": "team", "run_b": friday})
    assert "Different replies 2" in compared
    digest = re.search('id="digest">(\\w+)', web.get(f"/caches/team/runs/{monday}/publish").text)[1]
    (paper := tmp_path / "paper.zip").write_bytes(
        one.session().get(f"/caches/team/export?format=zip&run={monday}").content
    )
    assert run([*CACHEAPP, "audit", paper, "--expect", digest]).returncode == 0
    assert experiment.run(paper, provider.url, asked, replay=monday)[1] == got
    assert texts_in_r(paper, tmp_path) == got
