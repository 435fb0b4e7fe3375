"""Recognises the images and audio that a request or a reply holds as base64, by their first bytes alone."""

import base64
import binascii
import re
from collections.abc import Iterator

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
    start = decode(encoded[:24]) if _IS_ENCODED(encoded) else b""
    return next((name for pattern, name in _STARTS.items() if start and re.match(pattern, start, re.DOTALL)), None)


def find(json_text: str) -> Iterator[str]:
    """The base64 of each image, sound or PDF among the strings of some JSON."""
    return (match[0] for match in _ENCODED.finditer(json_text.replace("\\/", "/")) if type_of(match[0]))


def decode(encoded: str) -> bytes:
    try:
        return base64.urlsafe_b64decode(encoded + "==")
    except binascii.Error:
        return b""
