"""Strict JSON, read within the limits on size and nesting."""

import json
import math
import re
from array import array
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NoReturn

from cacheapp.core.errors import BadInput
from cacheapp.core.limits import BYTES_LIMIT, JSON_LIMIT, MAX_BYTES, MAX_INTEGER, MAX_JSON_DEPTH, MAX_JSON_WEIGHT

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_STRING_OR_MARK = re.compile(_STRING.pattern + r"|[\[\]{},]", re.DOTALL).search
_ONE_ESCAPE = re.compile(r"\\\\|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[0-9a-fA-F]{4}|\\u[0-9a-fA-F]{4}")
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])++')
_STEPS, _NOT_BRACKETS = bytes.maketrans(b"[{]}", b"\1\1\xff\xff"), bytes(set(range(256)) - set(b"[{]}"))


def parse(text: str | bytes, *, max_bytes: int = MAX_BYTES, numbers: bool = True) -> Any:
    """Parse JSON, or raise `BadInput` with a phrase such as "not valid JSON: ...".

    With `numbers` false they are left as text, so that one too large for Python is no fault.
    """
    return _parse(text, max_bytes, _decode if numbers else _decode_leaving_numbers)


def parse_loosely(text: str | bytes, on_object: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """JSON as Python programs write it, where NaN and the infinities occur. Those read as None."""
    return _parse(text, MAX_BYTES, _decode_loosely if on_object is None else _loose_decoder(on_object))


def object_parser(
    make: Callable[[list[tuple[str, Any]]], Any], not_finite: Callable[[str], Any]
) -> Callable[[bytes], Any]:
    """A parser that builds each object from its pairs with `make`, which may raise `ValueError`.

    `not_finite` is given the spelling of each NaN or infinity, and returns what stands for it.
    """

    def number(digits: str) -> Any:
        return value if math.isfinite(value := float(digits)) else not_finite(digits)

    decode = json.JSONDecoder(object_pairs_hook=make, parse_constant=not_finite, parse_float=number).decode
    return lambda text: _parse(text, MAX_BYTES, decode)


def _parse(text: str | bytes, max_bytes: int, decode: Callable[[str], Any]) -> Any:
    if len(text) > max_bytes:
        limit = BYTES_LIMIT if max_bytes == MAX_BYTES else f"the limit of {max_bytes:,} bytes"
        raise BadInput(f"larger than {limit}", "too-large")
    try:
        if isinstance(text, bytes):
            text = text.decode(json.detect_encoding(text))
        _check_shape(text)
        return decode(text)
    except BadInput:
        raise
    except ValueError as error:
        raise BadInput(f"not valid JSON: {error}") from None


def parses(text: str) -> bool:
    try:
        parse(text, numbers=False)
    except BadInput:
        return False
    return True


def array_items(read: Callable[[int], str], longest: int) -> Iterator[str]:
    """The text of each item of a JSON array, which is read piece by piece. Raises `BadInput` as `parse` does."""
    text, start, at, depth = "", 0, 0, 0
    while True:
        mark = _STRING_OR_MARK(text, at)
        if mark is None or (mark.end() == len(text) and mark[0][0] == '"') or text[mark.end() : mark.end() + 2] == "\\":
            if len(text) - start > longest:
                raise BadInput(f"an array with an item larger than {BYTES_LIMIT}", "too-large")
            if not (more := read(max(1 << 16, len(text) - start))):
                raise BadInput("not valid JSON: the array has no end")
            text, start, at = text[start:] + more, 0, at - start
            continue
        at, depth = mark.end(), depth + (mark[0] in "[{") - (mark[0] in "]}")
        if depth == 0 or (depth == 1 and mark[0] in "[,"):
            if mark[0] != "[" and (item := text[start : mark.start()].strip()):
                yield item
            start = at
        if depth == 0:
            if (text[at:] + read(1 << 16)).strip():
                raise BadInput("not valid JSON: there is more after the array's end")
            return


def dump(value: object, *, indent: int | None = None) -> str:
    """JSON that can always be encoded as UTF-8: a lone surrogate is written as its escape."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, indent=indent)
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def pieces(fields: dict[str, Any]) -> Iterator[str]:
    """An object as indented JSON. A field that is an iterator is a list, and is written item by item."""
    for place, (name, field) in enumerate(fields.items()):
        yield f"{',' if place else '{'}\n  {json.dumps(name)}: "
        if isinstance(field, Iterator):
            count = 0
            for count, item in enumerate(field, 1):
                yield f"{',' if count > 1 else '['}\n    {json.dumps(item)}"
            yield "\n  ]" if count else "[]"
        else:
            yield json.dumps(field, indent=2).replace("\n", "\n  ")
    yield "\n}\n" if fields else "{}\n"


def unescape(text: str) -> str:
    """Text with JSON's escapes undone, as a reader of its strings gets it."""
    return _ESCAPES.sub(lambda match: Node(json.loads(f'"{match[0]}"')).text, text) if "\\" in text else text


def with_letters(text: str) -> str:
    """JSON with its escaped letters written out, as in `Zürich`. It is still the same JSON."""

    def written_out(match: re.Match[str]) -> str:
        plain = unescape(match[0])
        return plain if plain.isprintable() and not {'"', "\\", "\ufffd"} & set(plain) else match[0]

    return _ONE_ESCAPE.sub(written_out, text)


def check_weight(text: str) -> str:
    """Refuse too many values before the parser builds any of them. Returns the text without its strings."""
    skeleton, strings = _STRING.subn("", text)
    # The names of fields repeat, and are then shared.
    own_strings = max(0, strings - skeleton.count(":") * 3 // 4)
    if skeleton.count(",") + 2 * own_strings + 4 * (skeleton.count("[") + skeleton.count("{")) > MAX_JSON_WEIGHT:
        raise BadInput(f"past {JSON_LIMIT}", "too-large")
    return skeleton


def _check_shape(text: str) -> None:
    if len(text) < MAX_JSON_WEIGHT // 4 and text.count("[") + text.count("{") <= MAX_JSON_DEPTH:
        return
    brackets = check_weight(text).encode("ascii", "ignore").translate(_STEPS, _NOT_BRACKETS)
    if max(accumulate(array("b", brackets[: MAX_JSON_WEIGHT // 2])), default=0) > MAX_JSON_DEPTH:
        raise BadInput(f"nested past the limit of {MAX_JSON_DEPTH} levels", "too-large")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


def _finite_or_none(digits: str) -> float | None:
    return number if math.isfinite(number := float(digits)) else None


def _finite(digits: str) -> float:
    if not math.isfinite(number := float(digits)):
        raise ValueError(f"{digits:.20} is too large a number")
    return number


def _loose_decoder(on_object: Callable[[dict[str, Any]], Any] | None) -> Callable[[str], Any]:
    return json.JSONDecoder(object_hook=on_object, parse_constant=lambda name: None, parse_float=_finite_or_none).decode


_decode_loosely = _loose_decoder(None)
_decode = json.JSONDecoder(parse_constant=_refuse_constant, parse_float=_finite).decode
_decode_leaving_numbers = json.JSONDecoder(parse_constant=_refuse_constant, parse_float=str, parse_int=str).decode


class Node:
    """A place in parsed JSON. What is missing or of the wrong type reads as empty, never as an error."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __getitem__(self, name: str) -> "Node":
        return Node(self.value.get(name) if isinstance(self.value, dict) else None)

    def __iter__(self) -> Iterator["Node"]:
        return map(Node, self.value if isinstance(self.value, list | tuple) else ())

    def __bool__(self) -> bool:
        return bool(self.value)

    @property
    def text(self) -> str:
        if not isinstance(self.value, str):
            return ""
        # A JSON escape can spell half of a surrogate pair, which no page or file can hold.
        if self.value.isascii():
            return self.value
        return self.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    @property
    def count(self) -> int | None:
        """A whole number from 0 up. Some providers write 12 as 12.0."""
        value = self.value
        return int(value) if type(value) in (int, float) and 0 <= value <= MAX_INTEGER and not value % 1 else None

    @property
    def mapping(self) -> dict[str, Any]:
        return self.value if isinstance(self.value, dict) else {}
