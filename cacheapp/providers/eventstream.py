"""AWS's binary event stream, in which Bedrock sends its streams.

A frame is its length, its headers' length, a CRC of those two, the headers, the payload, and a CRC of all before it.
"""

import base64
import struct
import zlib
from typing import Any

from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node
from cacheapp.providers.base import Stream

MEDIA_TYPE = "application/vnd.amazon.eventstream"

_PRELUDE = struct.Struct(">III")
_SMALLEST_FRAME = _PRELUDE.size + 4
_MAX_FRAMES = 500_000
_MAX_HEADERS = 32
# By a header's type. Bytes and strings, 6 and 7, give their own length.
_VALUE_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}


def split(body: bytes) -> Stream:
    """Each event as `{type: payload}`, a `chunk` as the model's own JSON inside it, and an exception as an error."""
    events: list[Node] = []
    start = 0
    while start < len(body):
        if len(events) == _MAX_FRAMES:
            raise BadInput(f"past the limit of {_MAX_FRAMES:,} events", "too-large")
        try:
            headers, payload, start = _frame(body, start)
            events.append(Node(_event(headers, payload)))
        except (ValueError, LookupError, struct.error):
            return Stream(events, cut_off=True)
    return Stream(events)


def payload_parts(body: bytes) -> bytes | None:
    """A model's own stream, which SageMaker sends cut into frames. None for any other body, or one that failed."""
    parts, start = list[bytes](), 0
    while start < len(body) and len(parts) < _MAX_FRAMES:
        try:
            headers, payload, start = _frame(body, start)
        except (ValueError, LookupError, struct.error):
            return None
        if headers.get(b":event-type") != b"PayloadPart":
            return None
        parts.append(payload)
    return b"".join(parts) if parts and start == len(body) else None


def ends_a_frame(body: bytes) -> bool:
    """Whether `body`, which starts with a frame, also ends with one."""
    start = 0
    while start < len(body):
        start += max(int.from_bytes(body[start : start + 4]), _SMALLEST_FRAME)
    return start == len(body)


def exception(payload: bytes) -> bytes:
    """A frame that AWS's SDKs raise as an error, with the `message` of the JSON payload."""
    fields = {
        b":message-type": b"exception",
        b":exception-type": b"modelStreamErrorException",
        b":content-type": b"application/json",
    }
    headers = b"".join(
        bytes([len(name)]) + name + b"\7" + len(text).to_bytes(2) + text for name, text in fields.items()
    )
    lengths = struct.pack(">II", _SMALLEST_FRAME + len(headers) + len(payload), len(headers))
    frame = lengths + zlib.crc32(lengths).to_bytes(4) + headers + payload
    return frame + zlib.crc32(frame).to_bytes(4)


def _frame(body: bytes, start: int) -> tuple[dict[bytes, bytes], bytes, int]:
    """The headers and payload of the frame at `start`, and where the next one starts."""
    length, headers_length, checksum = _PRELUDE.unpack_from(body, start)
    frame = body[start : start + length]
    if not _SMALLEST_FRAME + headers_length <= length == len(frame):
        raise ValueError("a frame is cut short")
    if zlib.crc32(frame[:8]) != checksum or zlib.crc32(frame[:-4]) != int.from_bytes(frame[-4:]):
        raise ValueError("a frame fails its checksum")
    payload_start = _PRELUDE.size + headers_length
    return _headers(frame[_PRELUDE.size : payload_start]), frame[payload_start:-4], start + length


def _headers(data: bytes) -> dict[bytes, bytes]:
    headers: dict[bytes, bytes] = {}
    at = 0
    for _ in range(_MAX_HEADERS):
        if at == len(data):
            return headers
        name_end = at + 1 + data[at]
        name, kind, at = data[at + 1 : name_end], data[name_end], name_end + 1
        if kind in (6, 7):
            size, at = int.from_bytes(data[at : at + 2]), at + 2
        else:
            size = _VALUE_SIZES[kind]
        headers[name], at = data[at : at + size], at + size
    raise ValueError("a frame has too many headers")


def _event(headers: dict[bytes, bytes], payload: bytes) -> Any:
    kind = headers.get(b":event-type", b"").decode()
    if headers.get(b":message-type", b"event") != b"event" or kind.endswith("Exception"):
        return {"error": payload.decode(errors="replace") or True}
    value = jsontext.parse_loosely(payload or b"{}")
    return jsontext.parse_loosely(base64.b64decode(Node(value)["bytes"].text)) if kind == "chunk" else {kind: value}
