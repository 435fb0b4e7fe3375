"""Lists and reads the entry files of a server's cache, in batches. None of this counts as a look-up."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Protocol

from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node
from cacheapp.core.keys import is_key
from cacheapp.core.limits import MAX_BATCH, MAX_LISTED
from cacheapp.formats import layout
from cacheapp.formats.interface import EntryBytes
from cacheapp.stores import bundle
from cacheapp.stores.reader import WHOLE, Hashes, Reader, Size, Stamps


class FileServer(Protocol):
    location: str

    def files(self, method: str, path: str, body: object = None, **params: object) -> Any:
        """Call a route under `/files`, and give the response. A dropped link is waited for."""

    def size(self) -> Size: ...


class RemoteReader(Reader):
    def __init__(self, server: FileServer) -> None:
        super().__init__(server.location)
        self._server = server
        self._page: dict[str, Stamps] = {}

    def change_stamps(self) -> Stamps:
        return {WHOLE: None}

    def shards(self) -> list[str]:
        return list(layout.SHARDS)

    def keys(self, shard: str) -> list[str]:
        return sorted(self.stamps(shard))

    def stamps(self, shard: str) -> Stamps:
        """A page has whole shards, from the one that is asked for up to its `next`."""
        if shard not in self._page:
            page = Node(self._server.files("GET", "", cursor=shard).json())
            self._page = {each: {} for each in layout.SHARDS if shard <= each < (page["next"].text or "g")}
            for key, stamp in _by_key(page["stamps"]).items():
                self._page.get(key[:2], {})[key] = stamp
        return self._page.get(shard, {})

    def stamps_of(self, keys: Sequence[str]) -> Stamps:
        return self._ask("stamps", keys, MAX_LISTED)

    def hashes(self, keys: Sequence[str], *, replies: bool) -> dict[str, Hashes]:
        found = {key: Node(each) for key, each in self._ask("hashes", keys, MAX_BATCH, replies=replies).items()}
        return {
            key: Hashes(each["sha256"].text or None, each["reply"].text or None, bool(each["has_prompt"]))
            for key, each in found.items()
        }

    def pending(self, keys: Iterable[str]) -> Iterator[EntryBytes]:
        """An answer that would be too large ends early, and says how many of the keys it covers."""
        rest, batch = iter(keys), list[str]()
        while batch := batch + list(islice(rest, MAX_BATCH - len(batch))):
            response = self._server.files("POST", "/fetch", {"keys": batch})
            covered = response.headers.get("cacheapp-covered", "")
            if not (covered.isdecimal() and int(covered)):
                raise BadInput(f"{self.root} answered with no bundle of files.")
            asked, batch = set(batch[: int(covered)]), batch[int(covered) :]
            yield from (stored for stored in bundle.unpack(response.content) if stored.key in asked)

    def holds(self, key: str) -> bool:
        return key in self.stamps_of([key])

    def size(self) -> Size:
        return self._server.size()

    def count(self) -> int:
        return self.size().entries

    def file_sha256(self, path: str) -> str | None:
        return None

    def _ask(self, what: str, keys: Sequence[str], at_once: int, **options: bool) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for start in range(0, len(keys), at_once):
            answer = self._server.files("POST", f"/{what}", {"keys": list(keys[start : start + at_once]), **options})
            found |= _by_key(Node(answer.json())[what])
        return found


def _by_key(answer: Node) -> dict[str, Any]:
    """A server's word on a key becomes a path here, so it is checked."""
    return {key: value for key, value in answer.mapping.items() if is_key(key)}
