"""A cache's entries as JSON Lines, CSV or a zip, produced piece by piece."""

import csv
import hashlib
import io
import json
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cacheapp.audit import inspection, rules
from cacheapp.audit.drift import FrozenList
from cacheapp.core import jsontext, prompts, wire
from cacheapp.core.errors import BadInput, Unusable
from cacheapp.core.limits import MIB
from cacheapp.core.reply import Entry
from cacheapp.formats import harnessr, layout
from cacheapp.formats.records import Record
from cacheapp.runs.log.on_medium import record_files
from cacheapp.stores.base import Store
from cacheapp.stores.reader import Reader
from cacheapp.transfer.selected import Selected
from cacheapp.transfer.zipstream import ZipStream


@dataclass(slots=True)
class ExportResult:
    """Filled in as an export goes."""

    written: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    """The entries that cannot be decoded, by code."""
    unread: list[str] = field(default_factory=list)
    """Files that may hold more entries."""
    digest: str | None = None
    """Of a zip."""


class _File(NamedTuple):
    entry: Entry
    data: bytes
    dangers: list[str]
    """The findings that only the file shows, which its JSON would otherwise lose."""


_Files = Iterable[_File]

_COLUMNS = "key legacy created ok model finish_reason input_tokens output_tokens stored_by text tool_calls prompt"
_LATER_COLUMNS = "reasoning parameters findings"
_READ_AS_NUMBER = re.compile(r"(?i)\s*(?:[\d(.$][\d\s.,:/%()e-]*|true|false)\s*").fullmatch
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


@dataclass(frozen=True, slots=True)
class ExportFormat:
    content_type: str
    write: Callable[[_Files, Selected, ExportResult], Iterator[bytes]]


def export(cache: Store, what: Selected, format: str, outcome: ExportResult) -> Iterator[bytes]:
    """Produce an export piece by piece. What it must refuse is refused now, before the first piece."""
    cache.require_present()
    if format == "zip" and not cache.format.is_native:
        raise BadInput(f"A zip holds harnessr's files, and this is a {cache.format.title} cache. Use jsonl or csv.")
    if format == "zip" and cache.frozen and _has_drifted(cache):
        raise BadInput(
            f"{cache.name} has changed since it was frozen, and a zip's fresh checksums would hide that. "
            "Read its audit. If the changes are yours, unfreeze it and freeze it again.",
            "changed",
        )
    return EXPORT_FORMATS[format].write(_decoded(cache, what, outcome), what, outcome)


def digest(cache: Store, what: Selected) -> str:
    """The digest that a zip of these contents has."""
    lines: list[bytes] = sorted(map(_checksum_line, _decoded(cache, what, ExportResult())), key=_path)
    return hashlib.sha256(b"".join(lines)).hexdigest()


def _has_drifted(cache: Store) -> bool:
    with cache.reader() as reader:
        return reader.digest() != cache.frozen_digest()


def _decoded(cache: Store, what: Selected, outcome: ExportResult) -> _Files:
    frozen, shard, listed = FrozenList(cache) if cache.format.is_native else None, "", {}
    with cache.reader() as reader:
        for record, is_own in _records(cache, reader, what):
            try:
                reading = inspection.read(record)
            except Unusable as error:
                outcome.left_out[error.code] += 1
                continue
            dangers = [code for code, _ in rules.check_claims(reading) if code != "legacy-key"]
            if frozen and frozen.usable and is_own:
                if shard != record.key[:2]:
                    listed = frozen.take(shard := record.key[:2])
                dangers += ["drift"] * (listed.get(record.key) != record.sha256)
            entry = what.as_sent(reading.entry)
            if entry is not reading.entry and dangers and cache.format.is_native:
                # Written anew, it would look sound.
                outcome.left_out[dangers[0]] += 1
                continue
            is_same = entry is reading.entry or not cache.format.is_native
            outcome.written += 1
            yield _File(entry, record.data or b"" if is_same else harnessr.encode(entry), dangers)
        outcome.unread = inspection.gaps(reader)
        if outcome.unread and what.keys is None and not reader.count():
            raise BadInput(f"There is nothing to export: {outcome.unread[0]}")


def _records(cache: Store, reader: Reader, what: Selected) -> Iterator[tuple[Record, bool]]:
    """Each record, and whether it is the cache's own. A run may have been served from the fallback."""
    if what.keys is None:
        yield from ((record, True) for record in reader.records())
    for key in what.keys or ():
        if record := reader.find(key):
            yield record, True
        elif what.run and cache.fallback and (record := cache.fallback.reader().find(key)):
            yield record, False
        elif what.run:
            raise BadInput(f"{cache.name} no longer holds the entry {key}, which the run used.", "changed")


