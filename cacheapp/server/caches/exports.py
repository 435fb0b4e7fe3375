"""Chooses what an export of a registered cache holds, and sends it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from django.http import StreamingHttpResponse
from django.utils.http import content_disposition_header
from django.utils.text import slugify

from cacheapp.core.errors import BadInput
from cacheapp.runs.record import RunHeader
from cacheapp.runs.replies import require_all_current
from cacheapp.server import database, run_records
from cacheapp.server.auth.access import Actor
from cacheapp.server.caches.changes import Changes
from cacheapp.server.index.filters import Filter
from cacheapp.server.models import RegisteredCache
from cacheapp.server.recordings import as_runs
from cacheapp.transfer import call_rows, export
from cacheapp.transfer.selected import Selected


def choose(
    actor: Actor, cache: RegisteredCache, chosen: Filter, ticked: Sequence[str] = (), *, prompts: bool = True
) -> Selected:
    """The ticked entries, or else those that the filter matches, with the prompts that recordings give them."""
    cache.store.require_present()
    if ticked or chosen.params().keys() - {"in", "run"}:
        if chosen.run and not ticked:
            require_all_current(cache.store, run_records.read(cache, chosen.run))
        what = Selected(ticked or Changes(actor, cache).matching(chosen), prompts)
    elif chosen.run:
        record = run_records.read(cache, chosen.run, requests=prompts, complete=True)
        what = Selected.of_run(cache.store, record, prompts=prompts)
    else:
        what = Selected(prompts=prompts)
    return with_recordings(cache, what)


def with_recordings(cache: RegisteredCache, what: Selected) -> Selected:
    """Add the cache's attached recordings, and the prompts that they give its entries."""
    recordings = list(as_runs.records(cache).values())
    calls = (call for record in recordings for call in record.calls if call.key and call.request)
    prompts = {call.key: call_rows.prompt_of(call, None) for call in reversed(list(calls))}
    return replace(what, recordings=recordings, recorded_prompts=prompts)


def download(cache: RegisteredCache, what: Selected, format: str) -> StreamingHttpResponse:
    name = file_stem(what.run.record.header) if what.run else cache.name
    return _attachment(export.export(cache.store, what, format, export.ExportResult()), name, format)


def download_calls(cache: RegisteredCache, chosen: Filter, format: str, *, prompts: bool) -> StreamingHttpResponse:
    if chosen.params().keys() - {"in"} != {"run"}:
        raise BadInput("`calls` lists the calls of one run, so it takes `run` and no other filter.")
    record = run_records.read(cache, chosen.run, requests=prompts, complete=True)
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
