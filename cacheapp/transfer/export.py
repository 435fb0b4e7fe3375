"""A cache's entries as JSON Lines, CSV or a zip, produced piece by piece."""

import hashlib
import json
import tempfile
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from cacheapp import providers
from cacheapp.audit import inspection, rules
from cacheapp.audit.drift import FrozenList
from cacheapp.core import conversation, jsontext, secrets, wire
from cacheapp.core.errors import BadInput, Unusable
from cacheapp.core.jsontext import Node
from cacheapp.core.jsontypes import iso_time
from cacheapp.core.limits import MAX_BYTES, MIB
from cacheapp.core.reply import Entry, ReplyRef
from cacheapp.formats import harnessr, layout
from cacheapp.formats.interface import EntryBytes
from cacheapp.runs import upkeep
from cacheapp.runs.flags import RunFlags
from cacheapp.runs.log.on_medium import MAX_RECORD_BYTES, FileRunLog, record_files
from cacheapp.runs.replies import reply_of, with_hashes
from cacheapp.stores.base import Store
from cacheapp.stores.reader import Reader
from cacheapp.stores.versions import Versions, path_of
from cacheapp.transfer import spreadsheet
from cacheapp.transfer.selected import Selected
from cacheapp.transfer.zipstream import ZipStream


@dataclass(slots=True)
class ExportResult:
    """Filled in as an export goes."""

    written: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    """The entries that cannot be decoded or that hold a secret, by code."""
    unread: list[str] = field(default_factory=list)
    """Files that may hold more entries."""
    digest: str | None = None
    """Of a zip."""
    notes: list[str] = field(default_factory=list)


class _File(NamedTuple):
    entry: Entry
    data: bytes
    dangers: list[str]
    """The findings that only the file shows, which its JSON would otherwise lose."""
    is_version: bool = False

    @property
    def path(self) -> str:
        return path_of(self.entry.ref) if self.is_version else layout.relative_path(self.entry.key)


_Files = Iterable[_File]

_COLUMNS = "key legacy created ok model finish_reason input_tokens output_tokens stored_by text tool_calls prompt"
_LATER_COLUMNS = "reasoning parameters findings"
CONTENT_TYPES = {"jsonl": "application/jsonl", "csv": "text/csv; charset=utf-8", "zip": "application/zip"}


def export(cache: Store, what: Selected, format: str, outcome: ExportResult) -> Iterator[bytes]:
    """Produce an export piece by piece. What it must refuse is refused now, before the first piece."""
    cache.require_present()
    if what.run or not what.prompts:
        _refuse_secrets(cache, what)
    if format != "zip":
        files = _decoded(cache, what, outcome)
        return _csv(files) if format == "csv" else _json_lines(files, what)
    if not cache.format.is_native:
        raise BadInput(f"A zip holds harnessr's files, and this is a {cache.format.title} cache. Use jsonl or csv.")
    if cache.frozen and cache.digest() != cache.frozen_digest():
        raise BadInput(
            f"{cache.name} has changed since it was frozen, and a zip's fresh checksums would hide that. "
            "Read its audit. If the changes are yours, unfreeze it and freeze it again.",
            "changed",
        )
    if cache.frozen and what.keys is None:
        if what.recordings:
            outcome.notes.append(
                "The zip is the frozen cache byte for byte, so it lacks the recordings and their prompts."
            )
        what = replace(what, recordings=(), recorded_prompts={}, blanker=None)
        _refuse_unblanked(cache, what)
    return _zip(cache, what, outcome)


def refuse_secret(entry: Entry, secret: str | None) -> None:
    """For an export that must be whole."""
    if secret:
        raise BadInput(
            f"The entry {entry.key} holds {secret}, and a reply is never altered, so nothing is exported. Delete "
            "it with --purge and ask again, or if that is no real secret, export with --allow-secrets.",
            "secret",
        )


def _refuse_secrets(cache: Store, what: Selected) -> None:
    """Read everything once before the first piece goes out, since a download cannot be taken back."""
    if not what.allows_secrets:
        deque(_decoded(cache, what, ExportResult(), versions=True), maxlen=0)


def _refuse_repeated_prompt(entry: Entry) -> None:
    if providers.repeats_prompt(entry.reply):
        raise BadInput(
            f"The reply under {entry.key} repeats its request's instructions or turns, as the Responses API does. "
            "A reply is never altered, so those would not stay private. If they may be read, export with the prompts "
            "or with --allow-secrets.",
            "secret",
        )


def _refuse_unblanked(cache: Store, what: Selected) -> None:
    """As `_refuse_secrets`, for files that go byte for byte, and so keep what another export would blank."""
    if what.allows_secrets:
        return
    blanking = replace(what, blanker=secrets.Blanker())
    entries = _decoded(cache, what, ExportResult(), versions=True)
    records = ((path, line) for path, lines in _record_files(cache, what) for line in lines)
    for path in chain(
        (file.path for file in entries if blanking.as_sent(file.entry) is not file.entry),
        (path for path, line in records if list(_blanked(path, [line], blanking)) != [line]),
    ):
        raise BadInput(
            f"{path} holds a secret in a request or a command, and a frozen cache is exported byte for byte. Unfreeze "
            "it, so that the export blanks that. If it is no real secret, export with --allow-secrets.",
            "secret",
        )


