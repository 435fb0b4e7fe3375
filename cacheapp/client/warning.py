"""How the client tells a program that the cache could not do its part."""

import os
import sys
import threading
import warnings

from cacheapp.core.errors import BadInput, CacheappError, Frozen, NotStorable
from cacheapp.core.lookup import CacheEvent, describe

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class CacheWarning(UserWarning):
    """The cache could not do its part. The model call went ahead without it."""


class LegacyKeyWarning(CacheWarning):
    """A reply came from under a legacy key, whose 64-bit hash protects less against collisions."""


def warn(message: str, category: type[Warning] = CacheWarning) -> None:
    """Warn, naming the line in the user's program rather than one of ours."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


class WarnOnce:
    """Gives one warning on each topic."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._topics: set[str] = set()

    def on(self, topic: str, message: str, category: type[Warning] = CacheWarning) -> None:
        with self._lock:
            first = topic not in self._topics
            self._topics.add(topic)
        if first:
            warn(message, category)

    def of_event(self, event: CacheEvent) -> None:
        if event.reason == "damaged":
            advice = "So it is a miss. `cacheapp audit` lists all such entries."
            self.on("damaged", f"The entry under {event.key} is damaged. {advice}")
        elif event.reason == "too-large":
            self.on("too-large", f"A reply was not stored ({describe(event.reason)}).")
        elif event.entry and event.entry.legacy:
            message = (
                f"A reply came from under the legacy key {event.entry.key}. It is used as it is, and never rewritten."
            )
            self.on("legacy", message, LegacyKeyWarning)

    def of_error(self, error: CacheappError) -> None:
        if error.code == "team":
            self.on("team", str(error))
        elif isinstance(error, Frozen):
            self.on(
                "frozen", "The cache is frozen, so it stores nothing. Open it with write=False or --offline to say so."
            )
        elif not isinstance(error, BadInput):
            self.on("unavailable", f"{error} Model calls go on, but their replies may not be cached.")
        elif error.code in ("secret", "removed"):
            self.on(error.code, str(error))
        elif not isinstance(error, NotStorable):
            self.on("invalid", f"A reply was not stored. {error}")
