"""HTTP messages as the cache sees them: what a request asks of it, its own answers, and `Cache-Status` (RFC 9211)."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from string import punctuation
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, unquote

from cacheapp.core.errors import BadInput
from cacheapp.core.limits import MAX_INTEGER
from cacheapp.core.reply import Entry
from cacheapp.core.secrets import KEY_HEADERS
from cacheapp.gateway.upstream import Headers
from cacheapp.providers import companions, reply_headers, requests
from cacheapp.providers.base import Api, Route
from cacheapp.providers.chat import CHAT
from cacheapp.providers.requests import ModelRequest, Target
from cacheapp.runs.draws import NO_HINTS, Hints

if TYPE_CHECKING:
    from cacheapp.gateway.budgets import Budget
    from cacheapp.runs.active import ActiveRun
import gzip
import io
import zlib

from cacheapp.core.limits import MAX_BYTES

_WHOLE_NUMBER = re.compile(r"\s*([0-9]{1,10})\s*").fullmatch

OWN_HEADERS = ("cacheapp-draw", "cacheapp-scope", "cacheapp-run", "cacheapp-token", "cacheapp-mode")
"""These speak to cacheapp, so no provider is sent them."""


@dataclass(frozen=True, slots=True)
class CacheRequest:
    """One HTTP request. `call` is None for what is not a readable model call."""

    call: ModelRequest | None
    api: Api | None
    read: bool
    write: bool
    offline: bool
    credentials: frozenset[str]
    names_draw: bool = False
    run: "ActiveRun | None" = None
    user_agent: str = ""
    hints: Hints = NO_HINTS
    budget: "Budget | None" = None

    @property
    def bypass(self) -> str | None:
        """Why the cache has no part in this request."""
        if self.call is None:
            return "not-json" if self.api else "unknown-route"
        # In a run, the ids that a request names come from replies that the run kept.
        return "stateful" if self.call.stateful and not self.run else None

    @property
    def key(self) -> str:
        return self.call.key if self.call else ""

    def under(self, read: bool, write: bool, offline: bool, run: "ActiveRun | None") -> "CacheRequest":
        """The request as a cache with these modes takes it. Its own headers can only narrow them."""
        offline |= self.offline
        return replace(self, read=(self.read and read) or offline, write=self.write and write, offline=offline, run=run)


def parse_request(
    method: str,
    where: Target,
    headers: Mapping[str, str],
    body: bytes,
    draw: int | None = None,
    more_headers: Sequence[str] = (),
    route: Route | None = None,
) -> CacheRequest:
    """Read a request. `draw` is used unless a header gives one. A header that cannot be obeyed is `BadInput`.

    `route` is for what goes with a model call. Without it, the request is read as the model call that its path names.
    """
    if (given := headers.get("cacheapp-draw")) is not None:
        number = _WHOLE_NUMBER(given)
        if number is None or int(number[1]) > MAX_INTEGER:
            raise BadInput(f"Cacheapp-Draw must be a whole number from 0 to {MAX_INTEGER:,}, not {given!r:.40}.")
        draw = int(number[1])
    # Libraries send Cache-Control's no-cache and no-store by habit, so those say nothing to us.
    offline = "only-if-cached" in headers.get("cache-control", "").lower()
    modes = set(headers.get("cacheapp-mode", "").lower().replace(",", " ").split())
    if not modes <= {"refresh", "no-store"}:
        raise BadInput(f"Cacheapp-Mode must be refresh, no-store or both, not {headers['cacheapp-mode']!r:.40}.")
    if offline and "refresh" in modes:
        raise BadInput("Cache-Control: only-if-cached only reads, and Cacheapp-Mode: refresh never does. Choose one.")
    route = route or (where.route if method == "POST" else None)
    sent = (headers[name].rpartition(" ")[2] for name in KEY_HEADERS if name in headers)
    call = route and requests.read(
        where, route, headers, decoded(headers.get("content-encoding"), body), draw or 0, more_headers
    )
    if call and (scope := unquote(headers.get("cacheapp-scope", ""))):
        call = replace(call, key=call.key_for(call.draw, context := (("scope", scope),)), context=context)
    return CacheRequest(
        call=call,
        api=route and route.api,
        read="refresh" not in modes,
        write="no-store" not in modes,
        offline=offline,
        credentials=frozenset([*sent, *where.credentials]),
        names_draw=draw is not None,
        user_agent=headers.get("user-agent", "")[:200],
    )


def headers_for_proxy(call: ModelRequest) -> Headers:
    """Tell a cacheapp server's proxy which sample a run wants."""
    scope = dict(call.context).get("scope")
    return [("cacheapp-draw", str(call.draw)), *([("cacheapp-scope", quote(scope, " ,"))] if scope else [])]


