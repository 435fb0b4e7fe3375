"""One model call within a run: its key and its draw, the entry that answers it, and its place in the record."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import count
from urllib.parse import unquote

from cacheapp.core.errors import CacheappError, Unavailable
from cacheapp.core.lookup import CacheEvent, Outcome
from cacheapp.core.reply import Context, Entry, KeptRequest, Reply
from cacheapp.core.secrets import Blanker
from cacheapp.providers import companions, mistral, requests
from cacheapp.providers.base import Role
from cacheapp.providers.requests import ModelRequest
from cacheapp.runs.active import EARLIER_CONVERSATION, UNKNOWN_WEIGHTS, ActiveRun
from cacheapp.runs.draws import Hints
from cacheapp.runs.record import COMPANION, HIT, MAX_NAME, MISS, RunCall
from cacheapp.runs.replicates import replicate_in
from cacheapp.runs.volatile import KeyParts
from cacheapp.system import files

Peek = Callable[[str], CacheEvent]
# Inspect marks each field of a grader's prompt with a code that is new in every call.
_GRADER_CODE = re.compile(rb"\[BEGIN [A-Z ]{1,40} \(([0-9a-f]{8})\)\]").search
_LONG_PARAMETERS = re.compile(r"\[.{17,}\]", re.DOTALL).sub
_FILE_URLS = re.compile(rb'"(?:image_|audio_|video_)?url": ?"file://(?:/(?=\w:)|(?=/[^/]))([^"]+)"').findall
_GROUP_DIGITS = 16
_DRAWN = (Role.CALL, Role.CREATE, Role.JOB)


class CallInRun:
    """It holds a draw from the start, so `end` must be called. `call` has the key and the draw that it was given."""

    def __init__(
        self, run: ActiveRun, sent: ModelRequest, credentials: frozenset[str], hints: Hints, *, names_draw: bool
    ) -> None:
        self.run, self._credentials, self._hints, self._started = run, credentials, hints, run.now()
        sent = run.replay.as_recorded(sent) if run.replay else sent
        self._sent = sent = _without_grader_code(sent) if run.has_scopes else _with_v1_key(sent)
        self._context = context = self._find_context() if run.has_scopes else ()
        self._parts = None
        if run.rules:
            used: set[str] = set()
            self._parts = run.rules.apply(KeyParts(sent.target, sent.headers, sent.fields()), used)
            run.rules.unused -= used
        self._identity = sent.key_for(0, context)
        self.group = (self._parts.key(0, context) if self._parts else self._identity)[:_GROUP_DIGITS]
        self._holds_draw, draw = sent.role in _DRAWN and not (names_draw or run.header.flags.one_draw), sent.draw
        if self._holds_draw:
            wanted = [each.draw for each in run.precedents.of_caller(self.group, hints.caller)]
            draw = run.draws.take(self._identity, hints, wanted, self._was_continued)
        key = sent.key_for(draw, context) if draw else self._identity
        self.call = replace(sent, key=key, draw=draw, context=context)
        self._entry_key: str | None = None
        """The entry that it has taken, so that no other call is given that one."""
        self._noted: tuple[RunCall, Entry | None] | None = None

    @cached_property
    def kept(self) -> KeptRequest:
        return replace(self.call.kept(Blanker(self._credentials)), alias=self.alias)

    @property
    def alias(self) -> str | None:
        return self._parts.alias if self._parts else None

    @property
    def was_refreshed(self) -> bool:
        return self.call.key in self.run.refreshed

    def find(self, peek: Peek) -> CacheEvent:
        """Look up the call's own key, and then the other entries that may stand for it. This may be repeated."""
        run, own = self.run, self.call.key
        if self._entry_key not in (None, own):
            return peek(self._entry_key)
        event = peek(own)
        if event.entry and (self._take(own) or not run.replay):
            return event
        event = event._replace(outcome=Outcome.MISS, entry=None)
        try:
            for key in () if event.error else self._other_keys(peek):
                if key != own and self._take(key):
                    if (found := peek(key)).entry:
                        return found
                    self._entry_key = None
        except CacheappError as error:
            return event._replace(reason=error.code, error=Unavailable(str(error), error.code))
        return event

    def end(
        self,
        entry: Entry | None,
        reason: str | None,
        *,
        hit: bool,
        delivered: bool,
        reply: Reply | None,
        status: int | None,
    ) -> None:
        """Use up the draw if a kept reply reached the program, or else free it.

        A second call changes only which reply is named.
        """
        run, call = self.run, self.call
        if self._noted:
            if entry and delivered and self._noted[1] not in (None, entry):
                self._noted = run.amend(self._noted[0], entry), entry
            return
        # Offline, nothing will fill a gap, and the draws after it may well be there.
        if self._holds_draw and not (entry and delivered) and reason != "offline":
            self.give_back()
        elif entry:
            self._take(entry.key)
        if entry and run.header.flags.refresh:
            run.refreshed.add(call.key)
        if entry and reason == "request-too-large":
            run.note(reason)
        if entry and entry.request and "weights" in dict(self._context).keys() - dict(entry.request.context):
            run.note(UNKNOWN_WEIGHTS)
        if entry and hit and call.is_sampled:
            run.sampled_hits.add(entry.key)
        may_start_conversation = not call.conversation and (
            call.role is Role.CREATE or call.api is mistral.CONVERSATIONS
        )
        if may_start_conversation and entry and entry.reply.response_id:
            run.own_conversations.add(entry.reply.response_id)
        if hit and call.conversation and call.conversation not in run.own_conversations:
            run.note(EARLIER_CONVERSATION)
        if entry and call.conversation and call.fields().get("method") != "GET":
            before, were_hits = run.histories.get(call.conversation, ("", True))
            turns = hashlib.sha256(f"{before} {self.group} {entry.reply_hash}".encode()).hexdigest()
            run.histories[call.conversation] = turns[:_GROUP_DIGITS], were_hits and hit
        if not (outcome := self._outcome(entry, reason, hit=hit)):
            return
        made = RunCall(
            self._started,
            entry.key if entry else call.key,
            call.draw,
            outcome,
            None if entry else reason or "left-early",
            host=call.target.address,
            model=call.model,
            status=status if reason in ("error-status", "upstream-failed") else None,
            group=self.group,
            scope=_as_recorded(dict(self._context).get("scope", "")),
            caller=self._hints.caller,
            own_key=call.key if entry and entry.key != call.key else None,
        )
        self._noted = run.add(made, reply, entry, lambda: self.kept), entry

    def give_back(self) -> None:
        """Free its draw, so that the same request takes that again."""
        self.run.draws.give_back(self._identity, self._hints, self.call.draw)
        self.run.draws.give_back_entry(self._entry_key or "", self._hints)

    def _outcome(self, entry: Entry | None, reason: str | None, *, hit: bool) -> str | None:
        """None for what the record leaves out, such as a look at a job that still runs."""
        role, counted = self.call.role, self.run.counted_replies
        if role is Role.RESULT and (entry or reason == "unfinished"):
            self.run.hosts.note_poll(self.call.target.address, self.call.target.path, has_ended=entry is not None)
        if entry is None:
            if role in (Role.LIST, Role.ABOUT) and reason not in ("offline", "upstream-failed"):
                self.run.hosts.note_reached(self.call.target.address)
            is_made = role in _DRAWN or (role is Role.RESULT and reason not in ("unfinished", "upstream-failed"))
            return MISS if is_made or reason == "offline" else None
        name = entry.reply.response_id or entry.key
        if not companions.holds_replies(entry.reply) or (role is Role.RESULT and name in counted):
            return COMPANION
        counted.add(name)
        return HIT if hit else MISS

    def _find_context(self) -> Context:
        run, sent = self.run, self._sent
        history = run.histories.get(sent.conversation or "", ("",))[0]
        if sent.role not in _DRAWN:
            return (("history", history),) if history else ()
        replicate = run.header.flags.replicate if sent.is_sampled else None
        given = [value for name, value in sent.context if name == "scope"]
        scope = ", ".join([*([f"replicate {replicate}"] if replicate else []), *self._hints.scope, *given])
        found = {
            "history": history,
            # On the server's proxy, the paths would be a client's choice of the server's files.
            "media": None if run.header.source == "proxy" else _local_media(sent.body),
            "scope": _without_secrets(scope),
            "weights": run.weights.of(sent.target, sent.model) if sent.role is Role.CALL else None,
        }
        return tuple((name, value) for name, value in found.items() if value)

    def _was_continued(self, draw: int) -> bool:
        return bool(self.run.continued) and self._is_spent(self._sent.key_for(draw, self._context))

    def _is_spent(self, key: str) -> bool:
        """Whether a run that this one continues had this sample. Inspect starts an unfinished sample from its top."""
        if key not in self.run.continued or not self._sent.is_sampled:
            return False
        is_in_epoch = any(each.startswith("epoch ") for each in self._hints.scope)
        return not (is_in_epoch and self.run.continued[key] == self._hints.caller)

    def _take(self, key: str) -> bool:
        """Only a call that has a draw of its own needs an entry of its own."""
        if is_taken := not self._holds_draw or key == self._entry_key or self.run.draws.take_entry(key, self._hints):
            self._entry_key = key
        return is_taken

    def _other_keys(self, peek: Peek) -> Iterator[str]:
        for key, draw in self._candidates(peek):
            if (self._holds_draw or draw == self.call.draw) and not self._is_spent(key):
                yield key

    def _candidates(self, peek: Peek) -> Iterator[tuple[str, int]]:
        """Entries under other keys, each with its draw, the best first."""
        run, parts, own = self.run, self._parts, self.call.key
        if not (parts or self._context or run.replay):
            return
        earlier = run.precedents.of_group(self.group)
        yield from ((call.key, call.draw) for call in earlier if call.asked_key == own)
        if parts or run.replay:
            yield from ((call.key, call.draw) for call in earlier if call.caller and call.caller == self._hints.caller)
            yield from ((call.key, call.draw) for call in earlier)
        if run.replay:
            return
        if parts:
            # A kept request lacks the values that were taken for credentials, so it cannot vouch for those.
            seen = run.rules.apply_to_kept(self.kept)
            if (seen.fields, seen.target.path, seen.target.query) == (
                parts.fields,
                parts.target.path,
                parts.target.query,
            ):
                yield from ((each.key, each.draw) for each in run.earlier.like(self.kept))
            yield parts.key(self.call.draw, self._context), self.call.draw
        if self._context:
            yield from (pair for pair in self._unscoped(peek) if not run.precedents.is_borrowed(pair[0]))

    def _unscoped(self, peek: Peek) -> Iterator[tuple[str, int]]:
        """The entries that this call had before keys had a context. Each stands for one context only."""
        run, sent = self.run, self._sent
        if not run.histories.get(sent.conversation or "", ("", True))[1]:
            return
        replicate, command = run.header.flags.replicate if sent.is_sampled else None, tuple(run.header.command)
        if run.precedents.has_unscoped():
            group = (self._parts.key(0) if self._parts else sent.key_for(0))[:_GROUP_DIGITS]
            for draw, entry in enumerate(run.precedents.unscoped(group)):
                # A record does not say which variables its command had.
                is_by_variable = run.has_replicate_by_variable and command in entry.commands
                is_own = entry.replicate == replicate or (
                    is_by_variable and entry.replicate == replicate_in(command).name
                )
                if not replicate or is_own:
                    yield entry.key, draw
        elif (
            len(self._context) == 1
            and not replicate
            and all(each.startswith(("test ", "fixture ")) for each in self._hints.scope or "-")
        ):
            # A cache that was committed for tests may lack its records.
            for draw in count():
                if not peek(key := sent.key_for(draw)).entry:
                    return
                yield key, draw


