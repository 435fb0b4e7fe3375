"""Tells which misses only followed from an earlier one, as the later calls of an agent's loop do."""

import json
from collections.abc import Iterator

from cacheapp.core.conversation import INSTRUCTIONS
from cacheapp.core.reply import Reply
from cacheapp.runs.outline import Outline, texts, turns

_TELLING_LENGTH = 24


class Divergence:
    """Give it a run's misses in order."""

    def __init__(self) -> None:
        self._roots: dict[int, str] = {}

    def root_of(self, key: str, request: Outline, reply: Reply | None) -> str | None:
        """The first miss whose conversation this request continues, or whose reply it quotes or names."""
        *earlier, whole = _prefixes(request)
        lines = {hash(line.strip()) for text in texts(request) for line in text.split("\n")}
        known = self._roots.keys() & lines
        root = next((self._roots[hashed] for hashed in (*reversed(earlier), *known) if hashed in self._roots), None)
        self._roots.setdefault(whole, root or key)
        for hashed in set(map(hash, _quotable(reply))) - lines:
            self._roots.setdefault(hashed, root or key)
        return None if root == key else root


def _prefixes(request: Outline) -> list[int]:
    """A hash of the conversation up to each of its turns."""
    hashes = [hash(json.dumps([request.get(name) for name in ("model", *INSTRUCTIONS)]))]
    for turn in turns(request):
        hashes.append(hash((hashes[-1], *texts(turn, own_words=True))))
    return hashes[1:] or [hash(json.dumps(request))]


def _quotable(reply: Reply | None) -> Iterator[str]:
    if reply:
        yield from filter(None, [reply.response_id])
        yield from (line.strip() for line in reply.text.split("\n") if len(line.strip()) >= _TELLING_LENGTH)
