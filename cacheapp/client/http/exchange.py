"""One request from look-up to store: what goes to the caller, and when the reply is kept."""

from functools import partial
from typing import Protocol

from cacheapp.client.flights import Outcome
from cacheapp.client.http import answers
from cacheapp.client.http.answers import Answer, Head
from cacheapp.client.http.asking import Asked
from cacheapp.client.http.judging import judge
from cacheapp.client.http.wires import Wire
from cacheapp.core.limits import MAX_BYTES
from cacheapp.core.reply import Reply
from cacheapp.providers import streams

Piece = Head | bytes | None
"""What a caller receives, in order: the head, the body's chunks, and None at the end."""

_LONGEST_MARKER = 40


class Keeper(Protocol):
    """The cache, as one request sees it."""

    def look_up(self) -> Reply | None: ...

    def store(self, reply: Reply, *, overwrite: bool) -> Outcome: ...

    def note_refusal(self, reason: str) -> None: ...

    def note_shared(self, *, held: bool) -> None:
        """Count a request that was answered by another caller's call."""


class Exchange:
    def __init__(self, asked: Asked, keeper: Keeper, wire: Wire) -> None:
        self.asked, self.wire, self._keeper = asked, wire, keeper
        self.held = False
        self.settled = False
        """True once it is decided whether the reply is stored."""
        self._head: Head | None = None
        self._body = bytearray()
        self._stored_length = 0
        self._overwrite = not asked.read

    async def advance(self) -> list[Piece]:
        """The next pieces. Nothing is read from the upstream before a caller wants it."""
        return await (self._begin() if self._head is None else self._continue(self._head))

    async def abandon(self, reason: str) -> None:
        await self.wire.close()
        self._refuse(reason)

    async def _begin(self) -> list[Piece]:
        asked = self.asked
        if asked.read and not asked.bypass and (found := await self.wire.aside(self._keeper.look_up)):
            if found.raw:
                self.held = True
                return self._whole(answers.replay(asked.key, found.raw))
            # Someone stored bare text under this key, which cannot be replayed.
            self._overwrite = True
        if asked.offline:
            return self._whole(answers.not_cached(asked))

        reason = asked.bypass or (None if asked.write else "no-store")
        self._head = head = Head(*await self.wire.send(), answers.forwarded(asked, detail=reason))
        if head.status == 200 and (streams.is_stream(head.content_type) or not asked.request or asked.request.streams):
            if reason:
                self._refuse(reason)
            return [head]

        # A plain reply is read to its end first, so that its head can say what became of it.
        while len(self._body) <= MAX_BYTES:
            if (chunk := await self.wire.read()) is None:
                return await self._finish_plain(head, reason)
            self._body += chunk
        self._refuse("too-large")
        return [head._replace(cache_status=answers.forwarded(asked, detail="too-large")), bytes(self._body)]

    async def _finish_plain(self, head: Head, reason: str | None) -> list[Piece]:
        outcome = Outcome(Reply(), held=False, refusal=reason) if reason else await self._store(head)
        if outcome.refusal:
            self._refuse(outcome.refusal)
        if outcome.reply.cached and outcome.reply.raw:
            # Another process stored first, and every caller gets the winner's reply.
            winner = answers.replay(self.asked.key, outcome.reply.raw)
            return self._whole(Answer(winner.head._replace(cache_status=head.cache_status), winner.body))
        status = answers.forwarded(self.asked, stored=outcome.held, detail=outcome.refusal)
        return self._whole(Answer(head._replace(cache_status=status), bytes(self._body)))

    async def _continue(self, head: Head) -> list[Piece]:
        """A client may stop at the end marker, so the reply is stored before that is passed on."""
        chunk = await self.wire.read()
        if self.settled and not self._stored_length:
            return [chunk]
        start = len(self._body)
        self._body += chunk or b""
        marker = streams.END_MARKERS.get(self.asked.api or "")
        at_end = not self.settled and marker and marker.search(self._body, max(0, start - _LONGEST_MARKER))
        if at_end and chunk is not None:
            chunk = await self._read_past_marker(head)
        pieces: list[Piece] = [bytes(self._body[start:])] if len(self._body) > start else []

        if len(self._body) > MAX_BYTES:
            self._refuse("too-large")
            self._body, self._stored_length = bytearray(), 0
        # Bytes after the marker are part of the reply too, and a hit must repeat them.
        elif (chunk is None or (at_end and self.asked.api != "gemini")) and (
            not self.settled or len(self._body) > self._stored_length
        ):
            outcome = await self._store(head)
            if outcome.refusal:
                self._refuse(outcome.refusal)
            self.settled = self._overwrite = True
            self._stored_length = len(self._body) if outcome.held and not outcome.reply.cached else 0
        return [*pieces, None] if chunk is None else pieces

    async def _read_past_marker(self, head: Head) -> bytes | None:
        """To the end of its event. Gemini has no marker but the close, so there it is one chunk further."""
        chunk: bytes | None = b""
        further = self.asked.api == "gemini"
        while chunk is not None and len(self._body) <= MAX_BYTES:
            is_json_array = not streams.is_stream(head.content_type)
            if is_json_array or streams.ends_an_event(head.content_type, bytes(self._body[-4:])):
                if not further:
                    break
                further = False
            chunk = await self.wire.read()
            self._body += chunk or b""
        return chunk

    async def _store(self, head: Head) -> Outcome:
        def store(body: bytes) -> Outcome:
            verdict = judge(self.asked, head.status, head.content_type, body)
            if isinstance(verdict, str):
                return Outcome(Reply(), held=False, refusal=verdict)
            return self._keeper.store(verdict, overwrite=self._overwrite)

        outcome = await self.wire.aside(partial(store, bytes(self._body)))
        self.held |= outcome.held
        return outcome

    def _refuse(self, reason: str) -> None:
        if not self.settled:
            self.settled = True
            self._keeper.note_refusal(reason)

    def _whole(self, answer: Answer) -> list[Piece]:
        self.settled = True
        return [answer.head, answer.body, None]
