"""The records of runs as files in `.cacheapp/runs/`.

A record is `ID.json`, the header, with `ID.jsonl`, the calls. What may hold the text of prompts lies apart, in
`ID.requests.jsonl` and `ID.causes.jsonl`. A bucket cannot append, so there each batch is a file, `ID.PART.jsonl`.
"""

import hashlib
import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from io import FileIO
from itertools import islice, starmap
from typing import Any

from cacheapp.core import jsontext, wire
from cacheapp.core.bounded import BoundedMemo
from cacheapp.core.errors import BadInput, Frozen, Unusable
from cacheapp.core.jsontext import Node
from cacheapp.core.jsontypes import iso_time
from cacheapp.core.limits import MAX_BYTES, MIB
from cacheapp.formats import layout
from cacheapp.runs.explanation import without_quotes
from cacheapp.runs.log.base import History, RunLog
from cacheapp.runs.record import MAX_CALLS, PURGED, RunCall, RunHeader, RunRecord
from cacheapp.stores import tombstones
from cacheapp.stores.medium import Info, Medium
from cacheapp.system import os_errors

MAX_RUNS, MAX_RECORD_BYTES = 10_000, 512 * MIB
UNREADABLE = b"\n"
"""Stands for the rest of a record, where that cannot be read. It is no JSON."""
Offsets = dict[str, int]
"""By the name of a record's file, how much of it has been read."""
_HISTORY_RUNS, _HISTORY_CALLS = 50, 500_000
_KEY = re.compile(rb'"key": ?"(\w+)"').search


