"""Files and conversations that a run was served from the cache, and that the provider may therefore lack.

When a call that names one misses, it is made again first, and the call goes out with the new id. Its key keeps the old.
"""

import hashlib
import json
import os
import re
import tempfile
import threading
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from cacheapp import providers
from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node
from cacheapp.core.limits import MAX_BYTES, MIB
from cacheapp.core.reply import Entry
from cacheapp.gateway import messages
from cacheapp.gateway.messages import Answer, Head, decoded
from cacheapp.gateway.upstream import Headers, Outgoing, UpstreamCall, fetch
from cacheapp.providers import companions, mistral, responses
from cacheapp.providers.base import Role
from cacheapp.providers.requests import ModelRequest, Target

if TYPE_CHECKING:
    from cacheapp.runs.active import ActiveRun

# An id is a whole JSON string, or the last step of a path.
_ID = re.compile(rb'(?<=["/])[\w-]{2,200}(?=\\?"|[/?:]|\Z)')
_OWN_UPLOAD = re.compile(r"[?&]upload_id=(cacheapp-\w+)").search
_ITEMS_AT_ONCE = 20
_Piece = tuple[int, int]
"""Where some bytes lie in the temporary file, and how many."""


class NotMade(Exception):
    """The provider refused to make something again. The program is given its answer."""

    def __init__(self, answer: Answer) -> None:
        self.answer = answer


