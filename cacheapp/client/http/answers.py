"""The answers that the cache gives by itself, and the `Cache-Status` header (RFC 9211) on all others."""

import re
from typing import NamedTuple

from cacheapp.client.http.asking import Asked
from cacheapp.core.reply import Raw
from cacheapp.providers import errors

Headers = list[tuple[str, str]]

# An entry may be a stranger's, and its content type goes into a header.
_CONTENT_TYPE = re.compile(
    r"(?i)(application|text)/(?!html|xml|xhtml)[\w.+-]{1,60}(;[ -~]{0,100})?", re.ASCII
).fullmatch


class Head(NamedTuple):
    status: int
    headers: Headers
    cache_status: str

    @property
    def content_type(self) -> str:
        return next((value for name, value in self.headers if name == "content-type"), "application/json")

    def all_headers(self) -> Headers:
        return [*self.headers, ("cache-status", self.cache_status)]


class Answer(NamedTuple):
    head: Head
    body: bytes


def replay(key: str, raw: Raw) -> Answer:
    """Never compressed, so that every client can read it."""
    content_type = raw.content_type if _CONTENT_TYPE(raw.content_type) else "application/json"
    return Answer(Head(200, [("content-type", content_type)], f'cacheapp; hit; key="{key}"'), raw.body.encode())


def forwarded(asked: Asked, *, stored: bool = False, detail: str | None = None) -> str:
    if asked.bypass:
        return f'cacheapp; fwd=bypass; detail="{asked.bypass}"'
    status = f'cacheapp; fwd={"miss" if asked.read else "request"}{"; stored" * stored}; key="{asked.key}"'
    return f'{status}; detail="{detail}"' if detail else status


def refusal(api: str | None, status: int, code: str, message: str, *, retry: bool = False) -> Answer:
    headers = [("content-type", "application/json"), ("x-should-retry", "true" if retry else "false")]
    return Answer(Head(status, headers, f'cacheapp; detail="{code}"'), errors.body(api, status, code, message))


def not_cached(asked: Asked) -> Answer:
    """Strict replay's miss is 412, which no SDK retries."""
    why = (
        f"Such a request is never cached ({asked.bypass})" if asked.bypass else f"No reply is cached under {asked.key}"
    )
    return refusal(asked.api, 412, "miss", f"{why}, and strict replay calls no model.")
