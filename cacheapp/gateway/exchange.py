"""One request from look-up to store: what goes to the caller, and when the reply is stored."""

from enum import Enum, auto
from functools import partial

from cacheapp import providers
from cacheapp.core import jsontext, storing
from cacheapp.core.errors import BadInput, NotStorable
from cacheapp.core.limits import MAX_BYTES
from cacheapp.core.lookup import CacheEvent, Outcome
from cacheapp.core.reply import Entry, Raw, Reply
from cacheapp.gateway import messages
from cacheapp.gateway.messages import Answer, CacheRequest, Head
from cacheapp.gateway.upstream import UpstreamCall
from cacheapp.providers import streams
from cacheapp.providers.base import ERROR, FILTERED
from cacheapp.providers.requests import ModelRequest
from cacheapp.stores.counted import CountedStore

Piece = Head | bytes | None
"""What a caller receives, in order: the head, the body's chunks, and None at the end."""
_LONGEST_MARKER = 40
# Local servers take a dummy key such as "ollama", which a reply may well contain.
_SHORTEST_CREDENTIAL = 20


class ExchangeState(Enum):
    NEW = auto()
    """Nothing has gone to the caller."""
    RECORDING = auto()
    """A stream is passed on, and gathered until its end."""
    STORED = auto()
    """The stream was stored at its end marker. If more bytes follow, it is stored again with them."""
    PASSING = auto()
    """Nothing more will be stored. The rest, if any, is only passed on."""


def peek(store: CountedStore, call: ModelRequest) -> CacheEvent:
    """Look up a call without recording the event. An entry that is bare text cannot be replayed, so it is a miss."""
    event = store.peek(call.key, expect_json=call.expect_json)
    if event.entry and not event.entry.reply.raw:
        return event._replace(outcome=Outcome.MISS, reason="no-body", entry=None)
    return event


