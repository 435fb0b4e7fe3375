"""How a frozen cache differs from its `SHA256SUMS`. A path in that list is compared, never opened."""

import re
from collections.abc import Iterable, Iterator, Mapping

from cacheapp.audit.findings import ADDED, CHANGED, REMOVED, Finding
from cacheapp.core.errors import BadInput, Unusable
from cacheapp.core.limits import MAX_ARCHIVE_FILES
from cacheapp.formats import layout
from cacheapp.stores.base import Store

_LINE = re.compile(rb"(?:\xef\xbb\xbf)?([0-9a-fA-F]{64}) [ *](?:\./)?([0-9a-f]{2})/([0-9a-f]+\.rds)\r?\n?").fullmatch
_RUN_LINE = re.compile(rb"([0-9a-fA-F]{64}) [ *](?:\./)?(\.cacheapp/(?:runs|versions)/[\w./-]{1,200})\r?\n?").fullmatch
_LONGEST_LINE = 4096
_MOST_BAD_LINES = 20
_RECORD = 65


class FrozenList:
    """The list, packed by shard so that a million lines take 65 MB."""

    def __init__(self, store: Store | None = None) -> None:
        """The list of a frozen store. With no store it is empty, and `add` fills it."""
        self.problems: list[Finding] = []
        self._shards: dict[str, bytearray] = {}
        self.run_files: dict[str, str] = {}
        """By path, the checksums of records and versions. A list from before those were covered has none."""
        try:
            file = store.open_checksums() if store else None
        except Unusable as error:
            file = None
            if error.code != "symlink":
                self.problems.append(Finding(error.code, layout.CHECKSUMS, None, str(error)))
        self.usable = file is not None or store is None
        if file is not None:
            with file:
                for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b""), 1):
                    if number > MAX_ARCHIVE_FILES or len(self.problems) >= _MOST_BAD_LINES:
                        self._bad(f"From line {number:,} on, it was not read.")
                        self.usable = False
                        break
                    self._add(number, line)

    def add(self, key: str, sha256: str) -> None:
        record = bytes([len(key) // 2]) + bytes.fromhex(key).ljust(32, b"\0") + bytes.fromhex(sha256)
        self._shards.setdefault(key[:2], bytearray()).extend(record)

    def take(self, shard: str) -> dict[str, str]:
        """The checksums listed for one shard, by key. Each shard can be taken once."""
        packed, listed = self._shards.pop(shard, b""), dict[str, str]()
        for start in range(0, len(packed), _RECORD):
            key, sha256 = (packed[start + 1 : start + 1 + packed[start]].hex(), packed[start + 33 : start + 65].hex())
            # Listed twice with two checksums, a file cannot match both.
            listed[key] = sha256 if listed.get(key, sha256) == sha256 else ""
        return listed

    def compare(self, shard: str, checksums: Mapping[str, str | None]) -> Iterator[Finding]:
        """`checksums` has every entry file in the shard, by key."""
        if not self.usable:
            return
        listed = self.take(shard)
        for key in sorted(listed.keys() | checksums.keys()):
            if key not in listed or listed[key] != checksums.get(key):
                message = ADDED if key not in listed else CHANGED if key in checksums else REMOVED
                yield Finding("drift", layout.relative_path(key), key, message)

    def compare_runs(self, checksum_lines: Iterable[bytes]) -> Iterator[Finding]:
        """`checksum_lines` are those of the files of runs as they are now."""
        if not (self.usable and self.run_files):
            return
        now = {match[2].decode(): match[1].decode() for match in map(_RUN_LINE, checksum_lines) if match}
        for path in sorted(self.run_files.keys() | now.keys()):
            if self.run_files.get(path) != now.get(path):
                message = ADDED if path not in self.run_files else CHANGED if path in now else REMOVED
                yield Finding("drift", path, None, message)

    def remaining(self) -> Iterator[Finding]:
        """Listed files whose whole shard has gone."""
        for shard in sorted(self._shards):
            yield from self.compare(shard, {})

    def _add(self, number: int, line: bytes) -> None:
        match = _LINE(line)
        key = match and layout.key_of(match[2].decode(), match[3].decode())
        if match and key:
            self.add(key, match[1].decode())
        elif match := _RUN_LINE(line):
            path, sha256 = match[2].decode(), match[1].decode().lower()
            self.run_files[path] = sha256 if self.run_files.get(path, sha256) == sha256 else ""
        elif line.strip():
            self._bad(f"Line {number:,} is not the checksum of an entry file.")

    def _bad(self, message: str) -> None:
        self.problems.append(Finding("drift", layout.CHECKSUMS, None, message))


def parse_digest(text: str) -> str:
    digest = text.strip().lower().removeprefix("sha256:")
    if not re.fullmatch("[0-9a-f]{64}", digest):
        raise BadInput(f"{text!r:.80} is not a digest, which is 64 hex digits.")
    return digest