# An entry may be a stranger's, and its content type goes into a header.
_CONTENT_TYPE = re.compile(
    r"(?i)(application|text|audio|image)/(?!html|xml|xhtml|svg)[\w.+-]{1,60}(;[ -~]{0,100})?", re.ASCII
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

    def raw_headers(self) -> list[tuple[bytes, bytes]]:
        return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in self.all_headers()]


class Answer(NamedTuple):
    head: Head
    body: bytes


def replay(entry: Entry) -> Answer:
    """The answer for a hit. It is never compressed, so that every client can read it."""
    raw, status = entry.reply.raw, entry.reply.status
    assert raw is not None
    content_type = raw.content_type if _CONTENT_TYPE(raw.content_type) else "application/json"
    headers = [("content-type", content_type), *reply_headers.kept(raw.headers)]
    if raw.api == companions.REDIRECT.name:
        headers.append(("location", quote(raw.body, punctuation)))
        status = 308 if status == 308 else 307
    elif status not in (201, 202):
        status = 200
    return Answer(Head(status, headers, f'cacheapp; hit; key="{entry.key}"'), raw.content)


def own_answer(body: object, *headers: tuple[str, str]) -> Answer:
    """What a run answers in a provider's place, where no entry is needed."""
    head = Head(200, [("content-type", "application/json"), *headers], "cacheapp; detail=stand-in")
    return Answer(head, json.dumps(body).encode())


def forwarded_status(request: CacheRequest, *, stored: bool = False, detail: str | None = None) -> str:
    if request.bypass:
        return f'cacheapp; fwd=bypass; detail="{request.bypass}"'
    status = f'cacheapp; fwd={"miss" if request.read else "request"}{"; stored" * stored}; key="{request.key}"'
    return f'{status}; detail="{detail}"' if detail else status


def refusal(api: Api | None, status: int, code: str, message: str, *, retry: bool = False) -> Answer:
    """One of our own errors, in the shape that the API's SDK shows. An unknown API gets OpenAI's."""
    body = json.dumps((api or CHAT).error(status, code, f"cacheapp: {message}")).encode()
    headers = [("content-type", "application/json"), ("x-should-retry", "true" if retry else "false")]
    return Answer(Head(status, headers, f'cacheapp; detail="{code}"'), body)


def strict_miss(request: CacheRequest, explanation: str = "") -> Answer:
    """The answer for an offline miss: 412, which no SDK retries."""
    why = (
        f"Such a request is never cached ({request.bypass})"
        if request.bypass
        else f"No reply is cached under {request.key}"
    )
    told = f" Why: {explanation}" if explanation else ""
    return refusal(request.api, 412, "miss", f"{why}, and no model is called offline.{told}")


def decoded(encoding: str | None, body: bytes) -> bytes:
    """The body as it came if it cannot be unpacked within the limit. It then reads as no JSON."""
    if not encoding:
        return body
    import zstandard

    readers = {
        "gzip": lambda: gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BYTES + 1),
        "deflate": lambda: zlib.decompressobj().decompress(body, MAX_BYTES + 1),
        "zstd": lambda: zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True).read(MAX_BYTES + 1),
    }
    try:
        data = readers.get(encoding.strip().lower(), lambda: body)()
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        return body
    return data if len(data) <= MAX_BYTES else body