class Exchange:
    def __init__(self, request: CacheRequest, store: CountedStore, upstream: UpstreamCall) -> None:
        self.request, self.store, self.upstream = request, store, upstream
        self.state = ExchangeState.NEW
        self.held = False
        """Whether the cache now has a reply to the request."""
        self._head: Head
        self._body = bytearray()
        self._stored_length: int | None = None
        self._overwrite = not request.read

    async def advance(self) -> list[Piece]:
        """Produce the next pieces. Nothing is read from the upstream before a caller wants it."""
        if self.state is ExchangeState.NEW:
            return await self._look_up() or await self._forward()
        if self.state is ExchangeState.PASSING:
            return [await self.upstream.read()]
        return await self._record()

    async def abandon(self, reason: str) -> None:
        self._decline(reason)
        await self.upstream.close()

    async def _look_up(self) -> list[Piece] | None:
        request = self.request
        if request.call and request.read and not request.bypass:
            event = await self.upstream.run_blocking(partial(self._find, request.call))
            if event.entry and event.entry.reply.raw:
                self.held = True
                return self._answer(messages.replay(request.key, event.entry.reply.raw))
            self._overwrite = event.reason == "no-body"
        return self._answer(messages.strict_miss(request)) if request.offline else None

    def _find(self, call: ModelRequest) -> CacheEvent:
        self.store.record(event := peek(self.store, call))
        return event

    async def _forward(self) -> list[Piece]:
        request = self.request
        reason = request.bypass or (None if request.write else "no-store")
        self._head = head = Head(*await self.upstream.send(), messages.forwarded_status(request, detail=reason))
        if head.status == 200 and (streams.is_stream(head.content_type) or not request.call or request.call.streams):
            self.state = ExchangeState.RECORDING
            if reason:
                self._decline(reason)
            return [head]
        # A plain reply is read to its end first, so that its head can say what became of it.
        while len(self._body) <= MAX_BYTES:
            if (chunk := await self.upstream.read()) is None:
                return self._finish_plain(self.store.decline(request.key, reason) if reason else await self._store())
            self._body += chunk
        self._decline("too-large")
        return [head._replace(cache_status=messages.forwarded_status(request, detail="too-large")), bytes(self._body)]

    def _finish_plain(self, event: CacheEvent) -> list[Piece]:
        if event.outcome is Outcome.ALREADY_STORED and event.entry and event.entry.reply.raw:
            # Another process stored first, and every caller gets the winner's reply.
            winner = messages.replay(event.key, event.entry.reply.raw)
            return self._answer(Answer(winner.head._replace(cache_status=self._head.cache_status), winner.body))
        status = messages.forwarded_status(self.request, stored=self.held, detail=event.reason)
        return self._answer(Answer(self._head._replace(cache_status=status), bytes(self._body)))

    async def _record(self) -> list[Piece]:
        """Pass on a stream's next chunk. A client may stop at the end marker, so the reply is stored before that."""
        api, start = self.request.api, len(self._body)
        assert api is not None
        is_open = await self._read()
        at_marker = self.state is ExchangeState.RECORDING and bool(
            api.end_marker and api.end_marker.search(self._body, max(0, start - _LONGEST_MARKER))
        )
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
            self._overwrite, self._stored_length = True, len(self._body)
            self.state = ExchangeState.STORED if event.wrote else ExchangeState.PASSING
        return pieces if is_open else [*pieces, None]

    async def _read(self) -> bool:
        """Add the next chunk to the body. False at its end."""
        chunk = await self.upstream.read()
        self._body += chunk or b""
        return chunk is not None

    async def _read_to_event_end(self) -> bool:
        kind = self._head.content_type
        while (
            streams.is_stream(kind)
            and len(self._body) <= MAX_BYTES
            and not streams.ends_an_event(kind, bytes(self._body[-4:]))
        ):
            if not await self._read():
                return False
        return True

    async def _store(self) -> CacheEvent:
        def store(body: bytes) -> CacheEvent:
            call = self.request.call
            assert call is not None
            try:
                reply = whole_reply(call, self.request.credentials, self._head, body)
            except NotStorable as error:
                return self.store.decline(call.key, error.code)
            entry = Entry(call.key, reply, prompt=call.prompt() if self.store.keep_prompts else None)
            return self.store.put(entry, overwrite=self._overwrite, expect_json=call.expect_json)

        event = await self.upstream.run_blocking(partial(store, bytes(self._body)))
        self.held |= event.entry is not None
        return event

    def _decline(self, reason: str) -> None:
        if self.state in (ExchangeState.NEW, ExchangeState.RECORDING):
            self.store.decline(self.request.key, reason)
        self.state = ExchangeState.PASSING

    def _answer(self, answer: Answer) -> list[Piece]:
        self.state = ExchangeState.PASSING
        return [answer.head, answer.body, None]


def whole_reply(call: ModelRequest, credentials: frozenset[str], head: Head, body: bytes) -> Reply:
    """Read an upstream's answer. Raises `NotStorable`, with the reason as its code, unless it is known to be whole."""
    if head.status != 200:
        raise NotStorable("", "error-status")
    if any(len(secret) >= _SHORTEST_CREDENTIAL and secret.encode() in body for secret in credentials):
        raise NotStorable("", "credential")
    try:
        raw = Raw(call.api.name, head.content_type, body.decode())
        reply = providers.with_raw(Reply(model=call.model, status=head.status, raw=raw))
    except (BadInput, UnicodeDecodeError):
        raise NotStorable("", "unreadable") from None
    if not reply.ok:
        raise NotStorable("", {FILTERED: "refused", ERROR: "failed"}.get(reply.finish_reason or "", "unfinished"))
    storing.check_storable(reply, expect_json=call.expect_json)
    broken = {each.name for each in reply.parts.tool_calls if not jsontext.parses(each.arguments or "{}")}
    if broken and broken & call.tools_with_schema():
        raise NotStorable("", "broken-json")
    return reply
