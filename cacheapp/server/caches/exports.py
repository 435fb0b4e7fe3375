"""Chooses what an export of a registered cache holds, and sends it."""

from collections.abc import Sequence

from django.http import StreamingHttpResponse
from django.utils.http import content_disposition_header
from django.utils.text import slugify

from cacheapp.runs.record import RunHeader
from cacheapp.server import database, run_records
from cacheapp.server.auth.access import Actor
from cacheapp.server.caches.changes import Changes
from cacheapp.server.index.filters import Filter
from cacheapp.server.models import RegisteredCache
from cacheapp.server.recordings import steps
from cacheapp.transfer import export
from cacheapp.transfer.selected import Selected


def choose(
    actor: Actor, cache: RegisteredCache, chosen: Filter, ticked: Sequence[str] = (), *, prompts: bool = True
) -> Selected:
    """The ticked entries, or else those that the filter matches, with the prompts that recordings give them."""
    cache.store.require_present()
    record = run_records.read(cache, chosen.run, requests=prompts) if chosen.run else None
    if ticked or chosen.params().keys() - {"in", "run"}:
        what = Selected(ticked or Changes(actor, cache).matching(chosen), prompts=prompts)
    else:
        what = (
            Selected.of_run(cache.store, record, prompts=prompts)
            if record
            else Selected.of_cache(cache.store, prompts=prompts)
        )
    if prompts:
        holds = cache.store.reader().holds if steps.attached(cache).exists() else bool
        for row in steps.attached(cache):
            key = row.matched_key or next(filter(holds, filter(None, (row.key, row.legacy_key))), "")
            what.recorded_prompts.setdefault(key, steps.from_row(row).prompt)
    return what


def download(cache: RegisteredCache, what: Selected, format: str) -> StreamingHttpResponse:
    name = file_stem(what.run.header) if what.run else cache.name
    chunks = export.export(cache.store, what, format, export.ExportResult())
    # A download takes as long as its reader likes, and needs only the files.
    database.release_connection()
    return StreamingHttpResponse(
        chunks,
        content_type=export.EXPORT_FORMATS[format].content_type,
        headers={"Content-Disposition": content_disposition_header(True, f"{name}.{format}")},
    )


def file_stem(header: RunHeader) -> str:
    return slugify(header.name or "") or header.id