def _without_grader_code(sent: ModelRequest) -> ModelRequest:
    if not (b"[BEGIN " in sent.body and (found := _GRADER_CODE(sent.body))):
        return sent
    return sent.rekeyed(body=sent.body.replace(b"(%s)" % found[1], b"(00000000)"))


def _local_media(body: bytes) -> str:
    """A hash of the files that a request names by a `file://` URL, as vLLM allows, if they are on this machine."""
    hashes = []
    for url in _FILE_URLS(body) if b'"file://' in body else ():
        with suppress(OSError, ValueError):
            hashes.append(files.sha256(os.path.realpath(unquote(url.decode()))) or "")
    return _short_hash(" ".join(hashes), _GROUP_DIGITS) if any(hashes) else ""


def _with_v1_key(sent: ModelRequest) -> ModelRequest:
    """The request as a record with the first version of keys has it."""
    headers = requests.without_chosen_model(sent.headers, sent.api)
    return sent if headers == sent.headers else sent.rekeyed(headers=headers)


@lru_cache(maxsize=1024)
def _without_secrets(scope: str) -> str:
    """A test's name holds its parameters. Where one is a secret, a hash keeps the scope apart from others."""
    blanked = Blanker().text(scope)
    return scope if blanked == scope else f"{blanked} {_short_hash(scope)}"


def _as_recorded(scope: str) -> str | None:
    """A long parameter of a test may be a prompt, and the calls of a record hold none."""
    return _LONG_PARAMETERS(lambda found: f"[{_short_hash(found[0])}]", scope)[:MAX_NAME] or None


def _short_hash(text: str, digits: int = 8) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:digits]