class FileRunLog(RunLog):
    def __init__(self, medium: Medium) -> None:
        self._medium, self.is_on_disk = medium, medium.is_on_disk
        self._kept_open: dict[str, FileIO | None] = {}

    def headers(self, most: int | None = None) -> list[RunHeader]:
        return list(map(self.with_totals, self.stored_headers(most)))

    def stored_headers(self, most: int | None = None) -> list[RunHeader]:
        by_run = self.files_by_run()
        latest = sorted(by_run, key=lambda run_id: max(info.modified for info in by_run[run_id].values()), reverse=True)
        found = (self._header(run_id, by_run[run_id]) for run_id in latest[: most or MAX_RUNS])
        return sorted(filter(None, found), key=lambda header: header.started, reverse=True)

    def stored_header(self, run_id: str) -> RunHeader | None:
        """None if it is absent or cannot be read."""
        return self._header(run_id, self.files(run_id))

    def get(self, run_id: str) -> RunHeader | None:
        return self.with_totals(header) if (header := self.stored_header(run_id)) else None

    def with_totals(self, header: RunHeader) -> RunHeader:
        """Add up the calls of a run that has not ended."""
        return header if header.ended else self.read(header, requests=False).header

    def why_incomplete(self) -> str | None:
        count = len(self.files_by_run())
        return f"Of {count:,} records of runs, only the newest {MAX_RUNS:,} are read." if count > MAX_RUNS else None

    def lines(self, run_id: str, offsets: Offsets, *, kind: str = "", has_ended: bool = True) -> Iterator[bytes]:
        """The one reader of records: the lines that `offsets` has not passed, which it is moved over.

        These are the calls, unless `kind` is how other files end. Until a run has ended, its last line may be half
        written, and is left for the next time.
        """
        unread = (name for name, info in self.files(run_id).items() if offsets.get(name) != info.size)
        count = 0
        for name in sorted(name for name in unread if (name.endswith(kind) if kind else holds_calls(name))):
            room = MAX_RECORD_BYTES - sum(offsets.values()) + offsets.get(name, 0)
            try:
                with os_errors.translated(f"read the runs of {self._medium.root}"):
                    if file := self._medium.open(f"{layout.RUNS}/{name}", room):
                        with file:
                            file.seek(offsets.setdefault(name, 0))
                            while (line := file.readline(MAX_BYTES)) and (has_ended or line.endswith(b"\n")):
                                if (count := count + 1) > MAX_CALLS:
                                    yield UNREADABLE
                                    return
                                offsets[name] += len(line)
                                yield line
            except Unusable:
                yield UNREADABLE

    def read(self, header: RunHeader, *, requests: bool = True) -> RunRecord:
        parsed = list(map(parse_call, self.lines(header.id, {}, has_ended=header.ended is not None)))
        calls = list({call.identity: call for call in parsed if call}.values())
        return RunRecord.of(header, self.with_text(header, calls) if requests else calls, parsed.count(None))

    def with_text(self, header: RunHeader, calls: Sequence[RunCall]) -> list[RunCall]:
        """The calls, with the requests and the causes that were saved apart."""
        kept, causes, differences = {}, dict[object, Any](), {}
        for line in _parsed(self.lines(header.id, {}, kind=layout.RUN_REQUESTS)):
            with suppress(BadInput):
                kept[line["key"].text] = wire.request_from_json(line["request"].mapping)
        for line in _parsed(self.lines(header.id, {}, kind=layout.RUN_CAUSES)):
            if "differences" in line.mapping:
                differences[line["id"].text] = line["differences"].value
            cause = {**line["cause"].mapping, "differences": differences.get(line["id"].text, [])}
            causes.setdefault((line["time"].text, line["cause"]["key"].text), cause)
        if not (kept or causes):
            return list(calls)
        holds_all = header.source == "recording"
        return [
            replace(
                call,
                request=kept.get(call.key) if holds_all or not call.has_entry else None,
                cause=causes.get((iso_time(call.time), call.key), call.cause),
            )
            for call in calls
        ]

    def lines_by_key(self, run_id: str) -> dict[str, list[bytes]]:
        """A run's calls, for a caller that will parse only a few. A line with no key is under a blank one."""
        version = self._medium.root, *((name, info.stamp) for name, info in sorted(self.files(run_id).items()))
        if (found := _by_key.get(version)) is None:
            grouped, offsets = defaultdict[str, list[bytes]](list), Offsets()
            for line in self.lines(run_id, offsets):
                grouped[key[1].decode() if (key := _KEY(line)) else ""].append(line)
            _by_key.put(version, found := dict(grouped), 2 * sum(offsets.values()))
        return found

    def history(self, other_than: str) -> History:
        @cache
        def latest() -> list[dict[str, list[bytes]]]:
            found: list[dict[str, list[bytes]]] = []
            for header in islice((each for each in self.stored_headers() if each.id != other_than), _HISTORY_RUNS):
                if sum(map(len, found)) < _HISTORY_CALLS:
                    found.append(self.lines_by_key(header.id))
            return found

        def calls_with(key: str) -> list[RunCall]:
            calls = filter(None, (parse_call(line) for run in latest() for line in run.get(key, ()) if key))
            return sorted(calls, key=lambda call: call.time, reverse=True)

        return calls_with

    def disk_bytes(self) -> dict[str, int]:
        """What each record takes, by the run's id."""

        def taken(name: str, info: Info) -> int:
            return self._medium.disk_bytes(f"{layout.RUNS}/{name}") if self.is_on_disk else info.size

        return {run_id: sum(starmap(taken, own.items())) for run_id, own in self.files_by_run().items()}

    def delete(self, run_ids: Collection[str]) -> None:
        """Delete records for good. The headers go last, so that what a kill leaves is still listed."""
        self._refuse_if_frozen()
        names = [name for name in self.files() if name.partition(".")[0] in run_ids]
        with os_errors.translated(f"delete runs of {self._medium.root}"):
            self._medium.delete(sorted(names, key=lambda name: name.endswith(".json")), layout.RUNS)

    def save_header(self, header: RunHeader) -> None:
        """What was purged from the command stays purged, though a later run, or one that is going, repeats it."""
        with os_errors.translated(f"read {self._medium.root}"), suppress(Unusable, BadInput):
            stored = Node(jsontext.parse(self._medium.read(f"{layout.RUNS}/{header.id}.json", MIB) or b"{}"))
            purged = {place for place, word in enumerate(stored["command"]) if word.text == PURGED}
            is_barred = tombstones.read(self._medium).bars_argument
            words = [
                PURGED if place in purged or is_barred(word) else word for place, word in enumerate(header.command)
            ]
            header = replace(header, command=words)
        self._write(f"{header.id}.json", _as_lines([header.to_stored_json()]))

    def append(self, run_id: str, calls: Sequence[RunCall]) -> None:
        self._add(run_id, ".jsonl", [call.to_json() for call in calls])
        self._add(run_id, layout.RUN_REQUESTS, _requests(self._less_purged(calls)))
        self.save_causes(run_id, calls)

    def keep_open(self, run_id: str) -> None:
        self._kept_open[f"{run_id}.jsonl"] = None

    def close(self) -> None:
        while self._kept_open:
            if file := self._kept_open.popitem()[1]:
                file.close()

    def save_causes(self, run_id: str, calls: Sequence[RunCall]) -> None:
        self._add(run_id, layout.RUN_CAUSES, list(_causes(self._less_purged(calls))))

    def _less_purged(self, calls: Sequence[RunCall]) -> Sequence[RunCall]:
        """The calls that hold text, less that of a purged key."""
        if not (with_text := [call for call in calls if call.request or call.cause]):
            return ()
        with os_errors.translated(f"read {self._medium.root}"):
            is_purged = tombstones.read(self._medium).bars_request
        less = (without_quotes(call) if is_purged(call.key) or is_purged(call.nearest) else call for call in with_text)
        return [replace(call, request=None) if is_purged(call.key) else call for call in less]

    def finish(self, record: RunRecord) -> None:
        """Write the calls anew, in order and with their costs, as one file."""
        run_id = record.header.id
        self._write(f"{run_id}.jsonl", _as_lines(call.to_json() for call in record.calls))
        parts = [name for name in self.files(run_id) if holds_calls(name) and name.count(".") == 2]
        self._medium.delete(parts, layout.RUNS)
        self.save_header(record.header)

    def files(self, run_id: str | None = None) -> dict[str, Info]:
        """The files of one record, or of all, by name."""
        with os_errors.translated(f"read the runs of {self._medium.root}"):
            found = self._medium.files(layout.RUNS, f"{run_id}." if run_id else "")
        return {name: info for name, info in found.items() if layout.is_record_file(name)}

    def files_by_run(self) -> dict[str, dict[str, Info]]:
        by_run: dict[str, dict[str, Info]] = {}
        for name, info in self.files().items():
            by_run.setdefault(name.partition(".")[0], {})[name] = info
        return by_run

    def _header(self, run_id: str, own_files: dict[str, Info]) -> RunHeader | None:
        if (info := own_files.get(f"{run_id}.json")) is None:
            return None
        if (header := _headers.get(version := (self._medium.root, run_id, info.stamp))) is None:
            with os_errors.translated(f"read the runs of {self._medium.root}"), suppress(Unusable, BadInput):
                data = self._medium.read(f"{layout.RUNS}/{run_id}.json", MIB)
                _headers.put(version, header := RunHeader.from_json(run_id, jsontext.parse(data or b"")), 4 * info.size)
        if header and header.source == "proxy":
            # Such a run has no heartbeat.
            last_call = max((each.modified for name, each in own_files.items() if holds_calls(name)), default=0)
            return replace(header, updated=max(header.updated, min(last_call, time.time())))
        return header

    def _add(self, run_id: str, kind: str, values: Sequence[object]) -> None:
        if values and self.is_on_disk:
            self._refuse_if_frozen()
            with os_errors.translated(f"record the run in {self._medium.root}"):
                self._append(f"{run_id}{kind}", b"".join(_as_lines(values)))
        elif values:
            self._write(f"{run_id}.{time.time_ns():x}{os.urandom(3).hex()}{kind}", _as_lines(values))

    def _append(self, name: str, data: bytes) -> None:
        file = self._kept_open.get(name) or self._medium.open_to_append(f"{layout.RUNS}/{name}")
        try:
            while data:
                data = data[file.write(data) :]
        finally:
            if name in self._kept_open:
                self._kept_open[name] = file
            else:
                file.close()

    def _write(self, name: str, chunks: Iterable[bytes]) -> None:
        self._refuse_if_frozen()
        with (
            os_errors.translated(f"record the run in {self._medium.root}"),
            self._medium.staged(f"{layout.RUNS}/{name}", chunks, sync=False) as staged,
        ):
            staged.replace()

    def _refuse_if_frozen(self) -> None:
        with os_errors.translated(f"read {self._medium.root}"):
            if self._medium.info(layout.CHECKSUMS):
                raise Frozen("The cache is frozen, and its digest covers the records of its runs.")


