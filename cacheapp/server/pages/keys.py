"""Paste a request, and see its keys and whether the cache holds it."""

from typing import Any

from django.http import HttpResponse

from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput
from cacheapp.server.api.keys import SCHEMES, KeyRequest
from cacheapp.server.models import RegisteredCache
from cacheapp.server.pages.base import FORM, PageRequest, cache_page, page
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
        given = _parsed(text)
        pasted = validated(KeyRequest, {"scheme": scheme, **given} if isinstance(given, dict) else given).root
        keys = pasted.compute()
    except BadInput as error:
        return cache_page(request, "keys.html", cache, 422, error=error, **form)
    cache.store.require_present()
    found = cache.store.lookup(keys.key, keys.legacy_key, expect_json=getattr(pasted, "reply_schema", None) is not None)
    names = [found.key] if found else [keys.key, keys.legacy_key]
    file_key = next((key for key in names if key and cache.store.reader().holds(key)), None)
    return cache_page(request, "keys.html", cache, keys=keys, found=found, file_key=file_key, **form)


def _parsed(text: str) -> object:
    try:
        return jsontext.parse(text)
    except BadInput as error:
        raise BadInput(f"The request is {error}.") from None
