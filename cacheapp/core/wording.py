"""Figures as people read them, the same on pages and in the terminal."""

import re
import unicodedata
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal

from cacheapp.core.errors import BadInput


def counted(count: int, one: str = "entry", many: str | None = None) -> str:
    plural = many or (f"{one[:-1]}ies" if one.endswith("ry") else f"{one}s")
    return f"{count:,} {one if count == 1 else plural}"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.{0 if unit == 'B' or count >= 99.95 else 1}f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def compact(count: float) -> str:
    if count < 100_000:
        return f"{count:,.0f}"
    for unit in ("k", "M", "B"):
        count /= 1000
        if count < 999.5:
            return f"{count:.3g}{unit}"
    return f"{count:,.0f}B"


def rate(share: float | None) -> str:
    """A share as a percentage. It is never rounded to 0% or 100% unless it is exactly that."""
    if share is None:
        return "not recorded"
    if share in (0, 1):
        return f"{share:.0%}"
    return f"{min(max(share, 0.001), 0.999):.1%}"


def dollars(amount: Decimal | float | None) -> str:
    if amount is None:
        return "unknown"
    if 0 < amount < 0.0001:
        return "<$0.0001"
    return f"${amount:,.4f}" if 0 < amount < 0.1 else f"${amount:,.2f}"


def price(amount: float) -> str:
    """A price as it was set, with all its digits."""
    return f"${Decimal(str(amount)).normalize():,f}"


def parse_dollars(text: str, example: str = "5") -> float:
    """An amount as people type it, such as 0.15 or $1,000."""
    if re.fullmatch(r"\$?(\d{1,9}|[1-9]\d{0,2}(,\d{3}){1,2})?(\.\d*)?(e-\d\d?)?", text := text.strip(), re.ASCII):
        with suppress(ValueError):
            return float(text.removeprefix("$").replace(",", ""))
    raise BadInput(f"{text!r:.40} is not an amount. Give the dollars, such as {example}.")


def moment(when: datetime | float) -> datetime:
    return when if isinstance(when, datetime) else datetime.fromtimestamp(when, UTC)


def day(when: datetime | float) -> str:
    return moment(when).date().isoformat()


def minute(when: datetime | float) -> str:
    return f"{day(when)} {moment(when):%H:%M} UTC"


def second(when: datetime | float) -> str:
    return f"{day(when)} {moment(when):%H:%M:%S} UTC"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


def printable(text: str) -> str:
    """One line that a terminal shows as it is: every control or format character is an escape."""
    return "".join(
        character.encode("unicode_escape").decode()
        if unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp") or character >= "\U000e0000"
        else character
        for character in text
    )
