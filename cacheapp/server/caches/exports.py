"""Chooses what an export of a registered cache holds."""

from collections.abc import Sequence

from django.utils.text import slugify

from cacheapp.runs.record import RunHeader
from cacheapp.server.auth.access import Actor
from cacheapp.server.caches.changes import Changes
from cacheapp.server.index.filters import Filter
from cacheapp.server.models import RegisteredCache
from cacheapp.server.recordings import records, steps
from cacheapp.transfer.selected import Selected


def choose(
    actor: Actor, cache: RegisteredCache, chosen: Filter, ticked: Sequence[str] = (), *, prompts: bool = True
) -> Selected:
    """The ticked entries, or else those that the filter matches, with the prompts that recordings give them."""
    cache.store.require_present()
    record = records.read(cache, chosen.run, requests=prompts) if chosen.run else None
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


def file_stem(header: RunHeader) -> str:
    return slugify(header.name or "") or header.id
