"""The result of an audit, and its JSON form."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from typing import Any

from cacheapp.audit import findings
from cacheapp.audit.findings import KINDS, SEVERITIES, Finding, Findings, Kind
from cacheapp.audit.recording import Coverage
from cacheapp.core import wording
from cacheapp.core.counts import MAX_MODELS
from cacheapp.core.jsontypes import MAX_LABEL, iso_time, parse_time
from cacheapp.core.reply import Entry
from cacheapp.core.secrets import mask
from cacheapp.formats.registry import FORMATS

_ACCEPTED = "accepted "
_MOST_IN_A_GROUP = 10_000
_MEANINGS = {
    "clean": "The files are inert and well formed. That does not show that a model gave the answers.",
    "review": "Nothing here can run code, but some entries need a look before you rely on them.",
    "unsafe": "Do not load this cache with its own tool until the dangers below are dealt with.",
}


@dataclass(slots=True)
class Contents:
    """What a cache holds. `models` has "" for entries that name none."""

    entries: int = 0
    bytes: int = 0
    legacy: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    first: float | None = None
    last: float | None = None
    models: Counter[str] = field(default_factory=Counter)
    served: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By the name that was asked for and the model that answered, where the key does not tell those apart."""

    def count(self, entry: Entry) -> None:
        self.input_tokens += entry.reply.usage.input or 0
        self.output_tokens += entry.reply.usage.output or 0
        self._count_model(entry.reply.model or "", 1)
        self._extend(entry.created)
        reply, context = entry.reply, dict(entry.request.context if entry.request else ())
        if reply.model and reply.served_model:
            asked = f"{reply.model} ({context['weights']})" if "weights" in context else reply.model
            self._count_served((asked[:MAX_LABEL], reply.served_model[:MAX_LABEL]), 1)

    def add(self, other: "Contents") -> None:
        for name in ("entries", "bytes", "legacy", "input_tokens", "output_tokens"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for model, count in other.models.items():
            self._count_model(model, count)
        for pair, count in other.served.items():
            self._count_served(pair, count)
        self._extend(other.first)
        self._extend(other.last)

    def _count_served(self, pair: tuple[str, str], count: int) -> None:
        if pair in self.served or len(self.served) < MAX_MODELS:
            self.served[pair] += count

    def _count_model(self, model: str, count: int) -> None:
        if model not in self.models:
            model = mask(model[: MAX_LABEL + 2000])[:MAX_LABEL] if len(self.models) < MAX_MODELS else "(other)"
        self.models[model] += count

    def _extend(self, moment: float | None) -> None:
        if moment is not None:
            self.first = moment if self.first is None else min(self.first, moment)
            self.last = moment if self.last is None else max(self.last, moment)


@dataclass(frozen=True, slots=True)
class FindingGroup:
    code: str
    kind: Kind
    findings: list[Finding]
    omitted: int

    @property
    def total(self) -> int:
        return len(self.findings) + self.omitted

    @property
    def can_be_ticked(self) -> bool:
        return any(finding.has_entry or finding.is_about_a_file for finding in self.findings)

    @property
    def is_facet(self) -> bool:
        """Whether Entries can filter by this kind. Drift is about the list of checksums, not an entry."""
        return self.code != "drift" and any(finding.key for finding in self.findings)


@dataclass(frozen=True, slots=True)
class Report:
    """`digest` is None for several caches. `caches` are their paths in the archive or folder."""

    digest: str | None
    contents: Contents
    findings: Findings
    frozen: bool = False
    caches: list[str] = field(default_factory=list)
    recording: Coverage | None = None
    format: str = "harnessr"
    leaves_out_runs: bool = False
    """Whether the cache has records of runs that the digest does not cover."""
    omitted: dict[str, int] = field(default_factory=dict)
    """How many findings of each kind `shortened` left out."""
    accepted: Findings = field(default_factory=Findings)
    """Findings that do not count toward the verdict."""

    @property
    def verdict(self) -> str:
        return findings.verdict(self.findings.counts())

    @property
    def meaning(self) -> str:
        accepted = self.accepted_counts.total()
        return _MEANINGS[self.verdict] + f" That leaves out {wording.counted(accepted, 'accepted finding')}." * bool(
            accepted
        )

    @property
    def accepted_counts(self) -> Counter[str]:
        left_out = {
            name.removeprefix(_ACCEPTED): count for name, count in self.omitted.items() if name.startswith(_ACCEPTED)
        }
        return self.accepted.counts() + Counter(left_out)

    def accepting(self, is_accepted: Callable[[Finding], bool]) -> "Report":
        """A copy in which these findings are listed apart."""
        parts = {False: Findings(), True: Findings(self.accepted)}
        for finding in self.findings:
            parts[is_accepted(finding)].add(finding)
        return replace(self, findings=parts[False], accepted=parts[True])

    def facts(self) -> list[tuple[str, str]]:
        """What the cache holds, as the terminal and the pages both word it."""
        held = self.contents
        digest = self.digest or (f"none for {len(self.caches)} caches" if self.caches else "none")
        facts = [("Digest", digest)]
        if self.leaves_out_runs:
            facts.append(("Runs", "The digest covers the entries, and not the records of runs."))
        if len(self.caches) > 1:
            facts.append(("Caches", ", ".join(self.caches[:20]) + (" and more" if self.caches[20:] else "")))
        form = f"the {FORMATS[self.format].title} format" if self.format in FORMATS else "several formats"
        frozen = ", frozen" if self.frozen else ""
        facts.append(("Entries", f"{held.entries:,} in {form}, {wording.size(held.bytes)}{frozen}"))
        if held.models:
            named = [f"{model or '(none)'} ({count:,})" for model, count in held.models.most_common(6)]
            more = f" and {len(held.models) - len(named):,} more" if len(held.models) > len(named) else ""
            facts.append(("Models", ", ".join(named) + more))
        if held.first is not None and held.last is not None:
            facts.append(("Dates", " to ".join(dict.fromkeys(map(wording.day, (held.first, held.last))))))
        if held.entries:
            facts.append(("Tokens", f"{held.input_tokens:,} input, {held.output_tokens:,} output"))
        if held.legacy:
            facts.append(("Legacy keys", f"{held.legacy:,} ({wording.rate(held.legacy / held.entries)})"))
        if seen := self.recording:
            by_text = f" ({seen.by_text:,} by model and text alone)" if seen.by_text else ""
            vouched = f"vouches for {wording.counted(seen.vouched)}{by_text}, and not for {seen.not_vouched:,}"
            facts.append(("Recording", f"{wording.counted(seen.steps, 'step')}; {vouched}"))
        if accepted := self.accepted_counts:
            facts.append(("Accepted", ", ".join(f"{count:,} {code}" for code, count in accepted.items())))
        return facts

    def fails(self, threshold: str) -> bool:
        worst = findings.worst(self.findings.counts())
        return worst is not None and SEVERITIES.index(worst) <= SEVERITIES.index(threshold)

    def groups(self, most: int = _MOST_IN_A_GROUP) -> list[FindingGroup]:
        """The findings by kind, the most serious first, and at most so many of each."""
        first = {code: list(islice(self.findings.of_kind(code), most)) for code in self.findings.counts()}
        totals = self.findings.counts() + Counter(self.omitted)
        return [FindingGroup(code, KINDS[code], each, totals[code] - len(each)) for code, each in first.items()]

    def shortened(self, most: int) -> "Report":
        """A copy with at most this many findings of each kind."""
        groups, accepted = self.groups(most), Findings(islice(self.accepted, most))
        omitted = {group.code: group.omitted for group in groups if group.omitted}
        omitted |= {_ACCEPTED + code: count for code, count in (self.accepted_counts - accepted.counts()).items()}
        kept = Findings(one for group in groups for one in group.findings)
        return replace(self, findings=kept, accepted=accepted, omitted=omitted)

    def to_json(self, listed: Callable[[Iterator[Any]], Any] = list) -> dict[str, Any]:
        """With `listed=iter` the findings are iterators, for `jsontext.pieces`."""
        contents = self.contents
        return {
            "verdict": self.verdict,
            "digest": self.digest,
            "format": self.format,
            "entries": contents.entries,
            "frozen": self.frozen,
            "caches": self.caches,
            "contents": {
                "bytes": contents.bytes,
                "legacy": contents.legacy,
                "input_tokens": contents.input_tokens,
                "output_tokens": contents.output_tokens,
                "first": iso_time(contents.first),
                "last": iso_time(contents.last),
                "models": dict(contents.models.most_common()),
            },
            "recording": self.recording and asdict(self.recording),
            "findings": listed(map(_to_json, self.findings)),
            **({"accepted": listed(map(_to_json, self.accepted))} if self.accepted else {}),
            **({"leaves_out_runs": True} if self.leaves_out_runs else {}),
            **({"omitted": self.omitted} if self.omitted else {}),
        }

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> "Report":
        """Read back what `to_json` gave."""
        held = body["contents"]
        dates = {name: held[name] and parse_time(held[name]) for name in ("first", "last")}
        return cls(
            digest=body["digest"],
            contents=Contents(**{**held, **dates, "entries": body["entries"], "models": Counter(held["models"])}),
            findings=Findings(map(_from_json, body["findings"])),
            accepted=Findings(map(_from_json, body.get("accepted", ()))),
            frozen=body["frozen"],
            caches=body["caches"],
            recording=body["recording"] and Coverage(**body["recording"]),
            format=body["format"],
            leaves_out_runs=body.get("leaves_out_runs", False),
            omitted=body.get("omitted", {}),
        )


def _to_json(one: Finding) -> dict[str, Any]:
    return {"code": one.code, "severity": one.severity, "path": one.path, "key": one.key, "message": one.message}


def _from_json(one: dict[str, Any]) -> Finding:
    return Finding(one["code"], one["path"], one["key"], one["message"])
