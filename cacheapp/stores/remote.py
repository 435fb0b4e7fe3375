"""A cache on a cacheapp server, reached over REST."""

import dataclasses
import io
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from io import BufferedReader
from typing import Any
from urllib.parse import urlsplit

import httpx

from cacheapp.core import jsontext, keys, wire
from cacheapp.core.errors import (
    AccessDenied,
    BadInput,
    CacheappError,
    CacheMiss,
    Frozen,
    NotFound,
    NotStorable,
    Pinned,
    ReadOnly,
    Unavailable,
)
from cacheapp.core.jsontext import Node
from cacheapp.core.limits import MAX_BATCH, MAX_LISTED, MIB
from cacheapp.core.lookup import DAMAGED, OnDamage
from cacheapp.core.reply import Entry
from cacheapp.formats import harnessr
from cacheapp.providers import with_raw
from cacheapp.stores import bundle
from cacheapp.stores.base import Capabilities, Store
from cacheapp.stores.reader import Size
from cacheapp.stores.remote_reader import RemoteReader
from cacheapp.stores.removal import Purge, Removal
from cacheapp.stores.tombstones import Tombstones
from cacheapp.stores.versions import HeldReply
from cacheapp.stores.writes import EntryCopy, Receipt, Written, refuse_secret, storable
from cacheapp.system import network
from cacheapp.system.backoff import Backoff, retrying

_TIMEOUT = httpx.Timeout(10, connect=3)
_JOB_TIMEOUT = httpx.Timeout(600, connect=3)
_BATCH_TIMEOUT = httpx.Timeout(120, connect=3)
_SLOW_SECONDS = 2
_LARGEST_ANSWER = 512 * MIB
_PROMPT_SETTING_SECONDS = 60

_ERRORS: dict[str, type[CacheappError]] = {
    "miss": CacheMiss,
    "not-found": NotFound,
    "frozen": Frozen,
    "pinned": Pinned,
    "read-only": ReadOnly,
    **dict.fromkeys(("unauthorized", "forbidden", "untrusted"), AccessDenied),
    **dict.fromkeys(("failed", "empty", "truncated", "broken-json", "as-seen"), NotStorable),
    **dict.fromkeys(("invalid", "bad-key", "bad-host", "too-large", "changed"), BadInput),
}


