"""Makes a zip piece by piece, in the same memory however many files it holds.

LIBRARY INTERNALS: this replaces `ZipFile.filelist` and empties `ZipFile.NameToInfo`.
`tests/test_library_internals.py` fails when `zipfile` stops using them so.
"""

import io
import json
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

from cacheapp.core.limits import MIB

_WRITTEN = ("compress_type", "flag_bits", "CRC", "compress_size", "file_size", "header_offset")


class ZipStream:
    def __init__(self) -> None:
        self._pipe, self._directory = _Pipe(), _Directory()
        self._archive = zipfile.ZipFile(self._pipe, "w")
        # `zipfile` keeps an object for each file until the end: half a gigabyte for a million.
        self._archive.filelist = self._directory  # type: ignore[assignment]

    def add(self, name: str, chunks: Iterable[bytes], *, compress: bool) -> Iterator[bytes]:
        info = _info(name)
        info.compress_type = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
        with self._archive.open(info, "w") as member:
            for chunk in chunks:
                member.write(chunk)
                yield from self._pipe.drain()
        self._archive.NameToInfo.clear()

    def finish(self) -> Iterator[bytes]:
        self._archive.close()
        yield from self._pipe.drain()

    def close(self) -> None:
        self._archive.close()
        self._directory.file.close()
        self._pipe.file.close()


class _Directory:
    """The zip's list of files, on disk."""

    def __init__(self) -> None:
        self.file = tempfile.SpooledTemporaryFile(MIB, "w+")  # noqa: SIM115
        self._length = 0

    def append(self, info: zipfile.ZipInfo) -> None:
        self.file.write(json.dumps([info.filename, *(getattr(info, name) for name in _WRITTEN)]) + "\n")
        self._length += 1

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[zipfile.ZipInfo]:
        self.file.seek(0)
        for name, *facts in map(json.loads, self.file):
            info = _info(name)
            for field, value in zip(_WRITTEN, facts, strict=True):
                setattr(info, field, value)
            yield info


class _Pipe(io.RawIOBase):
    """Takes what `zipfile` writes, so that it can be passed on as it is made."""

    def __init__(self) -> None:
        self.file = tempfile.SpooledTemporaryFile(8 * MIB)  # noqa: SIM115

    def write(self, data: Any) -> int:
        return self.file.write(data)

    def drain(self) -> Iterator[bytes]:
        self.file.seek(0)
        yield from iter(lambda: self.file.read(MIB), b"")
        self.file.seek(0)
        self.file.truncate()


def _info(name: str) -> zipfile.ZipInfo:
    """With no date of its own, so that the same entries always make the same zip."""
    info = zipfile.ZipInfo(name)
    info.external_attr = 0o100644 << 16
    return info