class StandIns:
    """Threads may share it."""

    def __init__(self) -> None:
        self.hosts: set[str] = set()
        """Where any request may name one."""
        self._lock = threading.Lock()
        self._served: set[bytes] = set()
        self._makers: dict[bytes, tuple[Outgoing, _Piece]] = {}
        self._new_ids: dict[bytes, bytes] = {}
        self._links: dict[bytes, Outgoing] = {}
        """By a link to an upload, which may have expired, the request that gives a new one."""
        self._busy: set[bytes] = set()
        self._unsent_items: dict[bytes, list[Any]] = defaultdict(list)
        self._forks: dict[str, tuple[str, str]] = {}
        """For Mistral's conversations: the one that holds the last turn, and that turn's entry if it was a hit."""
        self._uploads: dict[str, tuple[Outgoing, dict[int, _Piece]]] = {}

    def note(self, call: ModelRequest, outgoing: Outgoing, entry: Entry, *, hit: bool) -> None:
        """Take note of a reply that the program is given."""
        name, raw = _last_step(entry.reply.response_id), entry.reply.raw
        assert raw is not None
        if call.api is mistral.CONVERSATIONS:
            outputs = list(providers.plain_body(raw)["outputs"]) if hit else []
            fork = name.decode(), outputs[-1]["id"].text if outputs else ""
            self._forks |= dict.fromkeys((call.conversation or fork[0], fork[0]), fork)
        if not hit:
            return
        self.note_served(entry)
        if link := companions.link_to_upload(raw):
            self._links[link.encode()] = outgoing
        if (conversation := _last_step(call.conversation)) in self._makers:
            fields = Node(call.fields())
            added = fields["items"].value or responses.items_of_turn(fields, providers.plain_body(raw))
            self._unsent_items[conversation] += added if call.role in (Role.CALL, Role.CREATE) else []
        elif call.role is Role.CREATE and name and not call.conversation:
            self.hosts.add(call.target.address)
            self._makers[name] = outgoing._replace(body=b""), self._save(outgoing.body)

    def note_served(self, entry: Entry | None) -> None:
        self._served.add(_last_step(entry.reply.response_id if entry else None))

    def stands_in(self, path: str) -> bool:
        """Whether a path names something that the run knows only from the cache."""
        return any(name in self._served and name not in self._new_ids for name in _ID.findall(path.encode()))

    async def with_live_ids(self, upstream: UpstreamCall, call: ModelRequest | None = None) -> Outgoing:
        """The request with the provider's present ids. Raises `NotMade`."""
        outgoing = upstream.outgoing
        if outgoing.opening:
            _, headers = await _send(upstream, outgoing.opening)
            if not (parts := urlsplit(dict(headers).get("x-goog-upload-url", ""))).path:
                raise NotMade(messages.refusal(None, 502, "upload", "The provider gave no address for the upload."))
            outgoing = outgoing._replace(target=f"{parts.path}?{parts.query}", opening=None)
        if call and call.api is mistral.CONVERSATIONS and call.conversation in self._forks:
            outgoing = self._forked(outgoing, call)
        for link in [each for each in list(self._links) if each in outgoing.body]:
            made, _ = await _send(upstream, await self.with_live_ids(upstream.beside(self._links[link])))
            outgoing = outgoing.with_body(outgoing.body.replace(link, made["url"].text.encode()))
        if not self._makers:
            return outgoing
        target, body = outgoing.target.encode("latin-1"), decoded(outgoing.header("content-encoding"), outgoing.body)
        named = self._makers.keys() & {*_ID.findall(target), *_ID.findall(body)}
        # To delete something, it need not be made first.
        for name in () if outgoing.method == "DELETE" else named:
            await self._make(name, upstream)
        if not named:
            return outgoing
        target, body = (_ID.sub(lambda found: self._new_ids.get(found[0], found[0]), each) for each in (target, body))
        return (outgoing.with_body(body) if body else outgoing)._replace(target=target.decode("latin-1"))

    def gather_upload(self, where: Target, outgoing: Outgoing) -> Answer | tuple[Outgoing, bytes] | None:
        """Gemini takes a file in pieces, and only the whole file can be keyed. So the run takes the pieces itself.

        For the last piece, it gives the whole upload and what its key covers. None for any other request.
        """
        command, active = outgoing.header("x-goog-upload-command"), ("x-goog-upload-status", "active")
        if command == "start" and 0 < _number(outgoing.header("x-goog-upload-header-content-length")) <= MAX_BYTES:
            self._uploads[name := f"cacheapp-{os.urandom(8).hex()}"] = outgoing, {}
            url = f"{where.scheme}://{where.address}{where.path}?upload_id={name}"
            return messages.own_answer({}, active, ("x-goog-upload-url", url))
        if not (command and (own := _OWN_UPLOAD(outgoing.target)) and own[1] in self._uploads):
            return None
        opening, pieces = self._uploads[own[1]]
        pieces[_number(outgoing.header("x-goog-upload-offset"))] = self._save(outgoing.body)
        if "finalize" not in command:
            return messages.own_answer({}, active)
        data = b"".join(self._load(pieces[offset]) for offset in sorted(pieces))
        described = {"filename": _json(opening.body)["file"].value, "size": len(data)}
        keyed = {"purpose": opening.header("x-goog-upload-header-content-type"), "file": described}
        described["sha256"] = hashlib.sha256(data).hexdigest()
        whole = outgoing.with_body(data).with_headers({"x-goog-upload-offset": "0"})
        return whole._replace(target=opening.target, opening=opening), json.dumps(keyed).encode()

    async def _make(self, name: bytes, upstream: UpstreamCall) -> None:
        while not self._take_turn(name):
            await upstream.sleep(0.05)
        try:
            maker, piece = self._makers[name]
            path = maker.target.partition("?")[0].replace("/upload/", "/")
            if name not in self._new_ids:
                again = maker._replace(body=self._load(piece)).with_headers({"idempotency-key": None})
                made, _ = await _send(upstream, await self.with_live_ids(upstream.beside(again)))
                new = _last_step(companions.OBJECT.read(made).response_id)
                while companions.is_running(made):
                    await upstream.sleep(1)
                    made, _ = await _send(upstream, maker.beside("GET", f"{path}/{new.decode()}"))
                self._new_ids[name] = new
            while items := self._unsent_items[name][:_ITEMS_AT_ONCE]:
                adding = maker.beside("POST", f"{path}/{self._new_ids[name].decode()}/items", {"items": items})
                await _send(upstream, await self.with_live_ids(upstream.beside(adding)))
                del self._unsent_items[name][:_ITEMS_AT_ONCE]
        finally:
            self._busy.discard(name)

    def _take_turn(self, name: bytes) -> bool:
        with self._lock:
            is_free = name not in self._busy
            self._busy.add(name)
            return is_free

    def _forked(self, outgoing: Outgoing, call: ModelRequest) -> Outgoing:
        """The provider's copy may go on with other turns, so a turn after a hit restarts from that hit."""
        real, entry = self._forks[call.conversation or ""]
        path, mark, query = outgoing.target.replace(call.conversation or "", real).partition("?")
        if entry and not path.endswith("/restart"):
            path, outgoing = (
                f"{path}/restart",
                outgoing.with_body(json.dumps({**call.fields(), "from_entry_id": entry}).encode()),
            )
        return outgoing._replace(target=path + mark + query)

    @cached_property
    def _file(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    def _save(self, data: bytes) -> _Piece:
        with self._lock:
            return self._file.seek(0, os.SEEK_END), self._file.write(data)

    def _load(self, piece: _Piece) -> bytes:
        with self._lock:
            self._file.seek(piece[0])
            return self._file.read(piece[1])


_of_runs: "WeakKeyDictionary[ActiveRun, StandIns]" = WeakKeyDictionary()


def of(run: "ActiveRun") -> StandIns:
    return _of_runs.get(run) or _of_runs.setdefault(run, StandIns())


async def _send(upstream: UpstreamCall, outgoing: Outgoing) -> tuple[Node, Headers]:
    status, headers, body = await fetch(upstream.beside(outgoing), 16 * MIB)
    if status >= 300:
        raise NotMade(Answer(Head(status, headers, 'cacheapp; fwd=miss; detail="error-status"'), body or b""))
    return _json(body or b""), headers


def _json(body: bytes) -> Node:
    with suppress(BadInput):
        return Node(jsontext.parse(body))
    return Node(None)


def _last_step(name: str | None) -> bytes:
    return companions.bare_id(name).encode()


def _number(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) < 20 else 0
