"""Writes a run's record while it goes on, so that the record survives a kill."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace

from cacheapp.core.errors import CacheappError
from cacheapp.runs.log.base import RunLog
from cacheapp.runs.record import HEARTBEAT_SECONDS, RunCall, RunHeader, RunRecord

_BATCH_SECONDS = 1.0
_MOST_WAITING = 100_000


class RecordWriter:
    """On a disk each call is written at once, and elsewhere in batches. A failure never reaches a model call."""

    def __init__(
        self, log: RunLog, header: RunHeader, on_error: Callable[[CacheappError], None], *, may_block: bool = True
    ) -> None:
        """Without `may_block`, calls go in batches to a disk too."""
        self._log, self._header, self._on_error = log, header, on_error
        self._writes_at_once = log.is_on_disk and may_block
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self._waiting: list[RunCall] = []
        self._timer: threading.Timer | None = None
        self._ended = threading.Event()

    def start(self) -> None:
        """Save the header, and again every few seconds, which tells a live run from a killed one."""
        self._log.keep_open(self._header.id)
        self._beat()
        threading.Thread(target=self._keep_beating, name="run-heartbeat", daemon=True).start()

    def change_header(self, header: RunHeader) -> None:
        self._header = header
        if self._writes_at_once:
            self._beat()

    def add(self, call: RunCall) -> None:
        with self._lock:
            self._waiting.append(call)
            if not self._writes_at_once and self._timer is None:
                # In a bucket each batch is a file, so those of a long run come less often.
                pause = min(max(_BATCH_SECONDS, (time.time() - self._header.started) / 600), HEARTBEAT_SECONDS)
                self._timer = threading.Timer(pause, self.flush)
                self._timer.start()
        if self._writes_at_once:
            self.flush()

    def flush(self) -> None:
        with self._writing:
            with self._lock:
                calls, self._waiting, timer, self._timer = self._waiting, [], self._timer, None
            if timer:
                timer.cancel()
            if calls and not self._tried(lambda: self._log.append(self._header.id, calls)):
                with self._lock:
                    self._waiting[:0] = calls[-_MOST_WAITING:]

    def stop(self) -> None:
        """Write what is waiting, and end the heartbeat."""
        self._ended.set()
        self.flush()
        with self._writing:
            self._log.close()

    def finish(self, record: RunRecord) -> bool:
        """Save the ended run. Returns whether that worked."""
        self.stop()
        with self._writing:
            return self._tried(lambda: self._log.finish(record))

    def _keep_beating(self) -> None:
        while not self._ended.wait(HEARTBEAT_SECONDS):
            self._beat()

    def _beat(self) -> None:
        with self._writing:
            if not self._ended.is_set():
                self._tried(lambda: self._log.save_header(replace(self._header, updated=time.time())))

    def _tried(self, write: Callable[[], None]) -> bool:
        try:
            write()
        except CacheappError as error:
            self._on_error(error)
            return False
        return True
