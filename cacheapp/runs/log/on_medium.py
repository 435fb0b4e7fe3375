"""The records of runs as files in `.cacheapp/runs/`.

A record is `ID.json`, the header, with `ID.jsonl`, the calls. The requests that no entry holds are in
`ID.requests.jsonl`. A bucket cannot append, so there each batch is one more file, `ID.PART.jsonl`.
"""

import json
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, starmap
from typing import Any

from cacheapp.core import jsontext, wire
from cacheapp.core.bounded import BoundedMemo
from cacheapp.core.errors import BadInput, Unusable
from cacheapp.core.jsontext import Node
from cacheapp.core.limits import MAX_BYTES, MIB
from cacheapp.formats import layout
from cacheapp.runs.log.base import RunLog
from cacheapp.runs.record import MAX_CALLS, RunCall, RunHeader, RunRecord, Totals
from cacheapp.stores.medium import Info, Medium
from cacheapp.system import files

MAX_RUNS, MAX_RECORD_BYTES = 10_000, 512 * MIB
_REQUESTS = layout.RUN_REQUESTS
_FEW_KEYS = 4
_KEY = re.compile(rb'"key": ?"(\w+)"').search


class FileRunLog(RunLog):
    def __init__(self, medium: Medium) -> None:
        self._medium, self.is_on_disk = medium, medium.is_on_disk

    def headers(self, most: int | None = None) -> list[RunHeader]:
        by_run = self._files_by_run()
        latest = sorted(by_run, key=lambda run_id: max(info.modified for info in by_run[run_id].values()), reverse=True)
        found = (self._summary(run_id, by_run[run_id]) for run_id in latest[: most or MAX_RUNS])
        return sorted(filter(None, found), key=lambda header: header.started, reverse=True)

    def why_incomplete(self) -> str | None:
        count = len(self._files_by_run())
        return f"Of {count:,} records of runs, only the newest {MAX_RUNS:,} are read." if count > MAX_RUNS else None

    def get(self, run_id: str) -> RunHeader | None:
        return self._summary(run_id, self._files(run_id))

    def disk_bytes(self) -> dict[str, int]:
        """What each record takes, by the run's id."""

        def taken(name: str, info: Info) -> int:
            return self._medium.disk_bytes(f"{layout.RUNS}/{name}") if self.is_on_disk else info.size

        return {run_id: sum(starmap(taken, own.items())) for run_id, own in self._files_by_run().items()}

    def delete(self, run_ids: Collection[str]) -> None:
        """Delete records for good. The headers go last, so that what a kill leaves is still listed."""
        names = [name for name in self._files() if name.partition(".")[0] in run_ids]
        with files.translate_os_errors(f"delete runs of {self._medium.root}"):
            self._medium.delete(sorted(names, key=lambda name: name.endswith(".json")), layout.RUNS)

    def header(self, run_id: str) -> RunHeader | None:
        """A header as it is stored. None if it is absent or cannot be read."""
        with files.translate_os_errors(f"read the runs of {self._medium.root}"), suppress(Unusable, BadInput):
            data = self._medium.read(f"{layout.RUNS}/{run_id}.json", MIB)
            return RunHeader.from_json(run_id, jsontext.parse(data or b""))
        return None

    def read(self, header: RunHeader, *, requests: bool = True) -> RunRecord:
        names = sorted(name for name in self._files(header.id) if name.endswith(".jsonl"))
        calls: dict[tuple[float, str, int], RunCall] = {}
        unread = 0
        for value in self._values(filter(_holds_calls, names), has_ended=header.ended is not None):
            try:
                call = replace(RunCall.from_json(value), request=None)
            except BadInput:
                unread += 1
            else:
                calls.setdefault(call.identity, call)
        kept = {}
        for value in self._values(name for name in names if requests and name.endswith(_REQUESTS)):
            with suppress(BadInput):
                kept[Node(value)["key"].text] = wire.request_from_json(Node(value)["request"].mapping)
        whole = (call if call.has_entry else replace(call, request=kept.get(call.key)) for call in calls.values())
        return RunRecord.of(header, whole, unread)

    def calls_with(self, header: RunHeader, keys: Collection[str]) -> list[RunCall]:
        """A run's calls with these keys. Only their lines are parsed."""
        wanted = {key.encode() for key in keys if key}
        if len(wanted) > _FEW_KEYS:
            lines = [line for line in self._call_lines(header) if (key := _KEY(line)) and key[1] in wanted]
        else:
            lines = [line for block in self._blocks(header) for key in wanted for line in _lines_with(block, key)]
        return [call for call in _calls(lines) if call.key in keys]

    def page(self, header: RunHeader, outcome: str, start: int, count: int) -> list[RunCall]:
        """Some of a run's calls, with this outcome if one is given, in the order of its files."""
        mark = f'"{outcome}"'.encode() if outcome else b""
        lines = islice((line for line in self._call_lines(header) if mark in line), start, start + count)
        return [call.priced() for call in _calls(lines) if outcome in ("", call.outcome)]

    def save_header(self, header: RunHeader) -> None:
        self._write(f"{header.id}.json", _lines([header.to_stored_json()]))

    def append(self, run_id: str, calls: Sequence[RunCall]) -> None:
        stem = run_id if self.is_on_disk else f"{run_id}.{time.time_ns():x}{os.urandom(3).hex()}"
        for name, values in ((f"{stem}.jsonl", [call.to_json() for call in calls]), (stem + _REQUESTS, _asked(calls))):
            if values and self.is_on_disk:
                with files.translate_os_errors(f"record the run in {self._medium.root}"):
                    self._medium.append(f"{layout.RUNS}/{name}", b"".join(_lines(values)))
            elif values:
                self._write(name, _lines(values))

    def finish(self, record: RunRecord) -> None:
        """Write the calls anew, in order and with their costs, as one file."""
        run_id = record.header.id
        self._write(f"{run_id}.jsonl", _lines(call.to_json() for call in record.calls))
        parts = [name for name in self._files(run_id) if name.count(".") == 2]
        self._medium.delete([name for name in parts if not name.endswith(_REQUESTS)], layout.RUNS)
        self.save_header(record.header)

    def _summary(self, run_id: str, own_files: dict[str, Info]) -> RunHeader | None:
        """A header with its totals. Those of a run that has not ended are added up from its calls."""
        version = (self._medium.root, *((name, info.stamp) for name, info in sorted(own_files.items())))
        if not (header := _summaries.get(version)) and (header := self.header(run_id)):
            if header.ended is None:
                header = self._so_far(header, own_files)
            _summaries.put(version, header, 4 * own_files.get(f"{run_id}.json", Info(MIB, 0, 0)).size)
        return header

    def _so_far(self, header: RunHeader, own_files: dict[str, Info]) -> RunHeader:
        """Add up a run that has not ended. Only the lines that are new since the last time are read."""
        name = self._medium.root, header.id, header.started
        read, totals, last = _tallies.get(name) or (0, Totals(), 0.0)
        if not self.is_on_disk or sum(info.size for each, info in own_files.items() if _holds_calls(each)) < read:
            read, totals, last = 0, Totals(), 0.0
        for block in self._blocks(header, skip=read):
            whole = block[: block.rfind(b"\n") + 1]
            calls = [call.priced() for call in _calls(whole.splitlines())]
            read, totals = read + len(whole), totals.plus(Totals.of(calls))
            last = max([last, *(call.time + call.seconds for call in calls)])
        _tallies.put(name, (read, totals, last), 0)
        return replace(header, totals=totals, updated=max(header.updated, min(last, time.time())))

    def _call_lines(self, header: RunHeader) -> Iterator[bytes]:
        return (line for block in self._blocks(header) for line in block.splitlines())

    def _blocks(self, header: RunHeader, skip: int = 0) -> Iterator[bytes]:
        """The text of a run's calls, in pieces of whole lines, as far as it can be read."""
        budget = MAX_RECORD_BYTES
        for name in sorted(filter(_holds_calls, self._files(header.id))):
            with files.translate_os_errors(f"read the runs of {self._medium.root}"), suppress(Unusable):
                if file := self._medium.open(f"{layout.RUNS}/{name}", budget):
                    with file:
                        if skip:
                            skip -= file.seek(min(skip, file.seek(0, os.SEEK_END)))
                        while block := file.read(MIB) + file.readline(MIB):
                            budget -= len(block)
                            yield block

    def _files(self, run_id: str | None = None) -> dict[str, Info]:
        with files.translate_os_errors(f"read the runs of {self._medium.root}"):
            found = self._medium.files(layout.RUNS, f"{run_id}." if run_id else "")
        return {name: info for name, info in found.items() if ".tmp-" not in name}

    def _files_by_run(self) -> dict[str, dict[str, Info]]:
        by_run: dict[str, dict[str, Info]] = {}
        for name, info in self._files().items():
            by_run.setdefault(name.partition(".")[0], {})[name] = info
        return by_run

    def _values(self, names: Iterable[str], *, has_ended: bool = True) -> Iterator[Any]:
        """Each line's JSON. None stands for a line, or for the rest of a record, that cannot be read.

        Until a run has ended, its last line may be half written, which is no damage.
        """
        lines, budget = 0, MAX_RECORD_BYTES
        for name in names:
            try:
                with files.translate_os_errors(f"read the runs of {self._medium.root}"):
                    if file := self._medium.open(f"{layout.RUNS}/{name}", budget):
                        with file:
                            while line := file.readline(MAX_BYTES):
                                lines, budget = lines + 1, budget - len(line)
                                if lines > MAX_CALLS:
                                    yield None
                                    return
                                if (value := _parsed(line)) is not None or has_ended or line.endswith(b"\n"):
                                    yield value
            except Unusable:
                yield None

    def _write(self, name: str, chunks: Iterable[bytes]) -> None:
        with (
            files.translate_os_errors(f"record the run in {self._medium.root}"),
            self._medium.staged(f"{layout.RUNS}/{name}", chunks, sync=False) as staged,
        ):
            staged.replace()


