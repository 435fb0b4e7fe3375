"""Reads a multipart/form-data request, in which audio and images are uploaded, as plain JSON values."""

import hashlib
from contextlib import suppress
from typing import Any

from cacheapp.core.limits import MAX_BYTES

_MAX_PARTS = 1_000
_MAX_HEAD = 4_096


def parse(content_type: str, body: bytes) -> dict[str, Any] | None:
    """The fields of a form, or None if the body is not a whole one.

    A file reads as its name, size and SHA-256, and a repeated field as a list. The boundary leaves no trace.
    """
    if content_type[:19].lower() != "multipart/form-data" or len(content_type) > _MAX_HEAD or len(body) > MAX_BYTES:
        return None
    # The email package is slow to import, and would read a file line by line, so it is given only headers.
    from email.message import Message

    header = Message()
    header["content-type"] = content_type
    fields: dict[str, list[Any]] = {}
    try:
        if not (boundary := header.get_boundary()):
            return None
        *parts, closing = (b"\r\n" + body).split(b"\r\n--" + boundary.encode(), _MAX_PARTS + 1)
        if len(parts) < 2 or closing.strip() != b"--":
            return None
        for name, value in map(_field, parts[1:]):
            fields.setdefault(name, []).append(value)
    except (ValueError, TypeError):
        return None
    return {name: values[0] if len(values) == 1 else values for name, values in fields.items()}


def _field(part: bytes) -> tuple[str, Any]:
    from email.parser import HeaderParser

    head, separator, data = part.partition(b"\r\n\r\n")
    if not separator or len(head) > _MAX_HEAD or not head.startswith(b"\r\n"):
        raise ValueError("a part has no headers")
    headers = HeaderParser().parsestr(head[2:].decode(errors="backslashreplace"))
    name, filename = headers.get_param("name", header="content-disposition"), headers.get_filename()
    if not isinstance(name, str):
        raise ValueError("a part has no name")
    if filename is None:
        with suppress(UnicodeDecodeError):
            return name, data.decode()
    return name, {"filename": filename, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
