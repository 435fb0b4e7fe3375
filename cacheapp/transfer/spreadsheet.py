"""Rows of CSV in which text stays text, whatever spreadsheet opens them."""

import csv
import io
import re
from collections.abc import Iterable

_READ_AS_NUMBER = re.compile(r"(?i)\s*(?:[\d(.$][\d\s.,:/%()e-]*|true|false)\s*").fullmatch
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def heading(names: Iterable[str]) -> bytes:
    # Without the byte order mark, Excel reads UTF-8 as the local code page.
    return b"\xef\xbb\xbf" + row(names)


def as_text(text: str | None) -> str | None:
    """A leading apostrophe keeps a spreadsheet from running a cell as a formula, or making a number or date of it."""
    if text and (text.lstrip().startswith(_FORMULA_STARTS) or text[0] in "\t\r" or _READ_AS_NUMBER(text)):
        return f"'{text}"
    return text


def row(cells: Iterable[object]) -> bytes:
    # Every cell is quoted, so that a spreadsheet which splits at semicolons cannot start one in mid-text.
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(cells)
    return line.getvalue().encode("utf-8", "backslashreplace")
