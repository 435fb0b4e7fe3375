"""Walks every route as each role. A route that is missing from the tables here fails the first test."""

import re

import httpx
import pytest
from django.urls import get_resolver

from tests.support.programs import eventually
from tests.support.samples import about

KEY = about("current shape")["key"]
RANKS = ["anyone", "read", "write", "admin", "owner"]

REST = {
    "GET /api/v1/": "anyone",
    "GET /api/v1/docs": "anyone",
    "GET /api/v1/openapi.json": "anyone",
    "GET /healthz": "anyone",
    "GET /metrics": "read",
    "POST /api/v1/keys": "read",
    "GET /api/v1/caches": "read",
    "POST /api/v1/caches": "owner",
    "GET /api/v1/caches/<name>": "read",
    "PATCH /api/v1/caches/<name>": "admin",
    "GET /api/v1/caches/<name>/audit": "read",
    "GET /api/v1/caches/<name>/spend": "read",
    **{f"{method} /api/v1/tokens": "owner" for method in ("GET", "POST")},
    **{f"{method} /api/v1/tokens/<token>": "owner" for method in ("PATCH", "DELETE")},
    "GET /api/v1/caches/<name>/entries": "read",
    "DELETE /api/v1/caches/<name>/entries": "admin",
    "GET /api/v1/caches/<name>/entries/<key>": "read",
    "HEAD /api/v1/caches/<name>/entries/<key>": "read",
    "PUT /api/v1/caches/<name>/entries/<key>": "write",
    "POST /api/v1/caches/<name>/lookup": "read",
    **{f"GET /api/v1/caches/<name>/runs{rest}": "read" for rest in ("", "/<run>", "/<run>/calls", "/<run>/why")},
    "PUT /api/v1/caches/<name>/runs/<run>": "write",
    "POST /api/v1/caches/<name>/runs/<run>/calls": "write",
    "POST /api/v1/caches/<name>/why": "read",
    **{f"GET /api/v1/caches/<name>/{rest}": "read" for rest in ("files", "files/SHA256SUMS", "export", "limit")},
    **{f"POST /api/v1/caches/<name>/files/{rest}": "read" for rest in ("stamps", "hashes", "fetch", "versions")},
    **{f"GET /api/v1/caches/<name>/files/{rest}": "read" for rest in ("replies/<key>", "run-checksums", "tombstones")},
    "DELETE /api/v1/caches/<name>/runs/<run>": "admin",
    "DELETE /api/v1/caches/<name>/entries/<key>?pinned=true": "admin",
    "POST /api/v1/caches/<name>/files": "write",
    "POST /api/v1/caches/<name>/remove": "write",
    "POST /api/v1/caches/<name>/import": "admin",
    **{
        f"{method} /api/v1/caches/<name>/{rest}": "admin"
        for method in ("PUT", "DELETE")
        for rest in ("limit", "runs/<run>/pin")
    },
    "POST /api/v1/caches/<name>/prune": "admin",
    "POST /api/v1/caches/<name>/restore": "admin",
    "PUT /api/v1/caches/<name>/usage/<run>": "write",
    "DELETE /api/v1/caches/<name>/entries/<key>": "write",
    "DELETE /api/v1/caches/<name>/entries/<key>?purge=true": "admin",
}
PAGES = {
    "GET /signin": "anyone",
    "GET /": "read",
    "GET /compare": "read",
    "GET /compare?a=<name>&b=<name>": "read",
    "GET /log": "admin",
    "GET /log?cache=<name>": "admin",
    **{f"{method} {path}": "owner" for method in ("GET", "POST") for path in ("/add", "/tokens", "/prices")},
    "POST /upload": "owner",
    **{f"{method} /tokens/<int:token>/{act}": "owner" for method in ("GET", "POST") for act in ("revoke", "budget")},
    "GET /caches/<name>/verify": "read",
    **{f"{method} /caches/<name>/verify/start": "admin" for method in ("GET", "POST")},
    "GET /caches/<name>/jobs/<int:job>/skipped": "admin",
    **{
        f"GET /caches/<name>{page}": "read" for page in ("", "/entries", "/entries/<key>", "/export", "/audit", "/keys")
    },
    **{f"GET /caches/<name>/runs{rest}": "read" for rest in ("", "/<run>", "/<run>/causes", "/<run>/publish")},
    **{f"GET /caches/<name>/entries/<key>/{rest}": "read" for rest in ("draws", "media/<id>")},
    "GET /caches/<name>/misses/<key>": "read",
    **{f"{method} /caches/<name>/runs/<run>/delete": "admin" for method in ("GET", "POST")},
    **{f"{method} /caches/<name>/aside/<int:file>/delete": "admin" for method in ("GET", "POST")},
    "POST /caches/<name>/export": "read",
    "POST /caches/<name>/audit": "read",
    "POST /caches/<name>/keys": "read",
    "POST /caches/<name>/remove": "write",
    **{f"{method} /caches/<name>/remove?q=saved": "admin" for method in ("GET", "POST")},
    **{f"GET /caches/<name>/{page}": "admin" for page in ("manage", "clear", "prune", "empty-trash", "limit")},
    **{
        f"POST /caches/<name>/{action}": "admin"
        for action in [
            "prune",
            "clear",
            "restore",
            "import",
            "empty-trash",
            "freeze",
            "unfreeze",
            "trust",
            "keep-prompts",
            "attach",
            "detach",
            "findings",
            "distrust",
            "limit",
            "runs/<run>/pin",
            "jobs/<int:job>",
        ]
    },
    **{f"{method} /caches/<name>/unregister": "owner" for method in ("GET", "POST")},
    "POST /signout": "anyone",
}