def _secret_in(entry: Entry, contents: Iterable[Any]) -> str | None:
    """`contents` are the strings of a file that goes as it is, which may have fields that we do not know."""
    found = rules.check_secrets("\n".join(each for each in contents if isinstance(each, str)), entry)
    return providers.secret_in(entry) or (found[0][1].removeprefix("It holds ").rstrip(".") if found else None)


def digest(cache: Store, what: Selected) -> str:
    """The digest that a zip of these contents has."""
    outcome = ExportResult()
    deque(_zip(cache, what, outcome), maxlen=0)
    return outcome.digest or ""


def _decoded(cache: Store, what: Selected, outcome: ExportResult, *, versions: bool = False) -> _Files:
    """With `versions`, the whole cache includes its earlier versions."""
    frozen, shard, listed = FrozenList(cache) if cache.format.is_native else None, "", {}
    with cache.reader() as reader:
        for record, is_own, is_version in _records(cache, reader, what, versions):
            try:
                reading = inspection.read(record)
            except Unusable as error:
                outcome.left_out[error.code] += 1
                continue
            dangers = [code for code, _ in rules.check_claims(reading) if code != "legacy-key"]
            if frozen and frozen.usable and is_own:
                if shard != record.key[:2]:
                    listed = frozen.take(shard := record.key[:2])
                dangers += ["drift"] * (listed.get(record.key) != record.sha256)
            entry = what.as_sent(reading.entry)
            if entry is not reading.entry and dangers and cache.format.is_native:
                # Written anew, it would look sound.
                if not what.prompts or reading.entry.has_prompt:
                    outcome.left_out[dangers[0]] += 1
                    continue
                entry = reading.entry
            is_same = entry is reading.entry or not cache.format.is_native
            is_as_stored = is_same and versions and not (entry.reply.raw and entry.reply.raw.encoding)
            if not what.allows_secrets and (secret := _secret_in(entry, reading.contents if is_as_stored else ())):
                refuse_secret(entry, secret if what.run or not what.blanker else None)
                outcome.left_out["secret"] += 1
                continue
            if not (what.prompts or what.allows_secrets):
                _refuse_repeated_prompt(entry)
            outcome.written += not is_version
            yield _File(entry, record.data or b"" if is_same else harnessr.encode(entry), dangers, is_version)
        outcome.unread = inspection.gaps(reader)
        if outcome.unread and what.keys is None and not reader.count():
            raise BadInput(f"There is nothing to export: {outcome.unread[0]}")


def _records(cache: Store, reader: Reader, what: Selected, versions: bool) -> Iterator[tuple[EntryBytes, bool, bool]]:
    """Each file, whether it is the cache's own entry, and whether it goes as an earlier version."""
    if what.run:
        # The first reply that the run got under a key is the entry, whatever the cache has there now.
        calls = sorted({call.ref: call for call in what.run.calls}.values(), key=lambda call: call.key)
        for before, call in zip([None, *calls], calls, strict=False):
            if (held := reply_of(cache, call)) is None:
                raise BadInput(f"{cache.name} has just lost the reply under {call.key}, which the run got.", "changed")
            yield held.stored, call.ref in what.run.current, before is not None and before.key == call.key
    elif what.keys is None:
        yield from ((record, True, False) for record in reader.read_all())
        if versions and cache.medium:
            yield from ((record, False, True) for record in Versions(cache.medium).read_all())
            # Where the cache has another reply, only the recording holds its own.
            own = (held for recording in what.recordings for held in upkeep.replies_to_copy(recording, cache, cache))
            yield from ((held.stored, False, True) for held in {each.entry.ref: each for each in own}.values())
    else:
        yield from ((record, True, False) for key in what.keys if (record := reader.find(key)))


def _to_json(file: _File) -> dict[str, Any]:
    """An entry as REST gives it, with what a reader would otherwise have to find in `raw` and `request`."""
    entry, parts = file.entry, file.entry.reply.parts
    line = wire.to_json(entry)
    more = {
        "tool_calls": [{"name": call.name, "arguments": call.arguments} for call in parts.tool_calls],
        "reasoning": parts.reasoning,
        "refusal": parts.refusal,
        "parameters": conversation.parameters(line["request"]["body"]) if entry.request else None,
        "findings": file.dangers,
    }
    return line | {name: value for name, value in more.items() if value}


def _json_lines(files: _Files, what: Selected) -> Iterator[bytes]:
    """In ASCII, so that no reader splits a line at U+2028 and no terminal meets a control character.

    A run's lines also say which callers got each reply, which is the same in every rerun.
    """
    calls: dict[ReplyRef, set[str]] = defaultdict(set)
    for call in what.run.calls if what.run else ():
        facts = {"group": call.group, "draw": call.draw, "caller": call.caller}
        # With rules, a call's own key changes from run to run.
        calls[call.ref].add(json.dumps(facts | ({} if _has_rules(what) else {"own_key": call.own_key})))
    for file in files:
        line = _to_json(file)
        if what.run:
            header = what.run.record.header
            run = {"key_version": header.key_version, "weights": header.weights, "flags": _rules_of(header.flags)}
            line["run"] = run | {"calls": [json.loads(each) for each in sorted(calls[file.entry.ref])]}
        yield json.dumps(line).encode() + b"\n"


