"""Explains misses, from a cache's kept requests, its trash and the records of its earlier runs.

Similarity only explains. It never serves a reply.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache, reduce
from itertools import islice
from typing import Any, NamedTuple

from cacheapp.core import jsontypes, storing, textdiff
from cacheapp.core.errors import BadInput, CacheappError
from cacheapp.core.jsontext import Node
from cacheapp.core.lookup import describe
from cacheapp.core.reply import Entry, KeptRequest
from cacheapp.runs import outline, similar
from cacheapp.runs.differences import Difference, differences
from cacheapp.runs.divergence import Divergence
from cacheapp.runs.explanation import CHANGED, NEW, NEW_DRAW, NOT_STORED, REMOVED, Explanation
from cacheapp.runs.flags import RunFlags
from cacheapp.runs.log import log_of
from cacheapp.runs.log.base import RunLog
from cacheapp.runs.log.on_server import batches_of
from cacheapp.runs.outline import Outline
from cacheapp.runs.record import HIT, MISS, RunCall, RunHeader, RunRecord
from cacheapp.runs.replies import reply_of
from cacheapp.runs.rule_checks import merges, quoted_patterns
from cacheapp.runs.similar import RequestIndex
from cacheapp.runs.submissions import Submissions, result_fetched_by
from cacheapp.runs.volatile import KeyRules, stored_rules
from cacheapp.runs.volatile_text import volatile_values
from cacheapp.stores.base import Store
from cacheapp.stores.trash import REPLACED, Trash

_MOST_TOLD, _MOST_FLAGS, _MOST_CHECKED = 3, 20, 1_000
_SIMILAR = 0.5


class _Nearest(NamedTuple):
    key: str
    request: Outline
    differences: list[Difference]


class Explainer:
    def __init__(self, store: Store, index: RequestIndex, log: RunLog | None = None) -> None:
        """`index` must be up to date. A server's cache is explained by its server, and needs none."""
        self.store, self.index, self.log = store, index, log

    def explain(self, record: RunRecord, rules: KeyRules | None = None) -> Iterator[Explanation]:
        """One explanation for each miss, in order: the one that was saved, if any was.

        `rules` are given for a run of one's own.
        """
        if record.header.source == "recording":
            misses = (call for call in record.calls if call.outcome == MISS)
            return (Explanation(call.key, NEW, "a recording does not say why a step missed") for call in misses)
        if self.store.rest:
            return self._ask_server(record)
        return _RunExplainer(self, record, rules or stored_rules(record.header.flags)).explanations()

    def line(self, call: RunCall, header: RunHeader | None = None, rules: KeyRules | None = None) -> str:
        """The line for an offline miss. It is blank if nothing can be told."""
        with suppress(CacheappError):
            told = next(self.explain(record_of_one_miss(call, header), rules), None)
            return told.line if told and (call.request or told.reason != NEW) else ""
        return ""

    def _ask_server(self, record: RunRecord) -> Iterator[Explanation]:
        """A request leaves this machine only for a cache that keeps prompts."""
        server, header = self.store.rest, record.header
        assert server is not None
        missed = {call.group for call in record.calls if call.outcome == MISS}
        # A hit on the same request shows that a miss is only a new draw.
        misses = (call for call in record.calls if call.outcome == MISS or (call.group and call.group in missed))
        for batch in batches_of(misses, requests=server.keeps_prompts()):
            told = server.ask("POST", "/why", {"run": header.to_json(), "items": batch}, slow=len(batch) > 1)
            yield from (jsontypes.load(Explanation, each.value) for each in Node(told)["explanations"])


def record_of_one_miss(call: RunCall, header: RunHeader | None = None) -> RunRecord:
    """A record of one miss, which may belong to no run."""
    return RunRecord(header or RunHeader("none", call.time, source="none"), [call])


def _saved(cause: Mapping[str, Any]) -> Explanation | None:
    with suppress(BadInput):
        return jsontypes.load(Explanation, cause)
    return None


def _is_as_near(one: _Nearest, best: _Nearest) -> bool:
    """Whether two earlier requests are versions of the same call: the same fields differ, and for the same question."""
    if [each.path for each in one.differences] != [each.path for each in best.differences]:
        return False
    if outline.question(one.request) == outline.question(best.request):
        return True
    # Where the question itself was edited, a version differs in the same place, and another question in more.
    return _unchanged_ends(one) == _unchanged_ends(best)


def _unchanged_ends(nearest: _Nearest) -> list[tuple[str, str]]:
    """For each text that differs, what comes before its first change and after its last."""
    compared = (textdiff.edits(each.was, each.now) for each in nearest.differences[:_MOST_TOLD] if each.is_text)
    ends = ((edits[0], edits[-1]) for edits in compared)
    return [(first.old * (not first.is_change), last.old * (not last.is_change)) for first, last in ends]


