"""One request from look-up to store: what goes to the caller, and when the reply is stored."""

import re
import threading
from enum import Enum, auto
from functools import partial

from cacheapp.core.errors import OverBudget
from cacheapp.core.limits import MAX_BYTES
from cacheapp.core.lookup import CacheEvent, Outcome
from cacheapp.gateway import budgets, messages
from cacheapp.gateway.budgets import Bill
from cacheapp.gateway.claims import NO_CLAIM, Claim
from cacheapp.gateway.lookup import CacheLookup
from cacheapp.gateway.messages import Answer, Head
from cacheapp.gateway.upstream import UpstreamCall
from cacheapp.providers import eventstream, streams
from cacheapp.providers.base import Role
from cacheapp.providers.requests import ModelRequest

Piece = Head | bytes | None
"""What a caller receives, in order: the head, the body's chunks, and None at the end."""
_LONGEST_MARKER, _LONGEST_ENDING = 40, 16 * 1024
_FINISH_REASON = re.compile(rb'"(?:finish_reason|stop_reason|stopReason)": ?"\w')


class ExchangeState(Enum):
    NEW = auto()
    """Nothing has gone to the caller."""
    RECORDING = auto()
    """A stream is passed on, and gathered until its end."""
    STORED = auto()
    """The stream was stored at its end marker. If more bytes follow, it is stored again with them."""
    PASSING = auto()
    """Nothing more will be stored. The rest, if any, is only passed on."""