class RemoteStore(Store):
    can = Capabilities(look_up=True, write=True, remove=True, freeze=True)
    decides_prompts = True
    refusal = "on a server. Use its dashboard, run this there, or `cacheapp pull` a copy"

    def __init__(self, url: str, token: str | None) -> None:
        """`url` is the server's address and then the cache's name, as in `https://host/team`."""
        try:
            parts = urlsplit(url)
            prefix, _, name = parts.path.rstrip("/").rpartition("/")
            server = httpx.URL(f"{parts.scheme}://{parts.netloc}")
        except (ValueError, httpx.InvalidURL) as error:
            raise BadInput(f"The cache's address is not a URL: {error}") from None
        if server.userinfo:
            raise BadInput("The cache's address holds a user name or password. Pass a token in its place.")
        if not server.host or not name:
            raise BadInput(f"{url} names no cache. The address is the server and then the name: https://host/team")
        token = (token or "").strip()
        if not token:
            raise AccessDenied(f"{url} needs a token. Set CACHEAPP_TOKEN, or in Python pass token=.", "unauthorized")
        if not (token.isascii() and token.isprintable()):
            raise AccessDenied("The token holds characters that no token has.", "unauthorized")
        # The address of the cache's page, or of its REST resource, names the same cache.
        prefix = prefix.removesuffix("/caches").removesuffix("/api/v1")
        super().__init__(f"{server}{prefix}/{name}")
        self._resource = f"{server}{prefix}/api/v1/caches/{name}"
        self._token, self.rest = token, self
        self._clients: dict[int, httpx.Client] = {}
        self._backoff = Backoff()
        self._keeps_prompts = (False, 0.0)

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteStore, (self.location, self._token)

    def lookup(
        self,
        key: str,
        legacy_key: str | None = None,
        *,
        expect_json: bool = False,
        as_seen: bool = False,
        on_damage: OnDamage | None = None,
    ) -> Entry | None:
        params = {"legacy_key": legacy_key and keys.legacy_key(legacy_key), "expect": expect_json and "json"}
        params["as_seen"] = as_seen and "true"
        try:
            return self._entry(self._call("GET", f"/entries/{keys.any_key(key)}", params), cached=True)
        except CacheMiss as miss:
            if on_damage and DAMAGED in str(miss):
                on_damage(str(miss))
            return None

    def put(self, entry: Entry, *, replace: bool = False, expect_json: bool = False, as_seen: bool = False) -> Written:
        path = f"/entries/{keys.current_key(entry.key)}"
        refuse_secret(entry := storable(entry, expect_json=expect_json))
        # A prompt does not even leave this machine unless the server would keep it.
        body = wire.encode(entry.without_prompt() if entry.has_prompt and not self.keeps_prompts() else entry)
        params = {"replace": replace and "true", "expect": expect_json and "json", "as_seen": as_seen and "true"}
        response = self._call("PUT", path, params, content=body)
        stored = replace or response.status_code == 201
        return Written(self._entry(response, cached=not stored), stored)

    def put_files(
        self, copies: Sequence[EntryCopy], *, keep_removed: bool = False, as_versions: bool = False
    ) -> Receipt:
        body = b"".join(bundle.pack(entry.key, data) for entry, data in copies)
        answer = Node(
            self._json(self.files("POST", "", body, keep_removed=str(keep_removed).lower(), as_versions=as_versions))
        )
        refused = {each["key"].text: (each["reason"].text, each["message"].text) for each in answer["refused"]}
        return Receipt({each.text for each in answer["stored"]}, refused, {each.text for each in answer["prompted"]})

    def put_version(self, entry: Entry) -> None:
        """A model call waits for this, so a link that is down is not waited for."""
        entry = storable(entry if not entry.has_prompt or self.keeps_prompts() else entry.without_prompt())
        refuse_secret(entry)
        self._call("POST", "/files", {"as_versions": True}, content=bundle.pack(entry.key, harnessr.encode(entry)))

    def replies_under(self, key: str, reply: str | None = None) -> Iterator[HeldReply]:
        files = bundle.unpack(self.files("GET", f"/replies/{keys.any_key(key)}", reply=reply).content)
        found = filter(None, (HeldReply.read(stored) for stored in files if stored.key == key))
        return (held for held in found if reply in (None, held.entry.reply_hash))

    def version_paths(self, keys: Sequence[str]) -> set[str]:
        parts = (list(keys[start : start + MAX_LISTED]) for start in range(0, len(keys), MAX_LISTED))
        answers = (Node(self._json(self.files("POST", "/versions", {"keys": part}))) for part in parts)
        return {path.text for answer in answers for path in answer["paths"]}

    def run_checksums(self) -> list[bytes]:
        return self.files("GET", "/run-checksums").content.splitlines(keepends=True)

    def reader(self) -> RemoteReader:
        return RemoteReader(self)

    def has_legacy_entries(self) -> bool:
        """The server says so itself, in the notes of a removal."""
        return False

    def open_checksums(self) -> BufferedReader | None:
        try:
            content = self.files("GET", "/SHA256SUMS").content
        except CacheMiss:
            return None
        return BufferedReader(io.BytesIO(content))

    def files(self, method: str, path: str, body: object = None, **params: object) -> httpx.Response:
        """Each of these calls is safe to repeat, so a link that drops is waited for."""
        content = body if isinstance(body, bytes | None) else jsontext.dump(body).encode()
        call = partial(self._call, method, f"/files{path}", params, content=content, timeout=_BATCH_TIMEOUT)
        return retrying(call, self._backoff)

    def entries(self, skip: Callable[[str], bool] = lambda key: False) -> Iterator[Entry]:
        for item in self.pages("/entries"):
            if not item.get("unusable") and keys.is_key(item.get("key")) and not skip(item["key"]):
                yield _entry_of(item, cached=True)

    def pages(self, path: str, **params: object) -> Iterator[dict[str, Any]]:
        cursor, seen = None, set()
        while True:
            page = self.ask("GET", path, params={**params, "limit": MAX_BATCH, "cursor": cursor})
            yield from (dict(item.mapping) for item in Node(page)["items"])
            if not (cursor := Node(page)["next"].text):
                return
            if cursor in seen:
                raise BadInput(f"The listing of {self.location} goes round in a circle.")
            seen.add(cursor)

    def ask(
        self, method: str, path: str, body: object = None, params: dict[str, Any] | None = None, *, slow: bool = False
    ) -> dict[str, Any]:
        content = None if body is None else jsontext.dump(body).encode()
        timeout = _JOB_TIMEOUT if slow or method == "GET" else _TIMEOUT
        response = self._call(method, path, params, content=content, timeout=timeout)
        return {} if response.status_code == 204 else self._json(response)

    def remove(
        self, chosen: Iterable[str], *, purge: Purge | None = None, pinned: bool = False, **options: object
    ) -> Removal:
        """The option `filter` has the parameters that chose the keys."""
        body = {"keys": sorted(set(map(keys.any_key, chosen))), "purge": bool(purge), "pinned": pinned}
        done = self.ask("POST", "/remove", body | {"filter": options.get("filter")}, slow=True)
        return Removal(done["removed"], done["keys"], done["batch"], done["notes"], bool(purge))

    def tombstones(self) -> Tombstones:
        found = Node(self._json(self._call("GET", "/files/tombstones", timeout=_BATCH_TIMEOUT)))["batches"]
        return Tombstones.of({name: (line.text for line in Node(lines)) for name, lines in found.mapping.items()})

    def clear(self, *, purge: Purge | None = None, pinned: bool = False, **options: object) -> Removal:
        params = {"all": True, "purge": bool(purge), "pinned": pinned}
        done = self._json(self._call("DELETE", "/entries", params, timeout=_JOB_TIMEOUT))
        return Removal(done["removed"], batch=done["batch"], notes=done["notes"], purged=bool(purge))

    @property
    def frozen(self) -> bool:
        return self.describe().get("frozen") is True

    def describe(self) -> dict[str, Any]:
        return self._json(self._call("GET", ""))

    def size(self) -> Size:
        described = self.describe()
        return Size(described["entries"], described["bytes"])

    def close(self) -> None:
        if client := self._clients.pop(os.getpid(), None):
            client.close()

    def keeps_prompts(self) -> bool:
        keeps, until = self._keeps_prompts
        if time.monotonic() >= until:
            keeps = self.describe().get("keep_prompts") is True
            self._keeps_prompts = keeps, time.monotonic() + _PROMPT_SETTING_SECONDS
        return keeps

    def _client(self) -> httpx.Client:
        """One for each process: after a fork, the parent's connections are not ours to use."""
        if os.getpid() not in self._clients:
            headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
            server, limits = httpx.URL(self.location), httpx.Limits(max_connections=None)
            # Through a proxy, a token for this machine would leave it, in the clear.
            options: dict[str, Any] = {
                "verify": network.client_context(),
                "trust_env": not network.is_loopback(server.host),
            }
            client = httpx.Client(headers=headers, timeout=_TIMEOUT, limits=limits, **options)
            self._clients.setdefault(os.getpid(), client)
        return self._clients[os.getpid()]

    def _call(self, method: str, path: str, params: dict[str, Any] | None = None, **more: Any) -> httpx.Response:
        started = self._backoff.begin()
        given = {name: value for name, value in (params or {}).items() if value}
        try:
            with self._client().stream(method, self._resource + path, params=given, **more) as arriving:
                response = self._read(arriving)
        except Exception as error:  # A proxy variable that httpx cannot use, and a SOCKS server, fail in other ways.
            raise self._down(started, f"{type(error).__name__}: {error}") from error
        is_problem = response.headers.get("content-type", "").startswith("application/problem+json")
        if not is_problem and (response.is_server_error or response.status_code in (408, 429)):
            raise self._down(started, f"HTTP {response.status_code}")
        if response.is_server_error and time.monotonic() - started > _SLOW_SECONDS:
            # A slow error usually means that the server's database or bucket is down, so back off.
            raise self._down(started, str(self._json(response).get("detail")).rstrip("."))
        self._backoff.reset()
        if response.is_success:
            return response
        if not is_problem:
            raise self._not_ours(response)
        problem = self._json(response)
        code = str(problem.get("code"))
        raise _ERRORS.get(code, Unavailable)(f"{self.location}: {problem.get('detail')}", code)

    def _read(self, arriving: httpx.Response) -> httpx.Response:
        """The whole response, within the limit on its size."""
        chunks, size = [], 0
        for chunk in arriving.iter_bytes():
            if (size := size + len(chunk)) > _LARGEST_ANSWER:
                raise httpx.ReadError(f"the answer is larger than the limit of {_LARGEST_ANSWER // MIB} MiB")
            chunks.append(chunk)
        arriving.headers.pop("content-encoding", None)
        return httpx.Response(arriving.status_code, headers=arriving.headers, content=b"".join(chunks))

    def _down(self, started: float, cause: str) -> Unavailable:
        return self._backoff.failed(started, f"The server of {self.location} is not answering ({cause}).")

    def _json(self, response: httpx.Response) -> dict[str, Any]:
        try:
            body = response.json()
        except ValueError:
            body = None
        if not isinstance(body, dict):
            raise self._not_ours(response)
        return body

    def _entry(self, response: httpx.Response, *, cached: bool) -> Entry:
        body = self._json(response)
        if not keys.is_key(body.get("key")):
            raise self._not_ours(response)
        return _entry_of(body, cached=cached)

    def _not_ours(self, response: httpx.Response) -> CacheappError:
        if response.status_code == 413:
            return BadInput(f"A proxy in front of {self.location} refused the entry as too large.", "too-large")
        moved = f" and points to {response.headers.get('location')}" if response.is_redirect else ""
        return NotFound(f"{self.location} is not a cacheapp server: it answered HTTP {response.status_code}{moved}.")


def _entry_of(body: dict[str, Any], *, cached: bool) -> Entry:
    entry = wire.from_json(body["key"], body, cached=cached)
    return dataclasses.replace(entry, reply=with_raw(entry.reply))
