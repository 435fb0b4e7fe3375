"""Unpacks a request's body, so that its key does not depend on how it was compressed."""

import gzip
import io
import zlib

from cacheapp.core.limits import MAX_BYTES


def decoded(encoding: str | None, body: bytes) -> bytes:
    """The body as it came if it cannot be unpacked within the limit. It then reads as no JSON."""
    if not encoding:
        return body
    import zstandard

    readers = {
        "gzip": lambda: gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BYTES + 1),
        "deflate": lambda: zlib.decompressobj().decompress(body, MAX_BYTES + 1),
        "zstd": lambda: zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True).read(MAX_BYTES + 1),
    }
    try:
        data = readers.get(encoding.strip().lower(), lambda: body)()
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        return body
    return data if len(data) <= MAX_BYTES else body
