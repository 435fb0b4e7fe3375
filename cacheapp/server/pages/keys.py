"""Paste a request, and see its keys and whether the cache holds it."""

from typing import Any

from django.http import HttpResponse

from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput
from cacheapp.core.schemes import SCHEMES, keys_of
from cacheapp.server.models import Cache
from cacheapp.server.pages.base import FORM, PageRequest, cache_page, page
from cacheapp.server.services import presence

_EXAMPLE = """{
  "api": "responses",
  "base_url": "https://api.openai.com/v1",
  "model": "gpt-4o-mini",
  "max_output": 16384,
  "messages": [{"role": "user", "content": "Name a prime."}]
}"""


@page(methods=FORM)
def calculator(request: PageRequest, cache: Cache) -> HttpResponse:
    """Posted, so that a prompt stays out of URLs and logs. This is browsing, and counts no look-up."""
    cache.require_writable()
    text, scheme = request.POST.get("request", _EXAMPLE), request.POST.get("scheme", SCHEMES[0])
    form: dict[str, Any] = {"text": text, "scheme": scheme, "schemes": SCHEMES}
    if request.method != "POST":
        return cache_page(request, "keys.html", cache, **form)
    try:
        keys = keys_of(_parsed(text), scheme)
    except BadInput as error:
        return cache_page(request, "keys.html", cache, 422, error=error, **form)
    presence.require(cache)
    found = cache.store.lookup(keys.key, keys.legacy_key, expect_json=keys.expect_json)
    names = [found.key] if found else [keys.key, keys.legacy_key]
    file_key = next((key for key in names if key and cache.store.holds(key)), None)
    return cache_page(request, "keys.html", cache, keys=keys, found=found, file_key=file_key, **form)


def _parsed(text: str) -> object:
    try:
        return jsontext.parse(text)
    except BadInput as error:
        raise BadInput(f"The request is {error}.") from None