def record_files(record: RunRecord, *, requests: bool) -> dict[str, Iterable[bytes]]:
    """The files of a record, by their paths in a cache."""
    stem, asked = f"{layout.RUNS}/{record.header.id}", _asked(record.calls) if requests else []
    made: dict[str, Iterable[bytes]] = {f"{stem}.json": _lines([record.header.to_stored_json()])}
    made[f"{stem}.jsonl"] = _lines(call.to_json() for call in record.calls)
    return made | ({stem + _REQUESTS: _lines(asked)} if asked else {})


def _asked(calls: Iterable[RunCall]) -> list[dict[str, Any]]:
    kept = {call.key: call.request for call in calls if call.request and not call.has_entry}
    return [{"key": key, "request": wire.request_to_json(request)} for key, request in kept.items()]


def _lines(values: Iterable[object]) -> Iterator[bytes]:
    return (json.dumps(value, separators=(",", ":")).encode() + b"\n" for value in values)


def _holds_calls(name: str) -> bool:
    return name.endswith(".jsonl") and not name.endswith(_REQUESTS)


def _lines_with(block: bytes, text: bytes) -> Iterator[bytes]:
    end = 0
    while (at := block.find(text, end)) >= 0:
        end = block.find(b"\n", at) + 1 or len(block)
        yield block[block.rfind(b"\n", 0, at) + 1 : end]


def _calls(lines: Iterable[bytes]) -> Iterator[RunCall]:
    for line in islice(lines, MAX_CALLS):
        with suppress(BadInput):
            yield replace(RunCall.from_json(jsontext.parse(line)), request=None)


def _parsed(line: bytes) -> Any:
    with suppress(BadInput):
        return jsontext.parse(line)
    return None


_summaries: BoundedMemo[object, RunHeader] = BoundedMemo(16 * MIB)
_tallies: BoundedMemo[object, tuple[int, Totals, float]] = BoundedMemo(4 * MIB)
