"""The records of runs in a server's cache, over REST."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any
from urllib.parse import quote

from cacheapp.core import wire
from cacheapp.core.errors import NotFound
from cacheapp.core.jsontext import Node
from cacheapp.core.limits import MAX_BATCH, MIB
from cacheapp.runs.explanation import without_text
from cacheapp.runs.log.base import RunLog
from cacheapp.runs.record import RunCall, RunHeader, RunRecord
from cacheapp.stores.base import RestClient

_REQUEST_BYTES = 4 * MIB


class ServerRunLog(RunLog):
    def __init__(self, server: RestClient) -> None:
        self._server = server

    def headers(self, most: int | None = None) -> list[RunHeader]:
        return [RunHeader.from_json(Node(item)["id"].text, item) for item in islice(self._server.pages("/runs"), most)]

    def get(self, run_id: str) -> RunHeader | None:
        with suppress(NotFound):
            # The route also takes a name.
            if (found := self._server.ask("GET", f"/runs/{quote(run_id)}")).get("id") == run_id:
                return RunHeader.from_json(run_id, found)
        return None

    def read(self, header: RunHeader, *, requests: bool = True) -> RunRecord:
        items = self._server.pages(f"/runs/{header.id}/calls", requests=requests)
        return RunRecord.of(header, map(RunCall.from_json, items))

    def save_header(self, header: RunHeader) -> None:
        self._server.ask("PUT", f"/runs/{quote(header.id)}", header.to_stored_json())

    def append(self, run_id: str, calls: Sequence[RunCall]) -> None:
        for batch in batches_of(calls, requests=self._server.keeps_prompts()):
            self._server.ask("POST", f"/runs/{quote(run_id)}/calls", {"items": batch})


def batches_of(calls: Iterable[RunCall], *, requests: bool) -> Iterator[list[dict[str, Any]]]:
    """Calls as JSON, in batches that each fit one request to a server."""
    batch: list[dict[str, Any]] = []
    size = 0
    for call in calls:
        request = call.request if requests and call.request and len(call.request.body) < _REQUEST_BYTES else None
        batch.append(call.to_json() | ({"request": wire.request_to_json(request)} if request else {}))
        size += len(request.body) if request else 0
        if call.cause:
            # What goes into one request to a server is bounded, and a cause may quote two long prompts.
            cause = call.cause if requests and len(str(call.cause)) < _REQUEST_BYTES else without_text(call.cause)
            batch[-1]["cause"], size = cause, size + len(str(cause))
        if len(batch) >= MAX_BATCH or size > _REQUEST_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