def parse_call(line: bytes) -> RunCall | None:
    with suppress(BadInput):
        call = RunCall.from_json(jsontext.parse(line))
        return replace(call, request=None, cause=None) if call.request or call.cause else call
    return None


def holds_calls(name: str) -> bool:
    return name.endswith(".jsonl") and not name.endswith(layout.RUN_TEXT)


def record_files(record: RunRecord, *, requests: bool) -> dict[str, list[bytes]]:
    """The files of a record, by their paths in a cache. Its causes quote nothing, since that may be another run's."""
    stem, asked = f"{layout.RUNS}/{record.header.id}", _requests(record.calls) if requests else []
    made = {f"{stem}.json": list(_as_lines([record.header.for_elsewhere().to_stored_json()]))}
    made[f"{stem}.jsonl"] = list(_as_lines(call.to_json() for call in record.calls))
    told = list(_causes(map(without_quotes, record.calls)))
    apart = {layout.RUN_REQUESTS: asked, layout.RUN_CAUSES: told}
    return made | {stem + kind: list(_as_lines(lines)) for kind, lines in apart.items() if lines}


def _requests(calls: Iterable[RunCall]) -> list[dict[str, Any]]:
    kept = {call.key: call.request for call in calls if call.request}
    return [{"key": key, "request": wire.request_to_json(request)} for key, request in kept.items()]


def _causes(calls: Iterable[RunCall]) -> Iterator[dict[str, Any]]:
    """Many misses differ in the same long text, so only the first of them spells that out."""
    written = set()
    for call in calls:
        if call.cause:
            cause = {name: value for name, value in call.cause.items() if name != "differences"}
            line = {"time": iso_time(call.time), "cause": cause}
            if differences := call.cause.get("differences"):
                line["id"] = name = hashlib.sha256(json.dumps(differences).encode()).hexdigest()[:16]
                line |= {} if name in written else {"differences": differences}
                written.add(name)
            yield line


def _as_lines(values: Iterable[object]) -> Iterator[bytes]:
    return (json.dumps(value, separators=(",", ":")).encode() + b"\n" for value in values)


def _parsed(lines: Iterable[bytes]) -> Iterator[Node]:
    for line in lines:
        with suppress(BadInput):
            yield Node(jsontext.parse(line))


_headers: BoundedMemo[object, RunHeader] = BoundedMemo(16 * MIB)
_by_key: BoundedMemo[object, dict[str, list[bytes]]] = BoundedMemo(64 * MIB)