def _has_rules(what: Selected) -> bool:
    return bool(what.run and what.run.record.header.flags.rules)


def _rules_of(flags: RunFlags) -> dict[str, Any]:
    return {name: value for name, value in RunFlags().with_rules_of(flags).to_json().items() if value}


def _csv(files: _Files) -> Iterator[bytes]:
    yield spreadsheet.heading([*_COLUMNS.split(), *_LATER_COLUMNS.split()])
    for file in files:
        entry, reply, line = file.entry, file.entry.reply, _to_json(file)
        calls = "\n".join(f"{call.name}({call.arguments})" for call in reply.parts.tool_calls)
        prompt, parameters = (
            each if isinstance(each, str | None) else jsontext.dump(each)
            for each in map(line.get, ("prompt", "parameters"))
        )
        cells = entry.key, reply.model, reply.finish_reason, entry.stored_by, reply.text, calls, prompt
        later = reply.parts.reasoning, parameters, " ".join(file.dangers)
        key, model, finish, *texts = map(spreadsheet.as_text, (*cells, *later))
        facts = [key, entry.legacy, iso_time(entry.created), reply.ok, model, finish]
        yield spreadsheet.row([*facts, reply.usage.input, reply.usage.output, *texts])


def _zip(cache: Store, what: Selected, outcome: ExportResult) -> Iterator[bytes]:
    """The files as they are, the records of runs and their SHA256SUMS: unpacked, that is a frozen cache."""
    run_lines: list[bytes] = []
    with tempfile.SpooledTemporaryFile(8 * MIB) as listing, closing(ZipStream()) as archive:
        for file in _decoded(cache, what, outcome, versions=True):
            line = layout.checksum_line(file.path, hashlib.sha256(file.data).hexdigest())
            (run_lines.append if file.is_version else listing.write)(line)
            yield from archive.add(file.path, [file.data], compress=False)
        for path, chunks in _record_files(cache, what):
            yield from archive.add(path, _hashed(chunks, running := hashlib.sha256()), compress=True)
            run_lines += [layout.checksum_line(path, running.hexdigest())] * (not path.endswith(layout.RUN_CAUSES))
        # A cache that was frozen before lists covered runs keeps its digest.
        if what.run or not cache.frozen or cache.list_covers_runs():
            listing.writelines(sorted(run_lines, key=_path))
        listing.seek(0)
        outcome.digest = hashlib.file_digest(listing, "sha256").hexdigest()
        listing.seek(0)
        yield from archive.add(layout.CHECKSUMS, iter(lambda: listing.read(MIB), b""), compress=True)
        yield from archive.finish()


def _record_files(cache: Store, what: Selected) -> Iterator[tuple[str, Iterable[bytes]]]:
    """A whole cache's records go byte for byte. Their causes stay behind, since those quote other runs."""
    made = [what.run.record] if what.run else what.recordings if what.keys is None else ()
    for record in made:
        named = record.with_calls(with_hashes(cache, record)) if record.header.source == "recording" else record
        for path, lines in record_files(named, requests=what.prompts).items():
            yield path, _blanked(path, lines, what)
    if what.keys is None and (medium := cache.medium):
        left_out, done = layout.RUN_CAUSES if what.prompts else layout.RUN_TEXT, {each.header.id for each in made}
        for name, info in sorted(FileRunLog(medium).files().items()):
            if not (info.is_folder or name.endswith(left_out) or name.partition(".")[0] in done):
                with suppress(Unusable):
                    if file := medium.open(path := f"{layout.RUNS}/{name}", MAX_RECORD_BYTES):
                        with file:
                            yield path, _blanked(path, iter(partial(file.readline, MAX_BYTES), b""), what)


def _blanked(path: str, lines: Iterable[bytes], what: Selected) -> Iterator[bytes]:
    """The lines of a record's file, without what secrets were not known as such when it was written."""
    for line in lines:
        if what.blanker and path.endswith(layout.RUN_REQUESTS):
            line = what.blanker.text(line.decode("latin-1")).encode("latin-1")
        elif what.blanker and path.endswith(".json"):
            with suppress(BadInput):
                header = jsontext.parse(line)
                words = [each.text for each in Node(header)["command"]]
                if (blanked := secrets.blank_command(words)) != words:
                    line = json.dumps({**header, "command": blanked}).encode() + b"\n"
        yield line


def _hashed(chunks: Iterable[bytes], running: "hashlib._Hash") -> Iterator[bytes]:
    for chunk in chunks:
        running.update(chunk)
        yield chunk


def _path(checksum_line: bytes) -> bytes:
    return checksum_line[66:]
