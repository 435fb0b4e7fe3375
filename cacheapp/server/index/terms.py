"""Turns replies and queries into the terms that full-text search matches.

SQLite's tokenizer finds words between spaces and drops punctuation. So each reply is also indexed
under extra terms: pairs of characters for scripts without spaces, and a term for each symbol.
"""

import re
import string
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from itertools import accumulate, filterfalse
from operator import add
from typing import NamedTuple

MAX_QUERY = 500
_MAX_SYMBOLS = 4
_FEW_SYMBOLS = 30

_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Myanmar, Khmer
    "\u3005-\u3007\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"  # CJK
)
_UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
_LETTER_BEYOND_ASCII = re.compile(r"[^\W\x00-\x7f]").search
_PHRASE_OR_WORD = re.compile(r'(?<!\S)"([^"]+)"(?!\S)|(?<!\S)"(?=\w[^"]*$)(\S+)|\S+')
# Accents, the vowel marks of Hebrew and Arabic, and variation selectors: people type words without them.
_OPTIONAL_MARKS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u065f\u0670\ufe00-\ufe0f]")
# A private-use character, so that no ordinary word begins like a symbol's term.
_SYMBOL = "\ue000{:x}"
_GAP = " \ue000 "
_QUOTED = re.compile(r'(?<!\S)[“”„«»＂「"]([^“”„«»＂「」"]+)[“”«»＂」"](?!\S)')
_PUNCTUATION = [(mark, _SYMBOL.format(ord(mark))) for mark in string.punctuation]


_ASCII_SPACES = bytes(byte if byte > 127 or chr(byte).isalnum() else 32 for byte in range(256))


class Phrase(NamedTuple):
    """Terms that occur in a row. If it is `unfinished`, the last is only the start of one."""

    text: str
    unfinished: bool

    @property
    def pattern(self) -> str:
        """How it occurs in what `words` gives."""
        return f" {' '.join(self.text.split())}{'' if self.unfinished else ' '}"


class SearchText(NamedTuple):
    """A row of a search table: the reply and the prompt, each with its extra terms."""

    text: str
    extra: str
    prompt: str = ""
    prompt_extra: str = ""


@dataclass(frozen=True, slots=True)
class Word:
    """A typed word, or words in quotes. A text must have every phrase, and hold each literal, symbols and all.

    `shared` are the marks of the shared prompts that match it. A row that has such a mark matches too.
    """

    typed: str
    phrases: list[Phrase]
    literals: list[str]
    shared: Sequence[str] = ()

    def matches(self, text: str, extra: str) -> bool:
        lowered = (text.lower(), extra)
        if not all(any(literal in each for each in lowered) for literal in self.literals):
            return False
        # Splitting a text into terms is slow, and most rows can be decided without it.
        plain = f" {lowered[0]} {extra} "
        doubtful = [phrase for phrase in self.phrases if phrase.pattern not in plain]
        if not all(term in plain for phrase in doubtful for term in phrase.text.split()):
            return False
        found = words(text, extra) if doubtful else ""
        return all(phrase.pattern in found for phrase in doubtful)


@dataclass(frozen=True, slots=True)
class Query:
    """An entry must match every word, in its reply or its prompt as `scope` allows: `reply`, `prompt` or `all`."""

    words: list[Word]
    scope: str = "reply"

    @property
    def sides(self) -> list[tuple[str, str]]:
        """The columns to search: a text's, and that of its extra terms."""
        return [("text", "extra")] * (self.scope != "prompt") + [("prompt", "prompt_extra")] * (self.scope != "reply")

    def finished(self) -> "Query":
        """The query with its last word taken as whole: a subset of the matches, far quicker to find."""
        whole = (replace(word, phrases=[Phrase(each.text, False) for each in word.phrases]) for word in self.words)
        return replace(self, words=list(whole))

    def matches(self, row: SearchText) -> bool:
        """Whether one row matches. The search tables give the same answer for all rows at once."""
        return bool(self.words) and all(
            any(word.matches(getattr(row, text), getattr(row, extra)) for text, extra in self.sides)
            or any(mark in row.prompt_extra for mark in word.shared)
            for word in self.words
        )


def mark(number: int) -> str:
    """A term that stands for a hash, and that no search can spell by chance."""
    return f"\ue000z{number & 0xFFFFFFFFFFFF:012x}"


HAS_REQUEST = mark(0)
"""Every row of an entry that keeps its request has this mark."""


def of_mark(term: str) -> Query:
    return Query([Word(term, [Phrase(term, unfinished=False)], [])], "prompt")


