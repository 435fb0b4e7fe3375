"""A prompt and its reply, laid out for a page within one budget of size. What does not fit is counted."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from django.utils.safestring import SafeString

from cacheapp.core import conversation, jsontext, media
from cacheapp.core.conversation import MEDIA, REASONING, REFUSAL, TEXT, TOOL_CALL, Message, Part
from cacheapp.core.reply import Entry, Reply
from cacheapp.providers import reading
from cacheapp.server.pages import markup

_PAGE_CHARACTERS, _MOST_PARTS = 3_000_000, 3_000
_OPEN_FIRST, _OPEN_LAST = 2, 6
_FOLDED_FROM, _SUMMARY = 1_200, 160


class Media(NamedTuple):
    id: str
    content_type: str
    data: bytes


@dataclass(frozen=True, slots=True)
class ShownPart:
    """A long part has a `summary`, and is folded behind it."""

    kind: str
    name: str
    html: SafeString | None = None
    summary: str = ""
    length: int = 0
    media: Media | None = None
    id: str = ""
    is_error: bool = False


class ShownTurn(NamedTuple):
    role: str
    parts: list[ShownPart]
    name: str


@dataclass(slots=True)
class Layout:
    """The middle of a long conversation is folded, between its opening and its last turns."""

    opening: list[ShownTurn] = field(default_factory=list)
    folded: list[ShownTurn] = field(default_factory=list)
    closing: list[ShownTurn] = field(default_factory=list)
    answer: list[ShownPart] = field(default_factory=list)
    """All of the reply but its first text."""
    left_out: int = 0
    _characters: int = 0
    _parts: int = 0

    def show(self, parts: list[Part], *, fold: bool = True) -> list[ShownPart]:
        shown = []
        for part in parts:
            if self._characters > _PAGE_CHARACTERS or self._parts >= _MOST_PARTS:
                self.left_out += 1
            elif part.kind == MEDIA:
                shown.append(
                    ShownPart(MEDIA, "", media=_media(media.type_of(part.text) or "", media.decode(part.text)))
                )
            else:
                is_prose = part.kind in (TEXT, REASONING, REFUSAL)
                html = markup.render(part.text, "text") if is_prose else markup.best(part.text)
                self._characters += len(html)
                is_long = part.kind == REASONING or (fold and len(part.text) > _FOLDED_FROM)
                summary = " ".join(jsontext.with_letters(part.text[:_SUMMARY]).split()) or "…" if is_long else ""
                facts = len(part.text), None, part.id[:200], part.is_error
                shown.append(ShownPart(part.kind, part.name[:200], html, summary, *facts))
            self._parts += 1
        return shown


def lay_out(prompt: object, reply: Reply) -> Layout:
    turns, layout = conversation.read(prompt), Layout()
    parts = [Part(REASONING, reply.parts.reasoning)] if reply.parts.reasoning else []
    in_body = conversation.answer(reading.plain_body(reply.raw)) if reply.raw else []
    ids = [part.id for part in in_body if part.kind == TOOL_CALL]
    ids = ids if len(ids) == len(reply.parts.tool_calls) else [""] * len(reply.parts.tool_calls)
    parts += [Part(REFUSAL, reply.parts.refusal)] if reply.parts.refusal else []
    parts += [
        Part(TOOL_CALL, call.arguments, call.name, id) for call, id in zip(reply.parts.tool_calls, ids, strict=True)
    ]
    parts += [Part(TEXT, text, f"Choice {number}") for number, text in enumerate(reply.parts.further_choices, 2)]
    layout.answer = layout.show(parts, fold=False) + [ShownPart(MEDIA, "", media=each) for each in _of_reply(reply)]

    def show(chosen: list[Message]) -> list[ShownTurn]:
        shown = (
            ShownTurn(turn.role[:40], layout.show(turn.parts or [Part(TEXT, "")]), turn.name[:80]) for turn in chosen
        )
        return [turn for turn in shown if turn.parts]

    if len(turns) <= _OPEN_FIRST + _OPEN_LAST + 2:
        layout.closing = show(turns[::-1])[::-1]
    else:
        layout.closing, layout.opening = show(turns[-_OPEN_LAST:][::-1])[::-1], show(turns[:_OPEN_FIRST])
        layout.folded = show(turns[_OPEN_FIRST:-_OPEN_LAST])
    return layout


def find_media(entry: Entry, prompt: object, wanted: str) -> Media | None:
    encoded = (part.text for turn in conversation.read(prompt) for part in turn.parts if part.kind == MEDIA)
    asked = (_media(media.type_of(each) or "", media.decode(each)) for each in encoded)
    return next((each for found in (asked, _of_reply(entry.reply)) for each in found if each.id == wanted), None)


def _of_reply(reply: Reply) -> Iterator[Media]:
    if raw := reply.raw if reply.parts.media else None:
        whole = [raw.body] if raw.encoding and media.type_of(raw.body) else []
        for each in islice(whole or media.find(raw.body), _MOST_PARTS):
            yield _media(media.type_of(each) or "", media.decode(each))


def _media(content_type: str, data: bytes) -> Media:
    return Media(hashlib.sha256(data).hexdigest()[:16], content_type, data)
