"""Checks that a rule would give no question the answer to another, before it is suggested or saved."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from cacheapp.core.reply import Entry, KeptRequest, reply_as_text
from cacheapp.runs import outline
from cacheapp.runs.differences import Difference, differences
from cacheapp.runs.flags import RunFlags
from cacheapp.runs.volatile import KeyRules, stored_rules
from cacheapp.runs.volatile_text import volatile_values

_MAY_BE_DATA = ("id", "random code", "Unix time")
_FROM_THE_MACHINE = {"timestamp", "Unix time", "temporary name", "local port"}


def identity(rules: KeyRules, request: KeptRequest) -> str:
    return rules.apply_to_kept(replace(request, alias=None)).key(0)


def merges(before: RunFlags, rule: RunFlags, requests: Iterable[KeptRequest], stable: Collection[str] = ()) -> bool:
    """Whether a rule makes two different questions of one run alike.

    `stable` are texts that an earlier run had too. Those are part of the question, since a clock's reading is new.
    """
    old, new = stored_rules(before), stored_rules(before.with_rules_of(rule))
    groups: dict[str, dict[str, KeptRequest]] = defaultdict(dict)
    for request in requests:
        groups[identity(new, request)].setdefault(identity(old, request), request)
    for first, *others in (group.values() for group in groups.values()):
        for other in others:
            one, two = outline.outline(first, old), outline.outline(other, old)
            was, now = outline.question(one), outline.question(two)
            kinds = {value.kind for value in volatile_values(was, now)}
            if rule.alias or (was != now and not (kinds and kinds <= _FROM_THE_MACHINE)):
                return True
            for each in differences(one, two):
                if any(isinstance(text, str) and text in stable for text in (each.was, each.now)):
                    return True
                if _is_asked_apart(each):
                    return True
    return False


def quoted_patterns(found: Iterable[Difference], earlier: Entry) -> set[str]:
    """The patterns of the ids and codes that an earlier reply repeats. Its answer was about those."""
    said = reply_as_text(earlier)
    values = (value for each in found for value in each.volatile_values() if value.kind in _MAY_BE_DATA)
    return {value.pattern for value in values if any(old.lstrip("_-") in said for old in value.was)}


def _is_asked_apart(difference: Difference) -> bool:
    """Two plain numbers in one run are two questions. So are two dates, where a clock would have given one day."""
    values = difference.volatile_values()
    return (difference.is_text and not values) or any(value.kind in ("date", "weekday") for value in values)
