"""Takes the compression off an RDS file, within the limit on unpacked size."""

import bisect
import bz2
import lzma
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from cacheapp.core.errors import Unusable
from cacheapp.core.limits import BYTES_LIMIT, MAX_BYTES, MIB

# `xz -9`, which R uses, needs 65 MiB for its dictionary.
_XZ_MEMORY = 128 * MIB
_MAX_STREAMS = 64
_SALVAGE_BYTES = MIB // 4

_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    b"\x1f\x8b": partial(zlib.decompressobj, 31),
    b"BZh": bz2.BZ2Decompressor,
    b"\xfd7zXZ": partial(lzma.LZMADecompressor, lzma.FORMAT_XZ, _XZ_MEMORY),
}
_UNINSPECTABLE = {b"\x28\xb5\x2f\xfd": "zstd", b"]\x00\x00": "lzma", b"\xffLZMA": "lzma"}
_STREAM_ERRORS = (zlib.error, OSError, lzma.LZMAError)


def unpack(data: bytes) -> tuple[bytes, str | None, bytes]:
    """Return the serialised bytes, how the stream is damaged if it is, and whatever follows the stream.

    R acts on what it reads before it meets the damage. So a damaged stream's good
    part is returned too, for the caller to check for code.
    """
    if len(data) > MAX_BYTES:
        raise Unusable(f"The file is larger than {BYTES_LIMIT}.", "too-large")
    for magic, decompressor in _DECOMPRESSORS.items():
        if data.startswith(magic):
            return _streams(data, magic, decompressor)
    for magic, name in _UNINSPECTABLE.items():
        if data.startswith(magic):
            raise Unusable(f"The file is compressed with {name}, which R may load.", "uninspectable")
    return data, None, b""


def _streams(data: bytes, magic: bytes, decompressor: Callable[[], Any]) -> tuple[bytes, str | None, bytes]:
    """R reads streams that follow one another as one."""
    unpacked = b""
    for _ in range(_MAX_STREAMS):
        stream = decompressor()
        try:
            unpacked += stream.decompress(data, MAX_BYTES + 1 - len(unpacked))
        except _STREAM_ERRORS as error:
            if "memory" in str(error).lower():
                raise Unusable(
                    f"Unpacking needs more than the limit of {_XZ_MEMORY // MIB} MiB of memory.", "too-large"
                ) from None
            return unpacked + _salvage(data, decompressor), "The compressed data is damaged.", b""
        if len(unpacked) > MAX_BYTES:
            raise Unusable(f"The file unpacks to more than {BYTES_LIMIT}.", "too-large")
        if not stream.eof:
            return unpacked, "The file ends early: it was cut off while being written or copied.", b""
        data = stream.unused_data.lstrip(b"\0")
        if not data.startswith(magic):
            return unpacked, None, data
    raise Unusable(f"The file has more than the limit of {_MAX_STREAMS} compressed streams.", "too-large")


def _salvage(data: bytes, decompressor: Callable[[], Any]) -> bytes:
    """The bytes before the damage. A failing call returns nothing, so find the longest that works."""

    def fails(size: int) -> bool:
        try:
            decompressor().decompress(data[: 2 * _SALVAGE_BYTES], size)
        except _STREAM_ERRORS:
            return True
        return False

    if not fails(_SALVAGE_BYTES):
        raise Unusable("The compressed data is damaged far into the file; R may load it.", "uninspectable")
    good = bisect.bisect_left(range(1, _SALVAGE_BYTES), True, key=fails)
    return bytes(decompressor().decompress(data[: 2 * _SALVAGE_BYTES], good)) if good else b""
