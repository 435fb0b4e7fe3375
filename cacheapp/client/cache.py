"""`Cache`: the same calls on memory, a directory or a server."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self, cast, overload

from cacheapp.client import calls
from cacheapp.client.calls import Call
from cacheapp.client.run import Run, running
from cacheapp.client.session import Mode, Session
from cacheapp.client.warning import warn
from cacheapp.client.wrapping import Wrapped
from cacheapp.core import keys
from cacheapp.core.counts import hit_rate
from cacheapp.core.errors import AccessDenied, BadInput, CacheappError, Unavailable
from cacheapp.core.jsontypes import whole_number
from cacheapp.core.reply import Reply
from cacheapp.core.request import Request
from cacheapp.stores.file_store import FileStore
from cacheapp.stores.locations import Location
from cacheapp.stores.memory import MemoryStore
from cacheapp.stores.opener import before_team, open_store
from cacheapp.stores.reader import Size
from cacheapp.system import writing

if TYPE_CHECKING:
    import httpx2


@dataclass(frozen=True, slots=True)
class Stats:
    """`entries` and `bytes` are the whole cache's, or None if it cannot be reached. The rest is this process's."""

    entries: int | None
    bytes: int | None
    hits: int
    misses: int
    writes: int
    legacy_hits: int

    @property
    def hit_rate(self) -> float | None:
        return hit_rate(self.hits, self.misses)


class Cache:
    """A cache of model replies.

    `location` is a directory, `s3://bucket/prefix`, or a server's address and a cache's name (`https://host/team`).
    Without one it is `CACHEAPP_LOCATION`, or else a temporary directory that goes with the process.

    `read=False` refreshes: every call reaches the model and replaces its entry. `write=False`
    stores nothing. With `offline=True`, a miss raises `CacheMiss` and calls nothing.

    `remote` is a team's cache behind a directory. It is read second, a hit is copied down, and writes go to both.
    """

    def __init__(
        self,
        location: Location | None = None,
        *,
        token: str | None = None,
        read: bool = True,
        write: bool = True,
        fallback: Location | None = None,
        keep_prompts: bool = False,
        offline: bool = False,
        remote: Location | None = None,
    ) -> None:
        mode = _mode(read, write, offline, keep_prompts)
        if location is None:
            location = os.environ.get("CACHEAPP_LOCATION")
        place = os.path.join(writing.temporary_folder()[0], "cache") if location is None else location
        store = open_store(place, "look_up", token=token, fallback=fallback)
        with suppress(Unavailable):
            if (
                fallback is not None
                and isinstance(store, FileStore)
                and (problem := store.why_fallback_never_answers())
            ):
                warn(problem)
        if remote is not None:
            store = before_team(store, open_store(remote, "look_up", token=token), copies_hits=mode.write)
        mode = dataclasses.replace(mode, keep_prompts=keep_prompts or store.decides_prompts)
        self._session = Session(store, mode, store.usage if mode.write and location is not None else None)

    @classmethod
    def in_memory(
        cls, *, read: bool = True, write: bool = True, keep_prompts: bool = False, offline: bool = False
    ) -> Self:
        """A cache in this process's memory. A worker process gets a copy of its entries."""
        cache = cls.__new__(cls)
        cache._session = Session(MemoryStore(), _mode(read, write, offline, keep_prompts))
        return cache

    @classmethod
    def from_env(cls) -> Self:
        """Off unless `CACHEAPP_ENABLED` is 1, true, yes or on. Then `CACHEAPP_LOCATION`, or memory."""
        given = os.environ.get("CACHEAPP_ENABLED", "")
        if given.strip().lower() in ("1", "true", "yes", "on"):
            return cls() if "CACHEAPP_LOCATION" in os.environ else cls.in_memory()
        if given.strip().lower() not in ("", "0", "false", "no", "off"):
            warn(f"CACHEAPP_ENABLED is {given!r:.40}, so caching is off. To turn it on, use 1, true, yes or on.")
        cache = cls.__new__(cls)
        cache._session = Session(None, _mode(read=False, write=False, offline=False, keep_prompts=False))
        return cache

    @property
    def location(self) -> str:
        """The directory, the address, `memory`, or `off`."""
        return "off" if self._session.store is None else self._session.store.location

    def fetch(self, request: Request | str, compute: Callable[[], object], *, expect_json: bool = False) -> Reply:
        """The stored reply, or else what `compute()` returns: a `Reply`, a str or any JSON value.

        A failed, blank or cut-off reply is returned and not stored. With `expect_json`, which a
        request's `schema` implies, so is one that does not parse.
        """
        return calls.fetch(self._call(request, keys.current_key, expect_json), compute)

    async def afetch(
        self, request: Request | str, compute: Callable[[], object], *, expect_json: bool = False
    ) -> Reply:
        """`fetch` for asyncio. `compute` may be async; if it is not, it runs on a thread."""
        return await calls.afetch(self._call(request, keys.current_key, expect_json), compute)

    def get(self, request: Request | str, *, expect_json: bool = False) -> Reply | None:
        """The stored reply, or None. This is a look-up: it is counted, and offline a miss raises `CacheMiss`."""
        return self._call(request, keys.any_key, expect_json).look_up()

    def put(self, request: Request | str, reply: object, *, replace: bool = False, expect_json: bool = False) -> Reply:
        """Store a reply by the rules of `fetch`. If an earlier one stands, that is returned in its place."""
        return self._call(request, keys.current_key, expect_json).store(reply, overwrite=replace, defer=False).reply

    def delete(self, request: Request | str, *, pinned: bool = False) -> bool:
        """Move one entry to the trash, and say whether there was one. A legacy entry has its own key.

        If a pinned run got that reply, this raises `Pinned`, unless `pinned` is true. So does `clear`.
        """
        return bool(self._remove([self._call(request, keys.any_key, False).key], pinned))

    def clear(self, *, pinned: bool = False) -> int:
        """Move every entry to the trash and reset the counters. Returns how many entries went."""
        self._session.tally.report()
        removed = self._remove(None, pinned)
        self._session.tally.reset()
        return removed

    def stats(self) -> Stats:
        self._session.tally.report()
        try:
            return self._stats(self._size())
        except Unavailable:
            return self._stats(None)

    @overload
    def wrap(self, function: Callable[..., Any], id: str | None = None) -> Callable[..., Any]: ...

    @overload
    def wrap(self, *, id: str | None = None) -> Callable[[Callable[..., Any]], Callable[..., Any]]: ...

    def wrap(self, function: Callable[..., Any] | None = None, id: str | None = None) -> Callable[..., Any]:
        """Cache a function's calls, keyed by `id` and every argument. The wrapper returns a `Reply`.

        The id says what the function does, so change it when that changes. With no id, only this
        wrapper can find its entries.
        """
        if function is None:
            return partial(self.wrap, id=id)
        return Wrapped(self._session, function, id)

    def http_client(self, **options: Any) -> "httpx2.Client":
        """A client for an SDK's `http_client=`, whose model calls are cached.

        It suits SDKs on httpx2 and on httpx. `options` are those of `httpx2.Client`.
        """
        from cacheapp.client import sdk_clients

        return cast("httpx2.Client", sdk_clients.make(self, options, asynchronous=False))

    def async_http_client(self, **options: Any) -> "httpx2.AsyncClient":
        from cacheapp.client import sdk_clients

        return cast("httpx2.AsyncClient", sdk_clients.make(self, options, asynchronous=True))

    def draw(self, index: int) -> AbstractContextManager[None]:
        """Within the block, calls in this thread or task are that draw, unless they name their own."""
        return self._session.drawing(whole_number({"index": index}, "index") or 0)

    def run(
        self,
        name: str | None = None,
        one_draw: bool = False,
        ignore: Iterable[str] = (),
        mask: Iterable[str] = (),
        alias: Mapping[str, str] | None = None,
        *,
        keep_prompts: bool = True,
        replay: str | None = None,
        replicate: object = None,
        continues: str | None = None,
        mask_in: Mapping[str, Iterable[str]] | None = None,
        unordered: Iterable[str] = (),
        header: Iterable[str] = (),
    ) -> AbstractContextManager[Run]:
        """Within the block, every thread's calls through this cache are one run, as under `cacheapp run`.

        Identical HTTP requests are separate draws, unless `one_draw`. Every finished reply is kept, with its request.
        The other arguments are the flags of `cacheapp run`, with `continues` for `--continue`.
        `replay` names a recorded run to serve exactly. The block then raises `CacheMiss` if it asks for anything else.
        """
        rules = {"ignore": ignore, "mask": mask, "alias": alias, "mask_in": mask_in, "unordered": unordered}
        samples = {
            "one_draw": one_draw,
            "continues": continues,
            "replicate": None if replicate is None else str(replicate),
        }
        return running(
            self._session, name, {**rules, **samples, "header": header, "no_prompts": not keep_prompts}, replay
        )

    def close(self) -> None:
        """Write the usage report now, and close connections. Neither is needed, and the cache still works."""
        self._session.tally.report()
        if self._session.store is not None:
            self._session.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        try:
            stats = self._stats(self._size())
            held = f"entries={stats.entries} bytes={stats.bytes}"
        except CacheappError as error:
            stats, held = self._stats(None), f"({error.code})"
        counters = f"hits={stats.hits} misses={stats.misses} writes={stats.writes} legacy_hits={stats.legacy_hits}"
        return f"<Cache {self.location} {held} {counters}>"

    def _size(self) -> Size:
        return Size(0, 0) if self._session.store is None else self._session.store.size()

    def _stats(self, size: Size | None) -> Stats:
        counts = self._session.tally.counts()
        entries, total = (None, None) if size is None else (size.entries, size.bytes)
        return Stats(entries, total, counts.hits, counts.misses, counts.writes, counts.legacy_hits)

    def _call(self, request: Request | str, check: Callable[[str], str], expect_json: bool) -> Call:
        if isinstance(request, Request):
            if (draw := self._session.draw) and not request.draw_index:
                request = dataclasses.replace(request, draw_index=draw)
            wants_json = expect_json or request.schema is not None
            known = (request.key, request.legacy_key, wants_json, request.model, request.messages)
            return Call(self._session, *known, request=request, draw=request.draw_index)
        try:
            return Call(self._session, check(request), None, expect_json)
        except BadInput as error:
            raise BadInput(f"{error} Pass a Request, or a key from canonical_key().", error.code) from None

    def _remove(self, chosen: list[str] | None, pinned: bool) -> int:
        from cacheapp.runs import pins

        if self._session.store is None:
            return 0
        if not self._session.mode.write:
            raise AccessDenied("This Cache has write=False or offline=True, so it removes nothing.", "read-only")
        return pins.remove_entries(self._session.store, chosen, pinned=pinned).count


def _mode(read: bool, write: bool, offline: bool, keep_prompts: bool) -> Mode:
    for name, value in {"read": read, "write": write, "offline": offline, "keep_prompts": keep_prompts}.items():
        if isinstance(value, str | bytes):
            warn(f"{name}={value!r:.40} is text, which counts as {bool(value)}. Pass True or False.")
    if offline and not read:
        raise BadInput("offline=True only reads, and read=False never does. Choose one.")
    return Mode(read, write and not offline, offline, keep_prompts)
