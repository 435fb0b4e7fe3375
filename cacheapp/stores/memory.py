"""A cache that lives in this process alone."""

from collections.abc import Callable, Iterable, Iterator

from cacheapp.core import keys
from cacheapp.core.lookup import OnDamage, look_up, refuse_to_replace_as_seen
from cacheapp.core.reply import Entry
from cacheapp.formats import harnessr
from cacheapp.stores.base import Capabilities, Store
from cacheapp.stores.reader import Size
from cacheapp.stores.removal import Removal
from cacheapp.stores.versions import HeldReply
from cacheapp.stores.writes import Written, storable


class MemoryStore(Store):
    """Holds each entry as the file that it would be, so that it accepts and counts what a directory does."""

    can = Capabilities(look_up=True, write=True, remove=True)
    refusal = "a cache with no files"

    def __init__(self) -> None:
        super().__init__("memory")
        self._entries: dict[str, tuple[Entry, int]] = {}

    def lookup(
        self,
        key: str,
        legacy_key: str | None = None,
        *,
        expect_json: bool = False,
        as_seen: bool = False,
        on_damage: OnDamage | None = None,
    ) -> Entry | None:
        return look_up([self.find], key, legacy_key, expect_json=expect_json, as_seen=as_seen)

    def put(self, entry: Entry, *, replace: bool = False, expect_json: bool = False, as_seen: bool = False) -> Written:
        key = keys.current_key(entry.key)
        entry = storable(entry, expect_json=expect_json)
        data = harnessr.encode(entry)
        held = (harnessr.decode(key, data).entry, len(data))
        # `setdefault` is atomic, so the first writer wins without a lock that a fork could leave held.
        while (earlier := self._entries.setdefault(key, held)) is not held:
            if not replace and (winner := self.lookup(key, expect_json=expect_json, as_seen=as_seen)):
                return Written(winner, stored=False)
            if not replace:
                refuse_to_replace_as_seen(self.find, key)
            if self._entries.get(key) is earlier:
                self._entries[key] = held
                return Written(entry, stored=True, replaced=True)
        return Written(entry, stored=True)

    def remove(self, chosen: Iterable[str], **options: object) -> Removal:
        gone = [key for key in chosen if self._entries.pop(keys.any_key(key), None)]
        return Removal(len(gone), gone)

    def clear(self, **options: object) -> Removal:
        removed, self._entries = self._entries, {}
        return Removal(len(removed))

    def size(self) -> Size:
        held = list(self._entries.values())
        return Size(len(held), sum(size for _, size in held))

    def entries(self, skip: Callable[[str], bool] = lambda key: False) -> Iterator[Entry]:
        return (entry for key, (entry, _) in self._entries.copy().items() if not skip(key))

    def replies_under(self, key: str, reply: str | None = None) -> Iterator[HeldReply]:
        if (entry := self.find(key)) and reply in (None, entry.reply_hash):
            yield HeldReply.of(entry)

    def find(self, key: str) -> Entry | None:
        held = self._entries.get(key)
        return held and held[0]
