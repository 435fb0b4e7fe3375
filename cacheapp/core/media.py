"""Recognises images and audio by their first bytes, and describes one in a line that differs whenever its bytes do."""

import base64
import binascii
import hashlib
import re
from collections.abc import Iterator

from cacheapp.core import wording

_STARTS = {
    rb"\x89PNG": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8": "image/gif",
    rb"RIFF....WEBP": "image/webp",
    rb"RIFF....WAVE": "audio/wav",
    rb"ID3|\xff[\xf2\xf3\xfa\xfb]": "audio/mpeg",
    rb"OggS": "audio/ogg",
    rb"fLaC": "audio/flac",
    rb"%PDF": "application/pdf",
}
_ENCODED = re.compile(r"(?:(?<=\")|(?<=;base64,))[A-Za-z0-9+/_-]{40,}+={0,2}(?=\")")
_IS_ENCODED = re.compile(r"[A-Za-z0-9+/_-]{40,}+={0,2}").fullmatch


def type_of(encoded: str) -> str | None:
    """The media type of base64 data. None for any other text, and for a kind that could run, such as SVG."""
    return sniff(decode(encoded[:24])) if _IS_ENCODED(encoded) else None


def sniff(data: bytes) -> str | None:
    return next((name for pattern, name in _STARTS.items() if re.match(pattern, data, re.DOTALL)), None)


def find(json_text: str) -> Iterator[str]:
    """The base64 of each image, sound or PDF among the strings of some JSON."""
    return (match[0] for match in _ENCODED.finditer(json_text.replace("\\/", "/")) if type_of(match[0]))


def decode(encoded: str) -> bytes:
    try:
        return base64.urlsafe_b64decode(encoded + "==")
    except binascii.Error:
        return b""


def describe(kind: str, data: bytes) -> str:
    """Such as "image/png, 48.2 kB, hash 1a2b3c4d". Where `kind` is no full media type, the bytes may tell it."""
    if "/" not in kind:
        kind = sniff(data) or kind or "data"
    return f"{kind:.60}, {wording.size(len(data))}, hash {_hash(data)}"


def encoded(kind: str, *pieces: str) -> str:
    """Describes what came as base64, perhaps in a stream's pieces."""
    return describe(kind, b"".join(map(_decoded_or_plain, pieces)))


def linked(kind: str, url: str) -> str:
    """Describes what a URL holds or points to. The URL is not shown, since it may be signed."""
    if url.startswith("data:"):
        head, _, data = url.removeprefix("data:").partition(",")
        return encoded(head.partition(";")[0] or kind, data)
    return f"{kind:.60} at a URL, hash {_hash(url.encode())}"


def _decoded_or_plain(text: str) -> bytes:
    try:
        return base64.b64decode(text, altchars=b"-_" if "-" in text or "_" in text else None, validate=True)
    except ValueError:
        return text.encode()


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]