def to_json(file: _File, what: Selected) -> dict[str, Any]:
    """An entry as REST gives it, with what a reader would otherwise have to find in `raw` and `request`."""
    entry, parts = file.entry, file.entry.reply.parts
    line = wire.to_json(entry)
    if line["prompt"] is None:
        line["prompt"] = what.recorded_prompts.get(entry.key)
    more = {
        "tool_calls": [{"name": call.name, "arguments": call.arguments} for call in parts.tool_calls],
        "reasoning": parts.reasoning,
        "parameters": prompts.parameters(line["request"]["body"]) if entry.request else None,
        "findings": file.dangers,
    }
    return line | {name: value for name, value in more.items() if value}


def _json_lines(files: _Files, what: Selected, outcome: ExportResult) -> Iterator[bytes]:
    """In ASCII, so that no reader splits a line at U+2028 and no terminal meets a control character."""
    for file in files:
        yield json.dumps(to_json(file, what)).encode() + b"\n"


def _csv(files: _Files, what: Selected, outcome: ExportResult) -> Iterator[bytes]:
    # Without the byte order mark, Excel reads UTF-8 as the local code page.
    yield b"\xef\xbb\xbf" + _csv_row([*_COLUMNS.split(), *_LATER_COLUMNS.split()])
    for file in files:
        entry, reply, line = file.entry, file.entry.reply, to_json(file, what)
        calls = "\n".join(f"{call.name}({call.arguments})" for call in reply.parts.tool_calls)
        prompt, parameters = (
            each if isinstance(each, str | None) else jsontext.dump(each)
            for each in map(line.get, ("prompt", "parameters"))
        )
        cells = entry.key, reply.model, reply.finish_reason, entry.stored_by, reply.text, calls, prompt
        key, model, finish, *texts = map(_as_text, (*cells, reply.parts.reasoning, parameters, " ".join(file.dangers)))
        facts = [key, entry.legacy, wire.iso_time(entry.created), reply.ok, model, finish]
        yield _csv_row([*facts, reply.usage.input, reply.usage.output, *texts])


def _as_text(text: str | None) -> str | None:
    """A leading apostrophe keeps a spreadsheet from running a cell as a formula, or making a number or date of it."""
    if text and (text.lstrip().startswith(_FORMULA_STARTS) or text[0] in "\t\r" or _READ_AS_NUMBER(text)):
        return f"'{text}"
    return text


def _csv_row(cells: Iterable[object]) -> bytes:
    # Every cell is quoted, so that a spreadsheet which splits at semicolons cannot start one in mid-text.
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(cells)
    return line.getvalue().encode("utf-8", "backslashreplace")


def _zip(files: _Files, what: Selected, outcome: ExportResult) -> Iterator[bytes]:
    """The files as they are, their SHA256SUMS and the records of runs: unpacked, that is a frozen cache."""
    with tempfile.SpooledTemporaryFile(8 * MIB) as listing, closing(ZipStream()) as archive:
        for file in files:
            listing.write(_checksum_line(file))
            yield from archive.add(layout.relative_path(file.entry.key), [file.data], compress=False)
        listing.seek(0)
        if what.new_keys:
            lines = sorted(listing, key=_path)
            listing.seek(0)
            listing.writelines(lines)
            listing.seek(0)
        outcome.digest = hashlib.file_digest(listing, "sha256").hexdigest()
        listing.seek(0)
        yield from archive.add(layout.CHECKSUMS, iter(lambda: listing.read(MIB), b""), compress=True)
        for record in what.records:
            for path, chunks in record_files(record, requests=what.prompts).items():
                yield from archive.add(path, chunks, compress=True)
        yield from archive.finish()


def _checksum_line(file: _File) -> bytes:
    return layout.checksum_line(layout.relative_path(file.entry.key), hashlib.sha256(file.data).hexdigest())


def _path(checksum_line: bytes) -> bytes:
    return checksum_line[66:]


EXPORT_FORMATS = {
    "jsonl": ExportFormat("application/jsonl", _json_lines),
    "csv": ExportFormat("text/csv; charset=utf-8", _csv),
    "zip": ExportFormat("application/zip", _zip),
}
