"""harnessr's hash of an R value, for the Python value that stands for it.

A list is an unnamed R list, a dict a named one, and a tuple (in JSON, `{"$vector": [...]}`) an
atomic vector. An int is an R integer and a float a double, so 42 and 42.0 hash differently.
"""

import hashlib
import math
import struct
from collections.abc import Iterator, Mapping, Sequence

import xxhash

from cacheapp.core.errors import BadInput
from cacheapp.core.limits import MAX_INTEGER

_MAX_DEPTH = 32
_ESCAPES = {0x01: "\x031", 0x02: "\x032", 0x03: "\x03\x03"}


def current_hash(value: object) -> str:
    return hashlib.sha256(_flat_bytes(value)).hexdigest()


def legacy_hash(value: object) -> str:
    """XXH64 of the flat string as R serialises it, without the file header."""
    data = _flat_bytes(value)
    flags = 0x40009 if data.isascii() else 0x8009
    return xxhash.xxh64(struct.pack(">4i", 16, 1, flags, len(data)) + data).hexdigest()


def _flat_bytes(value: object) -> bytes:
    try:
        return "\x01".join(_lines(value, "", 0)).encode()
    except UnicodeEncodeError:
        raise BadInput("The request holds half of a surrogate pair, which is not Unicode.") from None


def _lines(value: object, path: str, depth: int) -> Iterator[str]:
    if depth > _MAX_DEPTH:
        raise BadInput(f"The request is nested past the limit of {_MAX_DEPTH} levels, where R stops reading.")
    if isinstance(value, Mapping) and value.keys() == {"$vector"} and isinstance(value["$vector"], list):
        value = tuple(value["$vector"])
    if value is None:
        yield f"{path}=<null>"
    elif isinstance(value, Mapping | list):
        yield f"{path}=<list:{len(value)}>" if value else f"{path}=<empty:list>"
        items = value.items() if isinstance(value, Mapping) else (("", item) for item in value)
        for position, (name, item) in enumerate(items, 1):
            if not isinstance(name, str):
                raise BadInput(f"The name {name!r:.40} at {path or '/'} is not a string.")
            yield from _lines(item, f"{path}/{_escape(name) or position}", depth + 1)
    else:
        kind, texts = _vector(value if isinstance(value, tuple) else (value,), path)
        yield f"{path}={kind}:" + "\x02".join(texts)


def _vector(items: Sequence[object], path: str) -> tuple[str, list[str]]:
    if len(texts := [_escape(item) for item in items if isinstance(item, str)]) == len(items):
        return "character", texts
    if all(isinstance(item, bool) for item in items):
        return "logical", ["TRUE" if item else "FALSE" for item in items]
    numbers = [item for item in items if isinstance(item, int | float) and not isinstance(item, bool)]
    if len(numbers) < len(items):
        raise BadInput(
            f"R has no value like {items if len(items) > 1 else items[0]!r:.60} (at {path or '/'}). "
            "Use strings, numbers, booleans, None, lists, dicts, or tuples of one type."
        )
    if all(isinstance(number, int) and abs(number) <= MAX_INTEGER for number in numbers):
        return "integer", [str(int(number)) for number in numbers]
    try:
        return "numeric", [format_double(float(number)) for number in numbers]
    except OverflowError:
        raise BadInput(f"The number at {path or '/'} is too large for R.") from None


def _escape(text: str) -> str:
    return text.translate(_ESCAPES) if "\x01" in text or "\x02" in text or "\x03" in text else text


def format_double(number: float) -> str:
    """The fewest digits that match at 15 significant ones; fixed notation unless scientific is shorter."""
    if math.isnan(number):
        return "NaN"
    if math.isinf(number):
        return "Inf" if number > 0 else "-Inf"
    if number == 0:
        return "0"
    mantissa, exponent = f"{number:.14e}".split("e")
    mantissa = mantissa.rstrip("0").rstrip(".")
    decimals = len(mantissa.partition(".")[2]) - int(exponent)
    fixed, scientific = f"{number:.{max(decimals, 0)}f}", f"{mantissa}e{exponent}"
    return fixed if len(fixed) <= len(scientific) else scientific
