"""What can be wrong with an entry that reads."""

import json
import os
import re
import time
from collections.abc import Iterable, Iterator

from cacheapp import providers
from cacheapp.audit import hidden
from cacheapp.core import jsontext, secrets, storing, wording
from cacheapp.core.errors import BadInput
from cacheapp.core.jsontypes import iso_time
from cacheapp.core.reply import Entry
from cacheapp.formats.interface import DecodedEntry, Problem

DAY = 24 * 60 * 60
_KEPT_BY_RUNS = ("failed", "empty", "truncated", "broken-json")
_OPENS_AS_JSON = re.compile(r'\s*+(?:\[\s*+)?\{\s*+(?:"|\Z)|\s*+\[\s*+(?:"|\{\s*+\})').match
# A Markdown link, a quotation in brackets, or a set: each opens as JSON does, and then does what JSON never could.
_PROSE = re.compile(
    r'\s*+(?:\["[^\]\n]{0,500}\]\(|[\[{]"[^"\n]{0,500}"[ ,]+[^\W\d]|\{"[^"\n]{0,500}"\s*[,}]|\["[^\]\n{]{0,500}\] +\w)'
).match


def check_claims(reading: DecodedEntry) -> list[Problem]:
    """Compare a harnessr file's fields with one another."""
    entry, claims, problems = reading.entry, reading.claims, list[Problem]()
    if claims is None:
        return problems
    if claims.key != entry.key:
        inside = "names no key" if claims.key is None else f"has the key {quoted(claims.key)}"
        problems.append(("key-mismatch", f"Inside, the entry {inside}."))
    if claims.raw_error:
        problems.append(("raw-mismatch", secrets.mask(claims.raw_error)))
    elif claims.text != entry.reply.text:
        texts = "`text` is {}, but `raw` says {}.".format(*quoted_difference(claims.text, entry.reply.text))
        problems.append(("raw-mismatch", texts))
    if entry.legacy:
        problems.append(("legacy-key", "It is stored under a legacy key."))
    return problems


def check_reading(reading: DecodedEntry) -> list[Problem]:
    """Apply the rules for any entry, and those for what its format keeps with it."""
    entry = reading.entry
    if reading.claims:
        return [*check_claims(reading), *reading.problems, *check_entry(entry, reading.contents)]
    problems = [*reading.problems, *check_entry(entry, _strings(list(reading.contents)))]
    if reading.problems and reading.problems[0][0] == "unreadable":
        problems = [problem for problem in problems if problem[0] != "broken-json"]
    if names := list(dict.fromkeys(secrets.named_fields(list(reading.settings)))):
        stored = f"Its stored headers or settings hold a value for {' and '.join(map(quoted, names[:3]))}."
        found = [message for code, message in problems if code == "secret"]
        problems = [problem for problem in problems if problem[0] != "secret"]
        problems.append(("secret", " ".join([*found, stored])))
    if entry.expires is not None and entry.expires <= time.time():
        problems.append(("expired", f"It expired on {wording.minute(entry.expires)}."))
    return problems


def check_entry(entry: Entry, other_text: Iterable[str] = ()) -> list[Problem]:
    """`other_text` is whatever else travels with the entry, such as fields that we do not know."""
    reply, problems = entry.reply, []
    if failure := storing.why_failed(reply):
        problems.append(("failed", failure))
    elif storing.is_blank(reply):
        problems.append(("empty", "The reply has no text, tool call or embedding."))
    if storing.is_cut_off(reply):
        problems.append(("truncated", "The reply was cut off at the token cap."))
    if entry.created is not None and entry.created > time.time() + DAY:
        problems.append(("future-date", f"It is dated {iso_time(entry.created)}."))
    if reply.raw and reply.raw.encoding:
        other_text = [text for text in other_text if text != reply.raw.body]
    texts = [reply.text, *other_text, *_escaped_text(entry)]
    if _OPENS_AS_JSON(reply.text) and not _PROSE(reply.text):
        try:
            parsed = jsontext.parse(reply.text, numbers=False)
            if "\\" in reply.text:
                texts += _strings(parsed)
        except BadInput as error:
            problems.append(("broken-json", f"The reply is {error}."))
    if entry.as_seen and providers.may_keep_as_seen(reply):
        flaws = [message for code, message in problems if code in _KEPT_BY_RUNS and code != "failed"]
        flaws += [f"It ended with {quoted(reply.finish_reason or 'no finish value')}."] * (not reply.ok)
        problems = [problem for problem in problems if problem[0] not in _KEPT_BY_RUNS]
        problems.append(("as-seen", " ".join(["A run kept it as seen.", *flaws])))
    # The key is no secret, but is long enough to defeat the quick test for one.
    found = check_text("\n".join(text for text in dict.fromkeys(texts) if text != entry.key), entry)
    if entry.secret and not any(code == "secret" for code, _ in found):
        found.append(("secret", f"Its reply repeats {entry.secret:.100}."))
    return problems + found


def check_secrets(text: str, entry: Entry | None = None) -> list[Problem]:
    exempt = secrets.SIGNED_URL if entry and providers.gives_signed_urls(entry.reply) else None
    found = list(dict.fromkeys(f"{each.name} ({each.masked})" for each in secrets.find(text) if each.name != exempt))
    return [("secret", f"It holds {' and '.join(found[:3])}.")] if found else []


def check_text(text: str, entry: Entry | None = None) -> list[Problem]:
    problems = check_secrets(text, entry)
    if run := hidden.find(text):
        described = hidden.describe(run[:500])
        if described.startswith("U+"):
            problems.append(("hidden-text", f"It overrides the direction of text ({described})."))
        else:
            spelled = quoted(described.removeprefix("hidden: "))
            problems.append(("hidden-text", f"Invisible tag characters spell {spelled}."))
    return problems


def quoted(text: str, length: int = 70) -> str:
    """A stranger's text, fit for a message. It is masked before it is cut, so no part of a secret shows."""
    masked = secrets.mask(text[: length + 2000])
    return json.dumps(masked[:length] + ("…" if len(masked) > length else ""), ensure_ascii=False)


def quoted_difference(one: str, other: str) -> tuple[str, str]:
    """Two texts that differ, each quoted from just before where they part."""
    one, other = secrets.mask(one), secrets.mask(other)
    start = max(0, len(os.path.commonprefix([one, other])) - 30)  # noqa: RUF071
    lead = "…" if start else ""
    return quoted(lead + one[start:]), quoted(lead + other[start:])


def _escaped_text(entry: Entry) -> Iterator[str]:
    """What a reader gets once JSON's escapes are undone, which is not what the file spells."""
    parts = entry.reply.parts
    yield from _strings(entry.prompt)
    if entry.request:
        yield jsontext.unescape(entry.request.body)
    if entry.reply.raw:
        yield jsontext.unescape(providers.body_text(entry.reply.raw))
    yield from parts.further_choices
    yield parts.reasoning
    yield parts.refusal
    for call in parts.tool_calls:
        yield jsontext.unescape(call.arguments)


def _strings(value: object) -> list[str]:
    found, waiting = [], [value]
    for item in waiting:
        if isinstance(item, str):
            found.append(item)
        elif isinstance(item, dict):
            waiting += [*item, *item.values()]
        elif isinstance(item, list):
            waiting += item
    return found
