"""Sends an export of a registered cache as a download."""

from collections.abc import Iterator

from django.http import StreamingHttpResponse
from django.utils.http import content_disposition_header
from django.utils.text import slugify

from cacheapp.core.errors import BadInput
from cacheapp.runs.record import RunHeader
from cacheapp.server import database
from cacheapp.server.index.filters import Filter
from cacheapp.server.models import RegisteredCache
from cacheapp.server.run_index import IndexedRunLog
from cacheapp.transfer import call_rows, export
from cacheapp.transfer.selected import Selected


def download(cache: RegisteredCache, what: Selected, format: str) -> StreamingHttpResponse:
    name = file_stem(what.run.record.header) if what.run else cache.name
    return _attachment(export.export(cache.store, what, format, export.ExportResult()), name, format)


def download_calls(cache: RegisteredCache, chosen: Filter, format: str, *, prompts: bool) -> StreamingHttpResponse:
    if chosen.params().keys() - {"in"} != {"run"}:
        raise BadInput("`calls` lists the calls of one run, so it takes `run` and no other filter.")
    record = IndexedRunLog(cache).find_record(chosen.run, requests=prompts, complete=True)
    chunks = call_rows.export(cache.store, record, format, prompts=prompts)
    return _attachment(chunks, f"{file_stem(record.header)}-calls", format)


def _attachment(chunks: Iterator[bytes], name: str, format: str) -> StreamingHttpResponse:
    # A download takes as long as its reader likes, and needs only the files.
    database.release_connection()
    return StreamingHttpResponse(
        chunks,
        content_type=export.CONTENT_TYPES[format],
        headers={"Content-Disposition": content_disposition_header(True, f"{name}.{format}")},
    )


def file_stem(header: RunHeader) -> str:
    return slugify(header.name or "") or header.id
