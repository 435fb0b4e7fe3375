"""The kinds of finding: how serious each is, what it means and what to do about it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cacheapp.core.errors import BadInput
from cacheapp.system.spool import Spool

DANGER, WARNING, NOTE = "danger", "warning", "note"
SEVERITIES = (DANGER, WARNING, NOTE)
_MOST_SORTED = 10_000

# The three ways in which a file can drift.
ADDED = "It was added after the cache was frozen."
CHANGED = "It was changed after the cache was frozen."
REMOVED = "It was removed after the cache was frozen."


@dataclass(frozen=True, slots=True)
class Kind:
    severity: str
    meaning: str
    advice: str


KINDS = {
    "code": Kind(
        DANGER,
        "The entry holds something other than plain data. Loading it can run code.",
        "Do not load this cache with its own tool. Remove these entries, and ask the sender how they got there.",
    ),
    "uninspectable": Kind(
        DANGER,
        "The cache's own tool might load the file, but the audit cannot look inside it.",
        "If its tool is writing, audit again later. Otherwise remove these files, or ask for the originals.",
    ),
    "too-large": Kind(
        DANGER,
        "The file is past a limit on size or nesting, so it was not read. Loading it can exhaust memory.",
        "Remove these files. No ordinary reply comes near the limits.",
    ),
    "symlink": Kind(
        DANGER,
        "A link can point anywhere on your machine, and other tools follow it.",
        "Remove the links, or ask for a copy with real files.",
    ),
    "startup-file": Kind(
        DANGER,
        "R loads this file by itself when it starts in that folder.",
        "Delete or read it before you start R there.",
    ),
    "key-mismatch": Kind(
        DANGER,
        "The entry was written for another request and then renamed. It may be served all the same.",
        "Remove these entries, so that the model is asked again.",
    ),
    "raw-mismatch": Kind(
        DANGER,
        "The entry's text is not what its stored HTTP body says, so R and an SDK get different replies.",
        "Remove these entries, so that the model is asked again.",
    ),
    "drift": Kind(
        DANGER,
        "The cache is not what was frozen or published.",
        "Get a fresh copy. If you made the change yourself, unfreeze and freeze again.",
    ),
    "unreadable": Kind(
        WARNING,
        "The entry is damaged, or is not in the cache's format.",
        "Fetch the file again, or remove it.",
    ),
    "wrong-shape": Kind(WARNING, "It is plain data, but not an entry.", "Remove it."),
    "failed": Kind(
        WARNING, "The entry records a call that failed or was refused.", "Remove it, so that the model is asked again."
    ),
    "truncated": Kind(
        WARNING,
        "The reply was cut off at the token cap, and is served as if it were whole.",
        "Remove it, and ask again with a higher cap.",
    ),
    "empty": Kind(
        WARNING,
        "The reply is blank, and is served as if it were an answer.",
        "Remove it, so that the model is asked again.",
    ),
    "broken-json": Kind(
        WARNING, "The reply opens as JSON and does not parse.", "Remove it if the request asked for JSON."
    ),
    "secret": Kind(
        WARNING,
        "The entry holds what looks like a credential.",
        "Revoke the credential, then purge the entry before you share the cache.",
    ),
    "hidden-text": Kind(
        WARNING,
        "The entry holds characters that a person cannot see but a model reads, or that reverse text.",
        "Read the entry on the dashboard, which shows them, and remove it unless you expect them.",
    ),
    "future-date": Kind(
        WARNING,
        "The entry is dated more than a day ahead, so its date was set by hand or by a wrong clock.",
        "Ask the sender, or remove it.",
    ),
    "differs-from-recording": Kind(
        WARNING,
        "The cache holds a different reply than the recorded run received.",
        "A rerun will not reproduce the recording. Ask the author which is right.",
    ),
    "mixed-snapshots": Kind(
        WARNING,
        "Several models answered for one name, so a run on this cache may mix them.",
        "List one of them with --served-model, and remove those entries, or refresh the run.",
    ),
    "legacy-key": Kind(
        NOTE,
        "The entry is under a 16-digit key from before harnessr's current scheme. It still answers.",
        "Nothing.",
    ),
    "as-seen": Kind(
        NOTE,
        "A run kept the reply as its program saw it, though it is capped, refused, blank, unparseable or stateful.",
        "Nothing. Only a run serves it, and only a refresh replaces it.",
    ),
    "expired": Kind(NOTE, "The entry is past its expiry, so its tool no longer serves it.", "Nothing."),
    "pickle": Kind(
        NOTE,
        "The cache is made of pickles, which can run code when they are loaded. These name only expected classes.",
        "Audit every copy that you receive before its tool loads it.",
    ),
    "trash": Kind(
        NOTE,
        "Removed entries are still in the cache's trash, and travel with the folder.",
        "Empty the trash before you share the folder, or share an exported zip.",
    ),
    "stray-file": Kind(NOTE, "A leftover, misplaced or damaged file, which no look-up reads.", "Delete it."),
}


class Finding(NamedTuple):
    """`path` is relative to the cache, or to the archive if that holds several."""

    code: str
    path: str | None
    key: str | None
    message: str

    @property
    def severity(self) -> str:
        return KINDS[self.code].severity

    @property
    def place(self) -> str:
        """The path, for people. Where many entries share a file, the start of the key says which."""
        if self.path is None:
            return "the whole cache"
        return self.path if self.key is None or self.key in self.path else f"{self.path}, entry {self.key[:10]}"

    @property
    def target(self) -> str:
        """What it is about: an entry's key, or else a file's path."""
        return self.key or self.path or "."

    @property
    def is_about_a_file(self) -> bool:
        """Whether it is about one file that is neither an entry nor the frozen list."""
        return self.key is None and self.path not in (None, ".") and self.code not in ("drift", "trash")

    @property
    def is_wrong_digest(self) -> bool:
        """Whether the digest is not the expected one, which can never be accepted."""
        return self.code == "drift" and self.path is None

    @property
    def has_entry(self) -> bool:
        return self.key is not None and self.message != REMOVED


class Findings:
    """Findings by kind, the most serious first. Where a kind has very many, they wait on the disk."""

    def __init__(self, findings: Iterable[Finding] = ()) -> None:
        self._by_code: dict[str, Spool[Finding]] = {}
        for finding in findings:
            self.add(finding)

    def add(self, finding: Finding) -> None:
        if finding.code not in self._by_code:
            self._by_code[finding.code] = Spool(Finding)
        self._by_code[finding.code].append(finding)

    def counts(self) -> Counter[str]:
        return Counter({code: len(self._by_code[code]) for code in KINDS if code in self._by_code})

    def of_kind(self, code: str) -> Iterator[Finding]:
        """By path. Those of entries come in that order anyway, so very many are not sorted."""
        found = self._by_code.get(code, ())
        return iter(sorted(found, key=lambda one: one.path or "") if len(found) <= _MOST_SORTED else found)

    def __iter__(self) -> Iterator[Finding]:
        return (finding for code in self.counts() for finding in self.of_kind(code))

    def __len__(self) -> int:
        return self.counts().total()


def check_codes(codes: Iterable[str]) -> set[str]:
    if unknown := sorted(set(codes) - set(KINDS)):
        raise BadInput(f"{unknown[0]!r:.40} is not a finding's code. The codes are {', '.join(KINDS)}.")
    return set(codes)


def worst(codes: Iterable[str]) -> str | None:
    present = {KINDS[code].severity for code in codes}
    return next((severity for severity in SEVERITIES if severity in present), None)


def verdict(codes: Iterable[str]) -> str:
    return {DANGER: "unsafe", WARNING: "review"}.get(worst(codes) or NOTE, "clean")
