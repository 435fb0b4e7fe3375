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

from cacheapp.audit.inspection import decode, gaps
from cacheapp.core import jsontext, wire
from cacheapp.core.errors import BadInput, Unusable
from cacheapp.core.limits import MIB
from cacheapp.core.reply import Entry
from cacheapp.formats import layout
from cacheapp.stores.base import Store
from cacheapp.transfer.zipstream import ZipStream


@dataclass(slots=True)
class LeftOut:
    """Filled in as an export goes: the entries that cannot be decoded, by code, and files that hold more."""

    entries: Counter[str] = field(default_factory=Counter)
    unread: list[str] = field(default_factory=list)


_Files = Iterable[tuple[Entry, bytes]]

_COLUMNS = "key legacy created ok model finish_reason input_tokens output_tokens stored_by text tool_calls prompt"
_READ_AS_NUMBER = re.compile(r"(?i)\s*(?:[\d(.$][\d\s.,:/%()e-]*|true|false)\s*").fullmatch
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


@dataclass(frozen=True, slots=True)
class ExportFormat:
    content_type: str
    write: Callable[[_Files], Iterator[bytes]]


def export(cache: Store, keys: Iterable[str] | None, format: str, left_out: LeftOut) -> Iterator[bytes]:
    """Produce the export of `keys`, which must be sorted, or of every entry."""
    cache.require_present()
    if format == "zip" and not cache.format.is_native:
        raise BadInput(f"A zip holds harnessr's files, and this is a {cache.format.title} cache. Use jsonl or csv.")
    return EXPORT_FORMATS[format].write(_decoded(cache, keys, left_out))


def _decoded(cache: Store, keys: Iterable[str] | None, left_out: LeftOut) -> _Files:
    with cache.reader() as reader:
        for record in reader.records(keys):
            try:
                yield decode(record), record.data or b""
            except Unusable as error:
                left_out.entries[error.code] += 1
        left_out.unread = gaps(reader)
        if left_out.unread and keys is None and not reader.count():
            raise BadInput(f"There is nothing to export: {left_out.unread[0]}")


def _json_lines(entries: _Files) -> Iterator[bytes]:
    """In ASCII, so that no reader splits a line at U+2028 and no terminal meets a control character."""
    for entry, _ in entries:
        yield json.dumps(wire.to_json(entry)).encode() + b"\n"


def _csv(entries: _Files) -> Iterator[bytes]:
    # Without the byte order mark, Excel reads UTF-8 as the local code page.
    yield b"\xef\xbb\xbf" + _csv_row(_COLUMNS.split())
    for entry, _ in entries:
        reply = entry.reply
        calls = "\n".join(f"{call.name}({call.arguments})" for call in reply.parts.tool_calls)
        prompt = entry.prompt if isinstance(entry.prompt, str | None) else jsontext.dump(entry.prompt)
        key, model, finish, writer, *texts = map(
            _as_text, (entry.key, reply.model, reply.finish_reason, entry.stored_by, reply.text, calls, prompt)
        )
        facts = [key, entry.legacy, wire.iso_time(entry.created), reply.ok, model, finish]
        yield _csv_row([*facts, reply.usage.input, reply.usage.output, writer, *texts])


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


def _zip(entries: _Files) -> Iterator[bytes]:
    """The files as they are, and their SHA256SUMS: unpacked, that is a frozen cache."""
    with tempfile.SpooledTemporaryFile(8 * MIB) as listing, closing(ZipStream()) as archive:
        for entry, data in entries:
            path = layout.relative_path(entry.key)
            listing.write(layout.checksum_line(path, hashlib.sha256(data).hexdigest()))
            yield from archive.add(path, [data], compress=False)
        listing.seek(0)
        yield from archive.add(layout.CHECKSUMS, iter(lambda: listing.read(MIB), b""), compress=True)
        yield from archive.finish()


EXPORT_FORMATS = {
    "jsonl": ExportFormat("application/jsonl", _json_lines),
    "csv": ExportFormat("text/csv; charset=utf-8", _csv),
    "zip": ExportFormat("application/zip", _zip),
}
