"""A harnessr recording (`hr_trace_save()`), and what it says about a cache's entries."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cacheapp.audit import rules
from cacheapp.core import jsontext, storing
from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node
from cacheapp.core.jsontypes import parse_time, whole_number
from cacheapp.core.limits import MIB
from cacheapp.core.reply import Entry, Reply, Usage
from cacheapp.core.request import Request
from cacheapp.formats.interface import Problem

MAX_BYTES = 128 * MIB

_NUMBER = re.compile(r"-?\d{1,18}(\.\d{1,30})?([eE][-+]?\d{1,2})?", re.ASCII).fullmatch
# How jsonlite writes R's NULL and NA, unless told otherwise.
_ABSENT: tuple[object, ...] = (None, {}, [], "NA")


@dataclass(frozen=True, slots=True)
class Step:
    """One call. `key` is None where the recording does not say enough to recompute it."""

    number: int
    reply: Reply
    prompt: Any
    started: float | None
    identity: str
    """The same for the same step in any copy of the recording, or a longer one of the same run."""
    key: str | None = None
    legacy_key: str | None = None

    @property
    def match(self) -> str:
        return text_match(self.reply.model, self.reply.text)


@dataclass(frozen=True, slots=True)
class Coverage:
    steps: int
    vouched: int
    """Entries whose reply the recording confirms. `by_text` of them matched by model and text, not by key."""
    by_text: int
    not_vouched: int


def parse(data: bytes, name: str) -> list[Step]:
    try:
        body = Node(jsontext.parse(data, max_bytes=MAX_BYTES))
    except BadInput as error:
        raise BadInput(f"The recording {name} is {error}.", error.code) from None
    if not isinstance(body["steps"].value, list):
        raise BadInput(f"{name} is not a harnessr recording: it has no list of `steps`.")
    steps = []
    for number, step in enumerate(body["steps"], 1):
        try:
            if "prompt" in step.mapping or "response" in step.mapping:
                steps.append(_step(number, step, body["run_id"].text))
        except BadInput as error:
            raise BadInput(f"Step {number} of the recording {name}: {error}") from None
    if not steps:
        raise BadInput(f"The recording {name} has no step with a `prompt` or a `response`.")
    return steps


def text_match(model: str | None, text: str) -> str:
    return hashlib.sha256(json.dumps([model, text]).encode()).hexdigest()


def answering_key(step: Step, exists: Callable[[str], bool]) -> str | None:
    """The key of the entry that a rerun of the step would get, in harnessr's order."""
    return next((key for key in (step.key, step.legacy_key) if key and exists(key)), None)


def differs(steps: Iterable[Step], entry: Entry) -> Problem | None:
    """Compare an entry with the steps that have its key."""
    for step in steps:
        if step.reply.text != entry.reply.text:
            texts = "got {}, but the cache has {}".format(*rules.quoted_difference(step.reply.text, entry.reply.text))
            return "differs-from-recording", f"Step {step.number} {texts}."
    return None


class StepMatcher:
    """A recording's steps, arranged to be checked against the entries of one cache."""

    def __init__(self, steps: list[Step], exists: Callable[[str], bool]) -> None:
        self.by_key: dict[str, list[Step]] = defaultdict(list)
        self._by_text: dict[str, set[str]] = defaultdict(set)
        for step in comparable(steps):
            if step.key is None:
                self._by_text[step.match].add(jsontext.dump(step.prompt))
            elif key := answering_key(step, exists):
                self.by_key[key].append(step)
        self._claimed: Counter[str] = Counter()

    @property
    def needs_text(self) -> bool:
        return bool(self._by_text)

    def claims(self, match: str) -> bool:
        """Match an entry to a recorded prompt. One prompt vouches for only one entry."""
        if self._claimed[match] >= len(self._by_text.get(match, ())):
            return False
        self._claimed[match] += 1
        return True


def comparable(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps whose reply a cache would have stored or served."""
    for step in steps:
        with suppress(BadInput):
            if not step.reply.cached:
                storing.check_storable(step.reply)
            if step.reply.ok:
                yield step


def _step(number: int, step: Node, run: str) -> Step:
    for name, kind in (("ok", bool), ("cached", bool), ("response", str), ("model", str), ("prompt", list | str)):
        if step[name].value is not None and not isinstance(step[name].value, kind):
            raise BadInput(f"`{name}` cannot be {step[name].value!r:.40}.")
    reply = Reply(
        text=step["response"].text,
        model=step["model"].text or None,
        finish_reason=step["finish_reason"].text or None,
        usage=Usage(_count(step["tokens"], "input"), _count(step["tokens"], "output")),
        ok=step["ok"].value is not False and step["response"].value is not None,
        cached=step["cached"].value is True,
    )
    started = parse_time(step["started_utc"].text) if step["started_utc"].text else None
    facts = [run, number, started, step["prompt"].value, reply.text]
    identity = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
    request = _request(step)
    keys = (request.key, request.legacy_key) if request else (None, None)
    return Step(number, reply, step["prompt"].value, started, identity, *keys)


def _request(step: Node) -> Request | None:
    """The step's request, or None if the recording does not say enough. A malformed field is an error.

    It must not pass for a step that says too little, since such a step can contradict no entry.
    """
    asked, sent = step["params"], step["params_sent"]
    api, base_url = _string(sent, "api"), _string(sent, "base_url")
    hashes = _string(sent, "schema_hash"), _string(sent, "extra_body_hash")
    options: dict[str, Any] = {
        "model": _string(asked, "model") or step["model"].value,
        "max_output": _count(asked, "max_output"),
        "temperature": _number(sent, "temperature"),
        "schema_name": _string(asked, "schema_name") or "result",
        "effort": _string(asked, "effort"),
        "draw_index": _count(asked, "draw_index") or 0,
    }
    if api in (None, "backend") or base_url is None or any(hashes) or not isinstance(step["prompt"].value, list):
        return None
    messages = [{"role": each["role"].value, "content": each["content"].value} for each in step["prompt"]]
    try:
        return Request(api=str(api), base_url=base_url, messages=messages, **options)
    except BadInput:
        # Such as a prompt with an image. The step can still be matched by model and text.
        return None


def _string(fields: Node, name: str) -> str | None:
    value = fields[name].value
    if value not in _ABSENT and not isinstance(value, str):
        raise BadInput(f"`{name}` must be a string, not {value!r:.40}.")
    return fields[name].text or None


def _number(fields: Node, name: str) -> float | None:
    """A number, which another program may have written as a string."""
    value = fields[name].value
    if value in _ABSENT or value == "":
        return None
    if isinstance(value, str) and _NUMBER(value.strip()):
        return float(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise BadInput(f"`{name}` must be a number, not {value!r:.40}.")
    return value


def _count(fields: Node, name: str) -> int | None:
    return whole_number({name: _number(fields, name)}, name)
