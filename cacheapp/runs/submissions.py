"""Finds the request that submitted a job. A run counts the job's result as the call, and that request asks nothing."""

from contextlib import suppress
from functools import cached_property
from typing import NamedTuple
from urllib.parse import urlsplit

from cacheapp import providers
from cacheapp.core.errors import BadInput
from cacheapp.core.reply import Entry, KeptRequest
from cacheapp.providers import companions
from cacheapp.runs.outline import texts
from cacheapp.runs.record import COMPANION, MAX_NAME, RunCall, RunRecord
from cacheapp.runs.replies import reply_of
from cacheapp.stores.base import Store


class Submission(NamedTuple):
    call: RunCall
    entry: Entry

    @property
    def is_new(self) -> bool:
        return (self.entry.created or 0) >= self.call.time


def result_fetched_by(request: KeptRequest | None) -> str | None:
    """The id of the job, or of the file of results, that a request fetches."""
    with suppress(ValueError):
        if request and '"GET"' in request.body and request.fields() == {"method": "GET"}:
            return companions.result_id(urlsplit(request.url).path)
    return None


class Submissions:
    """It reads the run's uploads and jobs when it first meets a result."""

    def __init__(self, store: Store, record: RunRecord) -> None:
        self._store, self._record = store, record

    def of(self, fetch: KeptRequest | None) -> Submission | None:
        """What submitted the job whose result this request fetches. None for any other request."""
        if not (result := result_fetched_by(fetch)):
            return None
        makers, jobs = self._index
        return self._load(makers.get(jobs.get(result, result)))

    def first_new(self, fetch: KeptRequest) -> Submission | None:
        """The job's upload, or else its submission, if this run made that anew."""
        if not ((job := self.of(fetch)) and job.is_new):
            return None
        named = map(companions.bare_id, texts(job.entry.request.fields() if job.entry.request else None))
        uploads = (self._load(self._index[0].get(name)) for name in named)
        return next((each for each in uploads if each and each.is_new), job)

    def asked_by(self, call: RunCall) -> KeptRequest | None:
        """A call's request. For a job's result, it is the one that submitted the job."""
        held = None if call.request else reply_of(self._store, call)
        job = self.of(request := held.entry.request if held else call.request)
        return job.entry.request if job else request

    @cached_property
    def _index(self) -> tuple[dict[str, RunCall], dict[str, str]]:
        """By id, the call that made each file or job. And by the id of each file that a job names, that job's."""
        makers: dict[str, RunCall] = {}
        jobs: dict[str, str] = {}
        for found in filter(None, (self._load(each) for each in self._record.calls if each.outcome == COMPANION)):
            reply = found.entry.reply
            if reply.raw and (name := companions.bare_id(reply.response_id)):
                if reply.raw.api != companions.STATE.name:
                    makers.setdefault(name, found.call)
                with suppress(BadInput):
                    named = (each for each in texts(providers.plain_body(reply.raw).value) if len(each) <= MAX_NAME)
                    jobs |= dict.fromkeys(map(companions.bare_id, named), name)
        return makers, jobs

    def _load(self, call: RunCall | None) -> Submission | None:
        held = call and reply_of(self._store, call)
        return Submission(call, held.entry) if call and held else None
