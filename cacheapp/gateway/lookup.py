"""One request's dealings with the cache: its look-up, its write, and within a run its draw and its outcome."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from cacheapp import providers
from cacheapp.core.bounded import large_body_lock
from cacheapp.core.errors import BadInput, CacheappError, NotStorable
from cacheapp.core.lookup import CacheEvent, Outcome
from cacheapp.core.reply import Entry, KeptRequest, Raw, Reply
from cacheapp.core.secrets import Blanker
from cacheapp.gateway import admission, messages, stand_ins
from cacheapp.gateway.claims import NO_CLAIM, Claim, FileClaim
from cacheapp.gateway.messages import Answer, CacheRequest, Head
from cacheapp.providers import companions, reply_headers
from cacheapp.providers.base import Role
from cacheapp.providers.reading import is_mislabelled
from cacheapp.runs.record import MISS, RunCall
from cacheapp.stores.counted import CountedStore

Explain = Callable[[RunCall], str]
"""Gives a line on why a call missed, or nothing."""


class CacheLookup:
    """Within a run it holds a draw from the start, so `end` must always be called."""

    def __init__(self, request: CacheRequest, store: CountedStore, explain: Explain = lambda call: "") -> None:
        self.store, self._explain, self._started = store, explain, time.time()
        self.held: Entry | None = None
        """The entry with the reply that the caller gets, if the cache has kept that."""
        self.was_hit = False
        self.lost_write_race = False
        """Whether another writer came first, after this reply had begun to go to a run's program."""
        self.reason: str | None = request.bypass
        """Why no reply was stored."""
        self.status: int | None = None
        self.reply: Reply | None = None
        """What the upstream answered, once that has been read."""
        self._answered: float | None = None
        self._in_run, self._is_over = None, False
        if request.run and request.call:
            request.run.note_client(request.user_agent)
            from cacheapp.runs.call_in_run import CallInRun

            told = request.call, request.credentials, request.hints
            self._in_run = begun = CallInRun(request.run, *told, names_draw=request.names_draw)
            request = replace(request, call=begun.call, read=_reads_in_run(request, begun.was_refreshed))
        self.request, self._overwrite = request, not request.read
        self._is_call = not request.call or request.call.role is Role.CALL

    @property
    def reads(self) -> bool:
        return self.request.read and not self.request.bypass

    def claim(self) -> Claim:
        """What keeps other processes on the same files from streaming this call at the same time."""
        request, medium = self.request, self.store.store.medium
        is_shared = request.call and request.call.streams and self.reads and request.write and not request.offline
        return FileClaim(medium, request.key) if is_shared and medium else NO_CLAIM

    def peek(self) -> CacheEvent:
        """Look the request up, and leave the event to be recorded."""
        return self._in_run.find(self._peek_key) if self._in_run else self._peek_key(self.request.key)

    def look_up(self, event: CacheEvent | None = None) -> Answer | None:
        """Record a look-up, which is made now unless it is given. Returns the answer for a hit."""
        event = event or self.peek()
        if event.entry and self.request.call:
            event = event._replace(host=self.request.call.target.address)
        if not event.entry and self.store.keep_prompts:
            event = event._replace(request=self.kept_request)
        if self._is_call or event.error:
            self.store.record(event)
        self._overwrite = event.reason in ("no-body", "redirect")
        if not (event.entry and event.entry.reply.raw):
            return None
        self.held, self.was_hit = event.entry, True
        return messages.replay(event.entry)

    def replay_if_held(self) -> tuple[Answer | None, CacheEvent | None]:
        """The quick way for a hit, which also ends the look-up. A miss gives its event, which is not yet recorded."""
        event = self.peek() if self.reads else None
        if answer := self.look_up(event) if event and event.entry else None:
            self.end(delivered=True)
        return answer, event

    def start_over(self) -> None:
        """Take back a hit, and let the next reply replace it."""
        self.held, self.was_hit, self._overwrite = None, False, True

    def give_back(self) -> None:
        if self._in_run:
            self._in_run.give_back()

    def refuse(self) -> Answer:
        """The answer for an offline miss, with its explanation."""
        call, self.reason, told = self.request.call, "offline", ""
        if call and not self.request.bypass:
            group = self._in_run.group if self._in_run else ""
            told = self._explain(
                RunCall(self._started, call.key, call.draw, MISS, group=group, request=self.kept_request())
            )
        return messages.strict_miss(self.request, told)

    def put(self, head: Head, body: bytearray, *, is_sent: bool) -> CacheEvent:
        """Store an upstream's answer if that may be. A second call replaces the first one's entry.

        A stream `is_sent` already, so its caller cannot be given the reply of a writer that came first.
        """
        with large_body_lock(len(body) + len(self.request.call.body if self.request.call else b"")):
            return self._put(head, bytes(body), is_sent)

    def _put(self, head: Head, body: bytes, is_sent: bool) -> CacheEvent:
        try:
            entry = admission.entry_for(self.request, head, body)
        except NotStorable as error:
            return self.decline(error.code)
        # A stream that is stored again with its tail keeps its time, or it would seem to be a later reply.
        self.reply, self._answered = entry.reply, self._answered or round(time.time(), 6)
        assert self.request.call is not None
        kept = self.request.call.kept(blanker := Blanker(self.request.credentials))
        entry = replace(entry, created=self._answered, secret=blanker.repeated_in(providers.whole_text(entry.reply)))
        if self.store.writer and providers.secret_in(entry):
            # A token writes, so this is the server's proxy, whose cache the whole team reads.
            return self.decline("secret")
        if self.store.keep_prompts:
            alias = self._in_run.alias if self._in_run else None
            seconds = round(max(0, self._answered - self._started), 4)
            entry = replace(entry, request=replace(kept, seconds=seconds, alias=alias))
        if self.lost_write_race:
            return self._store_as_version(entry)
        if self._overwrite and (same := self._held_alike(entry)):
            self.held, self.reason = same, None
            return CacheEvent(entry.key, Outcome.ALREADY_STORED, None, time.time(), same)
        event = self.store.put(entry, overwrite=self._overwrite, expect_json=self._expects_json)
        if self._in_run and is_sent and event.entry and event.entry.reply_hash != entry.reply_hash:
            self.lost_write_race = True
            return self._store_as_version(entry)
        if self._in_run and self._overwrite:
            self._in_run.run.has_replaced = True
        self._overwrite = True
        self.held, self.reason = event.entry or self.held, event.reason
        return event

    def _held_alike(self, entry: Entry) -> Entry | None:
        """The entry that says what a provider has just said again, though no model wrote it."""
        held = None if companions.holds_replies(entry.reply) else self.store.peek(entry.key).entry
        old, new = held and held.reply.raw, entry.reply.raw
        return held if old and new and companions.says_the_same(old.content, new.content) else None

    def _store_as_version(self, entry: Entry) -> CacheEvent:
        """Keep the run's own reply as a version."""
        try:
            self.store.store.put_version(replace(entry, stored_by=self.store.writer))
        except CacheappError as error:
            self.held, self.lost_write_race, self.reason = None, False, error.code
            return self.store.decline(entry.key, error.code, error)
        self.held = entry
        return CacheEvent(entry.key, Outcome.ALREADY_STORED, None, time.time(), entry)

    def count_payment(self, head: Head, body: bytearray) -> Reply | None:
        """Record that the upstream answered, whether or not its reply was stored. Returns the reply, if it reads."""
        if not (call := self.request.call):
            return None
        if self.reply is None and call.role is Role.CALL:
            with suppress(BadInput), large_body_lock(len(body)):
                raw = Raw.of(call.api.name, head.content_type, bytes(body), reply_headers.kept(head.headers))
                self.reply = providers.with_raw(Reply(model=call.model, raw=raw))
        is_reply = call.role is Role.CALL or (self.reply and companions.holds_replies(self.reply))
        # A cacheapp server's proxy counts its own calls, and may have had a hit.
        if is_reply and not dict(head.headers).get("cache-status", "").startswith("cacheapp"):
            self.store.count_payment(call.key, self.reply or Reply(model=call.model), call.target.address)
        return self.reply

    def decline(self, reason: str) -> CacheEvent:
        self.reason = reason
        return self.store.decline(self.request.key, reason)

    def end(self, *, delivered: bool, leader: "CacheLookup | None" = None) -> None:
        """Tell the run how the call ended. `leader` made the call, if it was shared."""
        if self._in_run:
            made = leader or self
            hit = made.was_hit or bool(leader and leader.held)
            self._in_run.end(made.held, made.reason, hit=hit, delivered=delivered, reply=self.reply, status=made.status)
        elif (run := self.request.run) and self.request.api and not self._is_over:
            self._is_over = True
            run.add(RunCall(run.now(), "", 0, MISS, self.reason))

    def kept_request(self) -> KeptRequest:
        assert self.request.call is not None
        return self._in_run.kept if self._in_run else self.request.call.kept(Blanker(self.request.credentials))

    @property
    def _expects_json(self) -> bool:
        """A run replays what the program saw, whether or not it parses."""
        return bool(self.request.call and self.request.call.expect_json and not self._in_run)

    def _peek_key(self, key: str) -> CacheEvent:
        """An entry that is bare text, or another API's body, cannot be replayed. So it is a miss."""
        event = self.store.peek(key, expect_json=self._expects_json)
        raw, api = event.entry and event.entry.reply.raw, self.request.api
        if event.entry and (not raw or (api and is_mislabelled(raw, api))):
            return event._replace(outcome=Outcome.MISS, reason="no-body", entry=None)
        if event.entry and event.entry.as_seen and not self.request.offline and self._leads_elsewhere(event.entry):
            return event._replace(outcome=Outcome.MISS, reason="redirect", entry=None)
        return event

    def _leads_elsewhere(self, entry: Entry) -> bool:
        """A stranger's redirect could send the user's key to another host, so the provider must give it again."""
        raw, call = entry.reply.raw, self.request.call
        if not (raw and call and raw.api == companions.REDIRECT.name):
            return False
        host = re.escape(f"{call.target.scheme}://{call.target.host}")
        return not re.match(rf"(?:{host}(?::\d+)?)?/\w", raw.body)


def _reads_in_run(request: CacheRequest, was_refreshed: bool) -> bool:
    """Online, a provider is always asked what it serves, and about what it really holds."""
    assert request.run is not None
    assert request.call is not None
    role = request.call.role
    if role is Role.ABOUT:
        return request.offline or stand_ins.of(request.run).stands_in(request.call.target.path)
    if role is Role.LIST:
        return request.offline
    # A new id for the same file would only make the calls of other runs miss.
    return (request.read and not request.run.header.flags.refresh) or was_refreshed or role is Role.CREATE