class UpstreamExchange:
    _reads_past_finish = False
    """Whether a stream's finish reason waits for its end, since a program may leave as soon as it has that."""

    def __init__(self, lookup: CacheLookup, upstream: UpstreamCall, claim: Claim) -> None:
        self.claim = claim
        self.lookup, self.request, self.upstream = lookup, lookup.request, upstream
        self.state = ExchangeState.NEW
        self._head: Head
        self._body = bytearray()
        self._stored_length: int | None = None
        self._failure: Exception | None = None
        budget, call = self.request.budget, self.request.call
        self._bill = Bill(budget, call) if budget and _may_cost(call) else None
        self._is_sent = self._is_unsettled = self._is_plain = False
        self._settling = threading.Lock()

    async def advance(self) -> list[Piece]:
        """Produce the next pieces. Nothing is read from the upstream before a caller wants it."""
        if self.state is ExchangeState.PASSING:
            return [await self._pass_on()]
        self.claim.note_progress(is_reading=True)
        pieces = await (self._begin() if self.state is ExchangeState.NEW else self._record())
        self.claim.note_progress(is_reading=False)
        if self.state is not ExchangeState.RECORDING:
            self.claim.release()
        if self.state is ExchangeState.STORED or pieces[-1:] == [None] or self.lookup.reply:
            await self._settle()
        return pieces

    def start_over(self) -> None:
        """Take back an answer that has not gone to the caller."""
        self.state = ExchangeState.NEW

    async def abandon(self, error: Exception | None = None) -> None:
        """End the call, because the upstream failed with this error, or else because its callers have left."""
        self._decline("upstream-failed" if error else "left-early")
        self.claim.release()
        try:
            await self._settle(error)
        finally:
            await self.upstream.close()

    async def _pass_on(self) -> bytes | None:
        """What is not stored is still gathered, since its end says what it cost."""
        if (chunk := await self.upstream.read()) is None:
            await self._settle()
        elif self._is_unsettled and len(self._body) <= MAX_BYTES:
            self._body += chunk
        return chunk

    async def _settle(self, error: Exception | None = None) -> None:
        """Count what the call cost. If this is cancelled before its thread starts, `abandon` comes and does it."""
        if self._is_unsettled and (self._bill or not self.lookup.reply):
            await self.upstream.run_blocking(partial(self._settle_once, error))
        else:
            self._settle_once(error)

    def _settle_once(self, error: Exception | None) -> None:
        with self._settling:
            if not self._is_unsettled:
                return
            self._is_unsettled = False
        reply, is_billed = None, self._is_sent and budgets.is_billed(self.lookup.status, error)
        try:
            reply = self.lookup.count_payment(self._head, self._body) if is_billed and self.lookup.status else None
        finally:
            if self._bill:
                self._bill.close(reply, is_billed=is_billed)

    async def _begin(self) -> list[Piece]:
        return await self._look_up() or await self._forward()

    async def _look_up(self) -> list[Piece] | None:
        lookup, event = self.lookup, None
        if self.claim is not NO_CLAIM and not (event := await self.upstream.run_blocking(lookup.peek)).entry:
            await self.claim.take(self.upstream)
            event = None
        if lookup.reads and (answer := await self.upstream.run_blocking(partial(lookup.look_up, event))):
            return self._answer(answer)
        return self._answer(await self.upstream.run_blocking(lookup.refuse)) if self.request.offline else None

    async def _forward(self) -> list[Piece]:
        request = self.request
        reason = request.bypass or (None if request.write else "no-store")
        self._is_unsettled = True
        try:
            if self._bill:
                await self._bill.open(self.upstream)
        except OverBudget as error:
            self._decline(error.code)
            self._is_unsettled = False
            return self._answer(messages.refusal(request.api, 402, error.code, str(error)))
        self._is_sent = True
        self._head = head = Head(*await self.upstream.send(), messages.forwarded_status(request, detail=reason))
        self.lookup.status = head.status
        is_stream = streams.is_stream(head.content_type) and not (request.api and request.api.read_whole)
        if head.status == 200 and (is_stream or not request.call or request.call.streams):
            self._start_recording(reason)
            return [head]
        # A plain reply is read to its end first, so that its head can say what became of it.
        while len(self._body) <= MAX_BYTES:
            if (chunk := await self.upstream.read()) is None:
                event = self.lookup.decline(reason) if reason else await self._store()
                await self._settle()
                return self._finish_plain(event)
            self._body += chunk
            if head.status == 200 and self._body.isspace():
                # Blank lines keep a slow call alive, so the caller must get them too.
                self._is_plain = True
                self._start_recording(reason)
                return [head, bytes(self._body)]
        self._decline("too-large")
        return [head._replace(cache_status=messages.forwarded_status(request, detail="too-large")), bytes(self._body)]

    def _start_recording(self, reason: str | None) -> None:
        """From now on the reply is passed on as it comes. With a `reason`, it is not stored."""
        self.state = ExchangeState.RECORDING
        if reason:
            self._decline(reason)

    def _finish_plain(self, event: CacheEvent) -> list[Piece]:
        if event.outcome is Outcome.ALREADY_STORED and event.entry and event.entry.reply.raw:
            # Another process stored first, and every caller gets the winner's reply.
            winner = messages.replay(event.entry)
            return self._answer(Answer(winner.head._replace(cache_status=self._head.cache_status), winner.body))
        status = messages.forwarded_status(self.request, stored=bool(self.lookup.held), detail=event.reason)
        body, self._body = bytes(self._body), bytearray()
        return self._answer(Answer(self._head._replace(cache_status=status), body))

    async def _record(self) -> list[Piece]:
        """Pass on a stream's next chunk. A client may stop at the end marker, so the reply is stored before that."""
        api, start = self.request.api, len(self._body)
        assert api is not None

        def has_come(pattern: re.Pattern[bytes] | None) -> bool:
            is_recording = self.state is ExchangeState.RECORDING and not self._is_plain
            return bool(is_recording and pattern and pattern.search(self._body, max(0, start - _LONGEST_MARKER)))

        is_open = await self._read()
        if self._reads_past_finish and has_come(_FINISH_REASON):
            try:
                while is_open and len(self._body) - start < _LONGEST_ENDING and not has_come(api.end_marker):
                    is_open = await self._read()
            except Exception as error:  # The caller first gets what came before it.
                self._failure = error
        at_marker = has_come(api.end_marker)
        if at_marker and is_open:
            is_open = await self._read_to_event_end()
            if api.ends_at_close and is_open:
                is_open = await self._read() and await self._read_to_event_end()
        pieces: list[Piece] = [bytes(self._body[start:])] if len(self._body) > start else []
        if len(self._body) > MAX_BYTES:
            self._decline("too-large")
            self._body = bytearray()
        elif (not is_open or (at_marker and not api.ends_at_close)) and len(self._body) != self._stored_length:
            event = await self._store()
            self._stored_length = len(self._body)
            is_kept = event.wrote or self.lookup.lost_write_race
            self.state = ExchangeState.STORED if is_kept else ExchangeState.PASSING
        return pieces if is_open else [*pieces, None]

    async def _read(self) -> bool:
        """Add the next chunk to the body. False at its end."""
        if self._failure:
            raise self._failure
        chunk = await self.upstream.read()
        self._body += chunk or b""
        return chunk is not None

    async def _read_to_event_end(self) -> bool:
        kind = self._head.content_type
        while (
            streams.is_stream(kind)
            and streams.media_type(kind) != eventstream.MEDIA_TYPE
            and len(self._body) <= MAX_BYTES
            and not streams.ends_an_event(kind, bytes(self._body[-4:]))
        ):
            if not await self._read():
                return False
        return True

    async def _store(self) -> CacheEvent:
        is_sent = self.state is not ExchangeState.NEW
        return await self.upstream.run_blocking(partial(self.lookup.put, self._head, self._body, is_sent=is_sent))

    def _decline(self, reason: str) -> None:
        if self.state in (ExchangeState.NEW, ExchangeState.RECORDING):
            self.lookup.decline(reason)
        self.state = ExchangeState.PASSING

    def _answer(self, answer: Answer) -> list[Piece]:
        self.state = ExchangeState.PASSING
        return [answer.head, answer.body, None]


def _may_cost(call: ModelRequest | None) -> bool:
    return call is None or call.role in (Role.CALL, Role.JOB)