class _RunExplainer:
    def __init__(self, explainer: Explainer, record: RunRecord, rules: KeyRules) -> None:
        self._explainer, self._store, self._record, self._rules = explainer, explainer.store, record, rules
        self._hit_keys = {call.key for call in record.calls if call.outcome == HIT}
        self._hit_groups = {call.group: call.key for call in record.calls if call.outcome == HIT and call.group}
        self._history = (explainer.log or log_of(self._store)).history(record.header.id)
        batches = Trash(self._store.medium).batches() if self._store.medium else []
        self._trash = [(each.time.timestamp(), each.reader()) for each in batches if each.reason != REPLACED]
        self._submissions = Submissions(self._store, record)
        self._safe_flags: dict[str, bool] = {}
        self._outline_of = lru_cache(maxsize=256)(self._load_outline)

    def explanations(self) -> Iterator[Explanation]:
        divergence = Divergence()
        misses = [call for call in self._record.calls if call.outcome == MISS]
        is_all_saved = all(call.cause for call in misses)
        for call in misses:
            saved = call.cause and _saved(call.cause)
            if saved and is_all_saved:
                yield saved
                continue
            entry = held.entry if (held := reply_of(self._store, call)) else self._find(call.key)
            kept, root = call.request or (entry.request if entry else None), None
            if kept:
                root = divergence.root_of(call.key, outline.outline(kept, self._rules), entry.reply if entry else None)
            told = saved or self._explain(call, entry, kept)
            yield replace(told, follows=root) if told.reason in (CHANGED, NEW) and not saved else told

    def _explain(self, call: RunCall, entry: Entry | None, kept: KeptRequest | None) -> Explanation:
        key, header = call.key, self._record.header
        if header.flags.refresh:
            return Explanation(key, NEW, "the run was a refresh, which asks the model again")
        if entry and entry.as_seen and header.source == "none":
            return Explanation(key, NOT_STORED, "a run kept the reply as it saw it, and only a run serves that", key)
        if entry and (entry.created or 0) < call.time and header.source == "none":
            if failure := storing.why_failed(entry.reply):
                return Explanation(key, NOT_STORED, f"the entry under this key never answers. {failure[:-1]}", key)
            if not storing.is_json(entry.reply):
                return Explanation(key, NOT_STORED, "JSON was asked for, and the reply under this key is not JSON", key)
        if entry and header.flags.replay:
            return Explanation(
                key, NEW, "the run that is replayed did not get this reply, though the cache has it", key
            )
        if told := self._from_earlier_runs(call):
            return told
        if any(removed <= call.time and reader.holds(key) for removed, reader in self._trash):
            return Explanation(key, REMOVED, "the entry is in the trash")
        more = "the same request was asked more often than before, and each time is a draw of its own"
        if call.group in self._hit_groups:
            return Explanation(key, NEW_DRAW, more, self._hit_groups[call.group])
        if kept is None:
            return Explanation(key, NEW, "the request was not kept, so it cannot be compared with earlier ones")
        if self._explainer.index.lacks_requests():
            return Explanation(key, NEW, "the cache's entries have no kept requests to compare it with")
        if result_fetched_by(kept):
            return self._explain_job(key, kept)
        request = outline.outline(kept, self._rules)
        nearest = self._nearest(call, kept, request)
        if nearest is None or self._is_another_question(nearest, request, call):
            return Explanation(key, NEW, "no earlier request is like it")
        if not nearest.differences:
            earlier = entry.request if (entry := self._find(nearest.key)) else None
            was, now = dict(earlier.context if earlier else ()), dict(kept.context)
            if was.get("weights") != now.get("weights") and "weights" in was:
                changed = f"has other weights ({now['weights']})" if "weights" in now else "did not name its weights"
                other = f"the server {changed}. The stored reply is from {was['weights']}"
                return Explanation(
                    key, CHANGED, other, nearest.key, [Difference("weights", was["weights"], now.get("weights"))]
                )
            if was.get("media") != now.get("media"):
                return Explanation(key, CHANGED, "a file that the request names has other content", nearest.key)
            if was.get("history") != now.get("history"):
                return Explanation(key, CHANGED, "the provider's conversation has other turns before it", nearest.key)
            if was.get("scope") != now.get("scope"):
                return Explanation(key, NEW, "each replicate, test and epoch gets samples of its own", nearest.key)
            if call.draw or (earlier and earlier.draw):
                return Explanation(key, NEW_DRAW, more, nearest.key)
            return Explanation(key, CHANGED, "the same request is kept under another key", nearest.key)
        phrases, flags = zip(*(each.describe() for each in nearest.differences[:_MOST_TOLD]), strict=True)
        rest = len(nearest.differences) - len(phrases)
        message = "; ".join(phrases) + (f"; and {rest:,} more fields differ" if rest else "")
        flag = " ".join(dict.fromkeys(filter(None, flags))) if all(flags) and not rest else None
        is_offered = flag and self._may_offer(flag, nearest, kept)
        return Explanation(key, CHANGED, message, nearest.key, nearest.differences, flag if is_offered else None)

    def _may_offer(self, flag: str, nearest: _Nearest, kept: KeptRequest) -> bool:
        """Whether a flag would make the call hit, and give none of the run's misses the answer to another question."""
        earlier = self._find(nearest.key)
        if not (earlier and earlier.request) or quoted_patterns(nearest.differences, earlier):
            return False
        if len({dict(each.context).get("weights") for each in (earlier.request, kept)} - {None}) > 1:
            return False
        if flag not in self._safe_flags and len(self._safe_flags) < _MOST_FLAGS:
            rule = reduce(RunFlags.with_rules_of, filter(None, (each.rules() for each in nearest.differences)))
            still_asked = [earlier.request] * (nearest.key in self._hit_keys)
            self._safe_flags[flag] = not merges(self._record.header.flags, rule, self._missed_requests + still_asked)
        return self._safe_flags.get(flag, False)

    @cached_property
    def _missed_requests(self) -> list[KeptRequest]:
        misses = islice((call for call in self._record.calls if call.outcome == MISS), _MOST_CHECKED)
        return list(filter(None, map(self._submissions.asked_by, misses)))

    def _explain_job(self, key: str, fetch: KeptRequest) -> Explanation:
        if not (submission := self._submissions.first_new(fetch)):
            return Explanation(key, NEW, "it is the result of a job, which no earlier run had fetched")
        call, entry = submission
        return replace(self._explain(call, entry, entry.request), key=key)

    def _from_earlier_runs(self, call: RunCall) -> Explanation | None:
        """What the last call with this key says. One that was still in flight beside this one says nothing."""
        asked = (each for each in self._history(call.key) if each.reason not in ("offline", "budget"))
        ended = (each for each in asked if each.ended <= call.time)
        if (last := next(ended, None)) is None or (self._record.header.flags.replay and last.has_entry):
            return None
        if last.reason:
            return Explanation(call.key, NOT_STORED, f"an earlier run's reply was not stored ({describe(last.reason)})")
        held = reply_of(self._store, last)
        if held is None or (held.entry.created or 0) >= call.time:
            return Explanation(call.key, REMOVED, "an earlier run used the entry, and it has been removed since")
        if self._store.team and self._store.team.tombstones().removed_at(held.entry):
            return Explanation(call.key, REMOVED, "someone removed the reply from the team's cache")
        if any(removed <= call.time and reader.holds(call.key) for removed, reader in self._trash):
            return None
        return Explanation(call.key, NEW, "an earlier run got a reply to it, which was not its entry here at the time")

    def _nearest(self, call: RunCall, kept: KeptRequest, request: Outline) -> _Nearest | None:
        header = self._record.header
        # A run on the proxy has no end, so its own earlier calls may be an earlier execution's.
        before = call.time if header.source == "proxy" else header.started
        found = []
        for candidate in similar.nearest(self._explainer.index, outline.outline(kept), before):
            loaded = ((key, self._outline_of(key)) for key in candidate.keys if key != call.key)
            for key, other in islice((pair for pair in loaded if pair[1]), 1):
                found.append(_Nearest(key, other or {}, differences(other or {}, request)))
        if len(found) < 2:
            return found[0] if found else None
        found.sort(key=lambda nearest: sum(each.size for each in nearest.differences[:50]))
        tied = [each for each in found if each is found[0] or _is_as_near(each, found[0])]
        # Of two earlier wordings, people compare with the one that they ran last.
        return max(tied, key=lambda nearest: self._last_use(nearest.key, call.time)) if tied[1:] else found[0]

    def _last_use(self, key: str, before: float) -> float:
        used = next((call.time for call in self._history(key) if call.time < before), None)
        return used or ((entry := self._find(key)) and entry.created) or 0

    def _is_another_question(self, nearest: _Nearest, request: Outline, call: RunCall) -> bool:
        """Whether the nearest request only shares a template. One that this run still asks has not been changed."""
        was, now = outline.question(nearest.request), outline.question(request)
        if was == now:
            return False
        if nearest.key in self._hit_keys:
            return True
        if "test " in (call.scope or "") and any(each.scope == call.scope for each in self._history(nearest.key)):
            return False
        return not (volatile_values(was, now) or textdiff.similarity(was, now) > _SIMILAR)

    def _load_outline(self, key: str) -> Outline | None:
        entry = self._find(key)
        return outline.outline(entry.request, self._rules) if entry and entry.request else None

    def _find(self, key: str) -> Entry | None:
        found = (store.find(key) for store in (self._store, self._store.fallback) if store and key)
        return next(filter(None, found), None)
