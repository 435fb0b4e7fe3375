"""Finds the narrowest rules that would have made a run hit, and checks them against the run's own questions."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cacheapp.core.conversation import CONVERSATION
from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Entry, KeptRequest
from cacheapp.runs import outline
from cacheapp.runs.differences import Difference, differences
from cacheapp.runs.explanation import Explanation
from cacheapp.runs.flags import RunFlags
from cacheapp.runs.record import MISS, RunRecord
from cacheapp.runs.rule_checks import identity, merges, quoted_patterns
from cacheapp.runs.submissions import Submissions
from cacheapp.runs.volatile import KeyRules, stored_rules
from cacheapp.stores.base import Store

_TURN = re.compile(r"(\w+)\[(\d+)\]").match
_FROM_THE_MODEL = ("assistant", "model", "function_call", "reasoning")
_NAMES_A_CALL = re.compile(r".*(?:call_id|use_id|UseId|previous_response_id)").fullmatch


class FoundRules(NamedTuple):
    rules: RunFlags
    covered: int
    """The misses that would have hit, and those that followed from them."""
    refused: list[str]
    """The flags that would have made different questions alike."""


class _Miss(NamedTuple):
    told: Explanation
    request: KeptRequest
    earlier: KeptRequest


def find_rules(store: Store, record: RunRecord, explanations: Sequence[Explanation]) -> FoundRules:
    calls = [call for call in record.calls if call.outcome == MISS]
    asked_by = Submissions(store, record).asked_by
    requests = {call.key: kept for call in record.calls if (kept := asked_by(call))}
    if calls and not requests:
        raise BadInput("The run kept no requests, so no rule can be found. Run it without --no-prompts.")
    misses, quoted = [], set()
    for told in explanations:
        if told.key in requests and told.nearest and (earlier := _with_request(store, told.nearest)):
            assert earlier.request is not None
            misses.append(_Miss(told, requests[told.key], earlier.request))
            quoted |= set() if told.follows else quoted_patterns(told.differences, earlier)
    own = RunFlags().with_rules_of(record.header.flags)
    stable = {value for miss in misses for value in outline.texts(miss.earlier.fields())}
    found, refused = RunFlags(), []

    def is_safe(rule: RunFlags) -> bool:
        masks_an_answer = any(mask.endswith(tuple(quoted)) for masks in rule.mask_in.values() for mask in masks)
        return not (masks_an_answer or merges(own.with_rules_of(found), rule, requests.values(), stable))

    for choices in _candidates(misses, stored_rules(own)):
        if rule := next(filter(is_safe, choices), None):
            found = rule.with_rules_of(found)
        else:
            refused.append(" ".join(choices[0].arguments()))
    rules = stored_rules(own.with_rules_of(found))
    roots = {miss.told.key for miss in misses if identity(rules, miss.request) == identity(rules, miss.earlier)}
    covered = sum(told.key in roots or told.follows in roots for told in explanations)
    return FoundRules(found if covered else RunFlags(), covered, refused)


def _candidates(misses: list[_Miss], rules: KeyRules) -> Iterator[list[RunFlags]]:
    """For each volatile value, the rules that would cover it, the narrowest first."""
    simple: dict[tuple[tuple[str, ...], ...], RunFlags] = {}
    masked: dict[tuple[str, str], tuple[set[str], set[str | None]]] = defaultdict(lambda: (set(), set()))
    explained = set[str | None]()
    for told, request, earlier in misses:
        now = outline.outline(request, rules)
        found = differences(outline.outline(earlier, rules), now)
        if told.follows in explained:
            # What the model said differs only because the first call missed.
            found = [each for each in found if not _is_from_the_model(each, now) and each.rules()]
        elif not (found and all(each.rules() for each in found)):
            continue
        explained.add(told.key)
        for each in found:
            rule = each.rules() or RunFlags()
            if not rule.mask_in:
                simple[tuple(rule.rules)] = rule
            for value in each.volatile_values() if rule.mask_in else ():
                paths, anchors = masked[_by_role(each.path, now), value.pattern]
                paths.add(each.path)
                anchors.add(value.anchored)
    yield from ([rule] for rule in simple.values())
    for (by_role, pattern), (paths, anchors) in masked.items():
        field = paths.pop() if len(paths) == 1 else by_role
        anchored = [] if None in anchors or len(anchors) > 3 else [sorted(filter(None, anchors))]
        yield [RunFlags(mask_in={field: patterns}) for patterns in (*anchored, [pattern])]


def _turn_at(path: str, request: outline.Outline) -> Node:
    found = _TURN(path)
    turns = request.get(found[1]) if found and found[1] in CONVERSATION else None
    return Node(turns[int(found[2])] if found and isinstance(turns, list) and int(found[2]) < len(turns) else None)


def _is_from_the_model(difference: Difference, request: outline.Outline) -> bool:
    turn = _turn_at(difference.path, request)
    return (turn["role"].text or turn["type"].text) in _FROM_THE_MODEL or bool(_NAMES_A_CALL(difference.path))


def _by_role(path: str, request: outline.Outline) -> str:
    """The same field in every turn of that role."""
    turn = _turn_at(path, request)
    label = next((f"[{name}={turn[name].text}]" for name in ("role", "type") if turn[name].text.isidentifier()), "[*]")
    head, bracket, rest = path.partition("[")
    return head + label + re.sub(r"\[\d+\]", "[*]", rest.partition("]")[2]) if bracket else path


def _with_request(store: Store, key: str) -> Entry | None:
    return next((held.entry for held in store.replies_under(key) if held.entry.request), None)