def words(text: str, extra: str) -> str:
    """Every term of a reply in order, each between spaces, as SQLite's tokenizer would find them."""
    pieces = (piece if piece.isascii() else _bare(piece) for piece in f"{text}{_GAP}{extra}".split())
    return f" {' '.join(' '.join(pieces).lower().encode().translate(_ASCII_SPACES).decode().split())} "


def _bare(piece: str) -> str:
    if piece[0] == _SYMBOL[0] and (len(piece) == 1 or (piece[1:].isalnum() and piece[1:].isascii())):
        return piece
    folded = _fold(piece)
    return folded.translate({ord(symbol): " " for symbol in _symbols(folded) if symbol != _SYMBOL[0]})


def extra_terms(text: str) -> str:
    terms = [term for mark, term in _PUNCTUATION if mark in text]
    if not text.isascii():
        folded = _fold(_GAP.join(map(_worth_folding, filterfalse(str.isascii, text.split("\n\n")))))
        symbols = [symbol for symbol in _symbols(folded) if symbol != _SYMBOL[0]]
        terms += [_SYMBOL.format(ord(symbol)) for symbol in symbols if not symbol.isascii() or symbol not in text]
        terms += [_segment(folded, symbols), _GAP, folded] if _UNSPACED_RUN.search(folded) else [folded]
    return " ".join(terms)


def _worth_folding(paragraph: str) -> str:
    """Its words that are not ASCII. A phrase can run from such a letter into plain words, so then all of it."""
    return paragraph if _LETTER_BEYOND_ASCII(paragraph) else _GAP.join(filterfalse(str.isascii, paragraph.split()))


def parse(text: str, *, shortest_prefix: int, scope: str = "reply") -> Query:
    """Parse a search. Every word must occur, and the last may be unfinished. Words in quotes must occur together."""
    text = _QUOTED.sub(r'"\1"', text.replace("\0", " "))
    found, made = list(_PHRASE_OR_WORD.finditer(text)), {}
    for match in found:
        typed = match[1] if match[1] and match[1].strip() else match[2] or match[0]
        folded = _fold(typed)
        symbols = _symbols(folded)
        phrases = [Phrase(_SYMBOL.format(ord(symbol)), False) for symbol in symbols[:_MAX_SYMBOLS]]
        if piece := _segment(folded, symbols).strip():
            unfinished = match is found[-1] and not match[1] and len(piece) >= shortest_prefix
            phrases.insert(0, Phrase(piece, unfinished or bool(_UNSPACED_RUN.match(piece[-1]))))
        shortest = 2 if len(symbols) <= _MAX_SYMBOLS else 1
        literals = [piece for piece in folded.split() if len(piece) >= shortest and _symbols(piece)]
        if phrases:
            made[tuple(phrases), tuple(literals)] = Word(typed, phrases, literals)
    return Query(list(made.values()), scope)


def occurrences(text: str, words: Iterable[str]) -> Iterator[tuple[int, int]]:
    """Where any of the words starts and ends in a text. As in a search, accents and case do not matter."""
    if not (wanted := sorted(filter(None, map(_fold, words)), key=len, reverse=True)):
        return
    ends: Sequence[int] = range(1, len(text) + 1)
    folded = text.lower()
    if not text.isascii():
        letters = list(map(_fold_one, text))
        folded, ends = "".join(letters), list(accumulate(map(len, letters)))
    for match in re.finditer("|".join(map(re.escape, wanted)), folded):
        start = bisect_right(ends, match.start())
        yield start, max(start + 1, bisect_right(ends, match.end()))


def _fold(text: str) -> str:
    bare = _OPTIONAL_MARKS.sub("", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", bare).replace("’", "'")


_fold_one = lru_cache(maxsize=8192)(_fold)


def _symbols(text: str) -> list[str]:
    others = filterfalse(str.isspace, filterfalse(str.isalnum, set(text)))
    return sorted(character for character in others if unicodedata.category(character)[0] != "M")


def _segment(text: str, symbols: list[str]) -> str:
    """A run such as ABC becomes AB BC C, so any part of it is a phrase whose last term is a prefix."""

    def pairs(run: re.Match[str]) -> str:
        characters = run[0]
        return f" {' '.join(map(add, characters, characters[1:]))} {characters[-1]} "

    if len(symbols) > _FEW_SYMBOLS:
        text = text.translate(dict.fromkeys(map(ord, symbols), " "))
    else:
        text = reduce(lambda rest, symbol: rest.replace(symbol, " "), symbols, text)
    return _UNSPACED_RUN.sub(pairs, text)