def routes(patterns, prefix="/"):
    for each in patterns:
        path = prefix + str(each.pattern)
        yield from routes(each.url_patterns, path) if hasattr(each, "url_patterns") else [path]


def request_for(route, name):
    method, path = route.split()
    path = path.replace("<name>", name).replace("<key>", KEY).replace("<run>", "r").replace("<id>", "i")
    return method, re.sub(r"<int:\w+>|<token>", "999999", path)


def test_the_tables_cover_every_route_and_method(admin, server):
    assert {route.split()[1].partition("?")[0] for route in REST | PAGES} == set(routes(get_resolver().url_patterns))
    for path, methods in httpx.get(f"{server.url}/api/v1/openapi.json").json()["paths"].items():
        assert {f"{method.upper()} {path.replace('{', '<').replace('}', '>')}" for method in methods} <= set(REST)


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.slow
def test_each_role_reaches_exactly_its_routes(served, empty, rank):
    server, role = served.server, "admin" if rank == "owner" else rank
    token = None if rank == "anyone" else server.token(role, [] if rank == "owner" else [served.name])
    rest, web = server.api(token or "wrong"), server.session(token)
    if token is None:
        web.submit("/signout")

    def status(route, name):
        method, path = request_for(route, name)
        if route in REST:
            return rest.request(method, server.url + path, json={}).status_code
        response = (web.submit if method == "POST" else web.get)(path, follow_redirects=False)
        sent_to_sign_in = response.headers.get("location", "").startswith("/signin") and path != "/signout"
        return 401 if sent_to_sign_in else response.status_code

    for route, need in (REST | PAGES).items():
        if token and rank != "owner" and "<name>" in route:
            assert (
                status(route, empty.name)
                == status(route, "no-such-cache")
                == (404 if "/log" not in route or rank == "admin" else 403)
            ), route
        answer = status(route, served.name)
        if RANKS.index(rank) >= RANKS.index(need):
            assert answer not in (401, 403), route
            assert answer < 500, route
        else:
            assert answer == (403 if token else 401), route


def test_a_limited_token_learns_nothing_of_other_caches(served, empty):
    token = served.server.token("admin", [served.name])
    web, rest = served.server.session(token), served.server.api(token)
    for text in (*(web.get(page).text for page in ("/", "/compare", "/log")), rest.get("/caches").text):
        assert served.name in text
        assert empty.name not in text
    served.web.submit(f"{served.url}/unregister")
    assert rest.get("/caches").json() == {"items": []}


def test_a_foreign_host_is_refused_on_every_kind_of_route(served):
    routes = [*REST, *PAGES, "GET /static/app.js", "GET /nowhere"]
    answers = [
        served.api.request(method, served.server.url + path, headers={"Host": "attacker.example"})
        for method, path in (request_for(route, served.name) for route in routes)
    ]
    assert {answer.status_code for answer in answers} == {400}


def test_every_form_needs_its_csrf_token_and_a_cookie_is_no_key_to_rest(served):
    posts = [request_for(route, served.name)[1] for route in [*PAGES, "POST /signin"] if route.startswith("POST")]
    assert {served.web.post(path).status_code for path in posts} == {403}
    assert served.web.get("/api/v1/caches").status_code == 401


@pytest.mark.slow
def test_revoking_ends_requests_and_sign_ins(served):
    name = f"leaver-{served.name}"
    token = served.server.token("read", name=name)
    web, rest = served.server.session(token), served.server.api(token)
    assert (web.get("/").url.path, rest.get("/caches").status_code) == ("/", 200)
    served.server.cli("token", "revoke", name)
    eventually(lambda: rest.get("/caches").status_code == 401)
    assert web.get("/").url.path == "/signin"


@pytest.mark.slow
def test_a_link_signs_in_until_it_expires_and_leads_only_to_our_pages(start_server):
    server = start_server()
    link = server.cli("link").stdout.strip()
    response = httpx.get(f"{link}&next=//attacker.example/")
    assert response.headers["location"] == "/"
    assert re.search("HttpOnly.*SameSite=Lax", response.headers["set-cookie"])
    server.sql("UPDATE cacheapp_signinlink SET expires = '2020-01-01 00:00:00'")
    assert "has expired" in httpx.get(link).text
