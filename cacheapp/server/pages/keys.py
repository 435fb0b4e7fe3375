"""Paste a request, and see its keys and whether the cache holds it."""

import time
from typing import Any

from django.http import HttpResponse

from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput
from cacheapp.core.secrets import Blanker
from cacheapp.providers import requests
from cacheapp.runs.record import MISS, RunCall
from cacheapp.server.api.keys import SCHEMES, HarnessrRequest, KeyRequest
from cacheapp.server.api.schemas import Keys
from cacheapp.server.models import RegisteredCache
from cacheapp.server.pages import pasted_request
from cacheapp.server.pages.base import FORM, PageRequest, cache_page, page
from cacheapp.server.pages.runs import explain_one
from cacheapp.server.problems import validated

_EXAMPLE = """{
  "api": "responses",
  "base_url": "https://api.openai.com/v1",
  "model": "gpt-4o-mini",
  "max_output": 16384,
  "messages": [{"role": "user", "content": "Name a prime."}]
}"""


@page(methods=FORM)
def calculator(request: PageRequest, cache: RegisteredCache) -> HttpResponse:
    """The form is posted, so that a prompt stays out of URLs and logs. This is browsing, and counts no look-up."""
    cache.store.require("write")
    text, scheme = request.POST.get("request", _EXAMPLE), request.POST.get("scheme", SCHEMES[0])
    form: dict[str, Any] = {"text": text, "scheme": scheme, "schemes": SCHEMES}
    if request.method != "POST":
        return cache_page(request, "keys.html", cache, **form)
    try:
        cache.store.require_present()
        answer = _about_http(cache, text) if pasted_request.is_http(text) else _about_fields(cache, text, scheme)
    except BadInput as error:
        return cache_page(request, "keys.html", cache, 422, error=error, **form)
    keys, found = answer["keys"], answer["found"]
    names = [found.key] if found else [keys.key, keys.legacy_key]
    file_key = next((key for key in names if key and cache.store.reader().holds(key)), None)
    return cache_page(request, "keys.html", cache, file_key=file_key, **answer, **form)


def _about_http(cache: RegisteredCache, text: str) -> dict[str, Any]:
    pasted = pasted_request.read(text)
    call = pasted.call
    assert call is not None
    found = cache.store.lookup(call.key, as_seen=True)
    missed = RunCall(time.time(), call.key, call.draw, MISS, request=call.kept(Blanker(pasted.credentials)))
    return {"keys": Keys(key=call.key), "found": found, "cause": None if found else explain_one(cache, missed)}


def _about_fields(cache: RegisteredCache, text: str, scheme: str) -> dict[str, Any]:
    given = _parsed(text)
    if isinstance(given, dict) and "messages" in given and given.keys().isdisjoint(("api", "provider", "base_url")):
        raise BadInput(
            "That looks like the body of an HTTP request. Put a line such as POST https://HOST/PATH above it."
        )
    pasted = validated(KeyRequest, {"scheme": scheme, **given} if isinstance(given, dict) else given).root
    keys, expects_json = pasted.compute(), getattr(pasted, "reply_schema", None) is not None
    found = cache.store.lookup(keys.key, keys.legacy_key, expect_json=expects_json, as_seen=True)
    kept = requests.keep(pasted.request(), 0) if isinstance(pasted, HarnessrRequest) else None
    missed = RunCall(time.time(), keys.key, kept.draw if kept else 0, MISS, request=kept)
    return {"keys": keys, "found": found, "cause": explain_one(cache, missed) if kept and not found else None}


def _parsed(text: str) -> object:
    try:
        return jsontext.parse(text)
    except BadInput as error:
        raise BadInput(f"The request is {error}.") from None
