"""Finds the request that submitted a job. A run counts the job's result as the call, but that was what missed."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from cacheapp import providers
from cacheapp.core.errors import BadInput
from cacheapp.core.reply import Entry, KeptRequest
from cacheapp.providers import companions
from cacheapp.runs.outline import texts
from cacheapp.runs.record import COMPANION, MAX_NAME, RunCall, RunRecord
from cacheapp.runs.replies import reply_of
from cacheapp.stores.base import Store


class Submissions:
    def __init__(self, store: Store, record: RunRecord) -> None:
        self._store, self._record = store, record

    def behind(self, result: str) -> tuple[RunCall, Entry] | None:
        """The call that submitted the job, or else uploaded its input, if this run made that anew.

        `result` is the id of the job, or of its file of results.
        """
        makers, jobs = self._index
        job = self._with_entry(makers.get(jobs.get(result, result)))
        if not (job and job[1].request):
            return job
        uploads = (makers[name] for name in _ids_in(job[1].request) if name in makers)
        return self._with_entry(next(uploads, None)) or job

    @cached_property
    def _index(self) -> tuple[dict[str, RunCall], dict[str, str]]:
        """By id, the call that made each new file or job. And by the id of each file that a job names, that job's."""
        makers: dict[str, RunCall] = {}
        jobs: dict[str, str] = {}
        for call in (each for each in self._record.calls if each.outcome == COMPANION):
            if not (found := self._with_entry(call)) or (found[1].created or 0) < call.time:
                continue
            reply = found[1].reply
            if reply.raw and (name := companions.bare_id(reply.response_id)):
                if reply.raw.api != companions.STATE.name:
                    makers.setdefault(name, call)
                with suppress(BadInput):
                    named = (each for each in texts(providers.plain_body(reply.raw).value) if len(each) <= MAX_NAME)
                    jobs |= dict.fromkeys(map(companions.bare_id, named), name)
        return makers, jobs

    def _with_entry(self, call: RunCall | None) -> tuple[RunCall, Entry] | None:
        held = call and reply_of(self._store, call)
        return (call, held.entry) if call and held else None


def _ids_in(request: KeptRequest) -> Iterator[str]:
    return map(companions.bare_id, texts(request.fields()))
