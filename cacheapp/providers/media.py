"""Describes an image or a piece of audio in one line, which differs whenever its bytes do."""

import base64
import hashlib

from cacheapp.core import wording
from cacheapp.core.reply import Parts, Reply

_SIGNATURES = {
    b"\x89PNG": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
    b"ID3": "audio/mpeg",
    b"OggS": "audio/ogg",
    b"fLaC": "audio/flac",
}
_RIFF_FORMS = {b"WEBP": "image/webp", b"WAVE": "audio/wav"}


def describe(kind: str, data: bytes) -> str:
    """Such as "image/png, 48.2 kB, hash 1a2b3c4d". Where `kind` is no full media type, the bytes may tell it."""
    if "/" not in kind:
        known = (name for signature, name in _SIGNATURES.items() if data.startswith(signature))
        kind = next(known, None) or _RIFF_FORMS.get(data[8:12]) or kind or "data"
    return f"{kind:.60}, {wording.size(len(data))}, hash {_hash(data)}"


def encoded(kind: str, *pieces: str) -> str:
    """Describes what came as base64, perhaps in a stream's pieces."""
    return describe(kind, b"".join(map(_decoded, pieces)))


def linked(kind: str, url: str) -> str:
    """Describes what a URL holds or points to. The URL is not shown, since it may be signed."""
    if url.startswith("data:"):
        head, _, data = url.removeprefix("data:").partition(",")
        return encoded(head.partition(";")[0] or kind, data)
    return f"{kind:.60} at a URL, hash {_hash(url.encode())}"


def reply(kind: str, data: bytes) -> Reply:
    """The reply whose whole body is an image or audio."""
    return Reply(parts=Parts(media=(describe(kind, data),)))


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text, altchars=b"-_" if "-" in text or "_" in text else None, validate=True)
    except ValueError:
        return text.encode()


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]
