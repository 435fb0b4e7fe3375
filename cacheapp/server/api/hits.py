"""The plain look-up, answered before Django: its request handling would be most of the cost.

It calls the same services as the route in `entries`, which takes every request that is at all unusual.
"""

import re
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from django.db import DatabaseError

from cacheapp.core.errors import CacheappError
from cacheapp.server import middleware
from cacheapp.server.api import exchange, problems
from cacheapp.server.services import caches, lookups

_PATH = re.compile(r"/api/v1/caches/([\w.@-]+)/entries/([0-9a-f]{64})", re.ASCII).fullmatch
_QUERY = re.compile("(?:legacy_key=([0-9a-f]{16}))?&?(expect=json)?").fullmatch
_MISS = problems.problem("miss", exchange.NO_ENTRY).content
_MISS_HEADERS = [("Content-Type", problems.CONTENT_TYPE), ("Cache-Control", "no-store")]


def answer(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes] | None:
    """None leaves the request to Django, and then nothing has been counted."""
    plain = environ["REQUEST_METHOD"] == "GET" and "HTTP_IF_NONE_MATCH" not in environ
    path, query = _PATH(environ["PATH_INFO"]), _QUERY(environ.get("QUERY_STRING", ""))
    if not (plain and path and query) or (query[1] and query[2] and "&" not in query[0]):
        return None
    try:
        actor = exchange.bearer(environ)
        cache = caches.recent(actor, path[1])
        found = lookups.look_up(actor, cache, path[2], query[1], expect_json=bool(query[2]))
    except (CacheappError, DatabaseError):
        return None
    if found is None:
        middleware.begin(start_response, 404, _MISS_HEADERS)
        return [_MISS]
    body, headers = exchange.rendered(found)
    middleware.begin(start_response, 200, headers)
    return [body]
