"""Counts one process's look-ups and writes, and leaves the totals in the cache as a usage report."""

import os
import sys
import threading
import time
from contextlib import suppress

from cacheapp.core.counts import Counts
from cacheapp.core.errors import CacheappError
from cacheapp.core.lookup import CacheEvent
from cacheapp.stores.usage import UsageReports

_REPORT_SECONDS = 1.0


class Tally:
    def __init__(self, report_to: UsageReports | None, *, is_forked: bool) -> None:
        self._report_to = report_to
        self._lock, self._report_lock = threading.Lock(), threading.Lock()
        self._report_name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{os.getpid()}-{os.urandom(4).hex()}"
        # The report's totals only ever grow. A clear moves the mark that `counts` starts from.
        self._totals, self._at_clear, self._counted_by_team = Counts(), Counts(), Counts()
        self._unreported = False
        # A pool ends its workers with no chance to report, so a worker reports as it goes.
        multiprocessing = sys.modules.get("multiprocessing")
        self._in_worker = is_forked or bool(multiprocessing and multiprocessing.current_process().name != "MainProcess")

    def counts(self) -> Counts:
        with self._lock:
            return self._totals.since(self._at_clear)

    def count(self, event: CacheEvent) -> None:
        with self._lock:
            self._totals.count(event)
            if event.entry and event.entry.counted_by_team:
                self._counted_by_team.count(event)
            if self._unreported or self._report_to is None:
                return
            self._unreported = True
        if self._in_worker:
            self.report()
            return
        timer = threading.Timer(_REPORT_SECONDS, self.report)
        timer.daemon = True
        try:
            timer.start()
        except RuntimeError:  # The interpreter is shutting down.
            self.report()

    def reset(self) -> None:
        with self._lock:
            self._at_clear = self._totals.since(Counts())

    def report(self) -> None:
        with self._report_lock:
            with self._lock:
                if not self._unreported or self._report_to is None:
                    return
                self._unreported = False
                totals = self._totals.since(self._counted_by_team)
            # A report is a courtesy. Whatever stops it also stops writes, and those warn.
            with suppress(OSError, CacheappError):
                self._report_to.write(self._report_name, totals)
