"""A sorted set of keys that takes half the memory of a list, and a third of that of a set."""

from collections.abc import Callable, Collection, Iterable, Iterator


class KeySet(Collection[str]):
    """Keys are packed as text, by shard."""

    def __init__(self, keys: Iterable[str] = ()) -> None:
        self._shards: dict[str, bytearray] = {}
        self._unsorted: set[str] = set()
        self.update(keys)

    @classmethod
    def of(cls, keys: Iterable[str], check: Callable[[str], object] = str) -> "KeySet":
        """The keys as a set, which is `keys` itself if that is one. `check` may raise for a bad key."""
        made = keys if isinstance(keys, KeySet) else cls()
        for key in keys:
            check(key)
            if made is not keys:
                made.update([key])
        return made

    def update(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._shards.setdefault(key[:2], bytearray(b" ")).extend(f"{key} ".encode())
            self._unsorted.add(key[:2])

    def __iter__(self) -> Iterator[str]:
        return (key for shard in sorted(self._shards) for key in self._sorted(shard).decode().split())

    def __len__(self) -> int:
        return sum(self._sorted(shard).count(b" ") - 1 for shard in self._shards)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and f" {key} ".encode() in self._shards.get(key[:2], b"")

    def _sorted(self, shard: str) -> bytearray:
        if shard in self._unsorted:
            self._shards[shard] = bytearray(b" ".join([b"", *sorted(set(bytes(self._shards[shard]).split())), b""]))
            self._unsorted.remove(shard)
        return self._shards[shard]
