"""Reads and writes our dataclasses as JSON. Their annotations are the one definition, which REST documents too."""

import dataclasses
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from typing import Annotated, Any, TypeVar, get_args, get_type_hints

import msgspec
from msgspec import Meta

from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node
from cacheapp.core.limits import MAX_INTEGER

T = TypeVar("T")

LAST_MOMENT = 253_402_214_400.0
"""The last day of the year 9999, in Unix seconds. Dates run from 1970 to here."""
MAX_LABEL = 200

_TIME, _LABEL = Meta(extra_json_schema={"type": "string", "format": "date-time"}), Meta(extra={"cut": MAX_LABEL})
APART = Meta(extra_json_schema={"x-apart": True})
"""Marks a field that is not in its object's JSON."""

Time = Annotated[float, _TIME]
"""Unix seconds. In JSON it is ISO 8601."""
Label = Annotated[str, _LABEL]
"""A name, which is cut to `MAX_LABEL` characters when it is read."""
Count = Annotated[int, Meta(ge=0, le=MAX_INTEGER)]
Amount = Annotated[float, Meta(ge=0, le=LAST_MOMENT)]
"""Seconds or dollars."""


def about(description: str) -> Meta:
    return Meta(description=description)


def convert(value: object, kind: type[T]) -> T:
    """Check parsed JSON against a type. Unknown fields are ignored, and a wrong type is `BadInput`."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        raise BadInput(f"`{place:.80}: {problem:.200}." if place else f"{problem:.200}.") from None
    except UnicodeEncodeError:
        raise BadInput("A name holds half of a surrogate pair, which is not Unicode.") from None


def load(kind: type[T], value: object, **apart: object) -> T:
    """Make a dataclass from a stranger's JSON, and from fields that are `APART`. A null is as good as no field."""
    if not isinstance(value, Mapping):
        raise BadInput("It must be a JSON object.")
    body = dict(apart)
    for name, form in _forms(kind).items():  # type: ignore[arg-type]
        if (given := value.get(name)) is not None and form is not APART:
            if form is _TIME:
                body[name] = parse_time(Node(given).text)
            else:
                body[name] = Node(given).text[:MAX_LABEL] if form is _LABEL and type(given) is str else _plain(given)
    return convert(body, kind)


def dump(value: Any) -> dict[str, Any]:
    made = {}
    for name, form in _forms(type(value)).items():  # type: ignore[arg-type]
        if form is not APART:
            held = getattr(value, name)
            made[name] = iso_time(held) if form is _TIME else list(held) if type(held) is tuple else held
    return dict(msgspec.to_builtins(made))


def iso_time(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def parse_time(text: str) -> float:
    """Unix seconds for an ISO 8601 time, which is in UTC unless it says otherwise."""
    try:
        moment = datetime.fromisoformat(text)
        seconds = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        raise BadInput(f"{text!r:.60} is not an ISO 8601 time such as 2026-01-31T09:00:00Z.") from None
    if not 0 <= seconds <= LAST_MOMENT:
        raise BadInput(f"{text!r:.60} is not between the years 1970 and 9999.")
    return seconds


def whole_number(body: Mapping[str, Any], name: str) -> int | None:
    """Read a count from a field. R writes whole numbers as doubles, so 12.0 is as good as 12."""
    value = body.get(name)
    if value is not None and Node(value).count is None:
        raise BadInput(f"`{name}` must be a whole number from 0 to {MAX_INTEGER:,}, not {value!r:.40}.")
    return Node(value).count


def _plain(value: Any) -> Any:
    """With whole numbers as integers, and no half of a surrogate pair, which no page or file can hold."""
    if type(value) is str:
        return value if value.isascii() else Node(value).text
    if type(value) is dict:
        return {_plain(name): _plain(item) for name, item in value.items()}
    if type(value) is list:
        return list(map(_plain, value))
    return int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value


@cache
def _forms(kind: type) -> dict[str, Meta | None]:
    """For each field, how its JSON differs from its value, if it does."""

    def form_of(hint: object) -> Meta | None:
        forms = (form for form in (APART, _TIME, _LABEL) if form is hint)
        return next(forms, None) or next(filter(None, map(form_of, reversed(get_args(hint)))), None)

    hints = get_type_hints(kind, include_extras=True)
    return {field.name: form_of(hints[field.name]) for field in dataclasses.fields(kind)}
