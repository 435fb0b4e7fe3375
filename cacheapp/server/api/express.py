"""The plain look-up and the plain write, answered before Django: its request handling would be most of their cost.

They call the same services as the routes in `entries`, which take every request that is at all unusual.
"""

import re
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from django.db import DatabaseError

from cacheapp.core import wire
from cacheapp.core.errors import CacheappError
from cacheapp.server import middleware
from cacheapp.server.api import exchange, problems
from cacheapp.server.api.exchange import read_body
from cacheapp.server.services import caches, lookups
from cacheapp.server.services.access import WRITE

_PATH = re.compile(r"/api/v1/caches/([\w.@-]+)/entries/([0-9a-f]{64})", re.ASCII).fullmatch
_QUERY = re.compile("(?:legacy_key=([0-9a-f]{16})(?:&|$))?(expect=json)?").fullmatch
_NO_STORE = ("Cache-Control", "no-store")
_MISS = problems.problem("miss", exchange.NO_ENTRY).content, [("Content-Type", problems.CONTENT_TYPE), _NO_STORE]


def answer(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes] | None:
    """None leaves the request to Django."""
    method = environ["REQUEST_METHOD"]
    path, query = _PATH(environ["PATH_INFO"]), _QUERY(environ.get("QUERY_STRING", ""))
    if not (path and query and method in ("GET", "PUT")) or "HTTP_IF_NONE_MATCH" in environ:
        return None
    name, key, legacy_key, expect_json = path[1], path[2], query[1], bool(query[2])
    try:
        actor = exchange.bearer(environ)
        if method == "GET":
            entry = lookups.look_up(actor, caches.recent(actor, name), key, legacy_key, expect_json=expect_json)
            status = 200
        else:
            cache = caches.recent(actor, name, WRITE)
            cache.require_writable()
            sent = wire.from_json(key, exchange.parsed(read_body(environ)))
            written = lookups.put_noting_refusal(actor, cache, sent, expect_json=expect_json)
            entry, status = written.entry, 201 if written.stored else 200
    except (CacheappError, DatabaseError) as error:
        problem = problems.from_error(problems.database_failure(error) if isinstance(error, DatabaseError) else error)
        middleware.begin(start_response, problem.status_code, [*problem.items(), _NO_STORE])
        return [problem.content]
    body, headers = _MISS if entry is None else exchange.rendered(entry)
    middleware.begin(start_response, 404 if entry is None else status, headers)
    return [body]
