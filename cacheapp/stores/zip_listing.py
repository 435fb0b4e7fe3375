"""Reads a zip's list of files a slice at a time. `zipfile` holds it whole: half a gigabyte for a million files."""

import io
import struct
import zipfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

_SLICE = 20_000
_END, _END64 = struct.Struct("<4s4H2LH"), struct.Struct("<4sQ2H2L4Q")
_LOCATOR, _HEADER = struct.Struct("<4sLQL"), struct.Struct("<4s24x3H12x")


class Listing(NamedTuple):
    """`shift` is the length of whatever stands before the zip in its file."""

    declared_files: int
    start: int
    end: int
    shift: int


def find(file: IO[bytes]) -> Listing:
    """Where the central directory is, by the rules that `zipfile` follows."""
    tail_start = file.seek(max(0, file.seek(0, io.SEEK_END) - _END.size - 0xFFFF))
    tail = file.read()
    at = len(tail) - _END.size if tail[-_END.size :][:4] + tail[-2:] == b"PK\5\6\0\0" else tail.rfind(b"PK\5\6")
    if at < 0 or len(tail) - at < _END.size:
        raise zipfile.BadZipFile("File is not a zip file")
    end, (count, size, offset) = tail_start + at, _END.unpack_from(tail, at)[4:7]
    if end >= (length := _END64.size + _LOCATOR.size):
        file.seek(end - length)
        stored, locator = _END64.unpack(file.read(_END64.size)), _LOCATOR.unpack(file.read(_LOCATOR.size))
        if (stored[0], locator[0]) == (b"PK\6\6", b"PK\6\7"):
            end, (count, size, offset) = end - length, stored[7:]
    if size + offset > end:
        raise zipfile.BadZipFile("its list of files is out of place")
    return Listing(count, end - size, end, end - size - offset)


def slices(file: IO[bytes], listing: Listing) -> Iterator[tuple[int, int, int]]:
    """The start, the end and the number of files of each slice."""
    start = at = listing.start
    count = 0
    while at < listing.end:
        file.seek(at)
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or header[:4] != b"PK\1\2":
            raise zipfile.BadZipFile("its list of files is damaged")
        at, count = at + _HEADER.size + sum(_HEADER.unpack(header)[1:]), count + 1
        if count == _SLICE or at >= listing.end or at - start > 200 * _SLICE:
            yield start, at, count
            start, count = at, 0


def open_slice(file: IO[bytes], listing: Listing, start: int, end: int, count: int) -> zipfile.ZipFile:
    """The zip as if its list had only this slice."""
    stored = _END64.pack(b"PK\6\6", _END64.size - 12, 45, 45, 0, 0, count, count, end - start, start - listing.shift)
    ending = _LOCATOR.pack(b"PK\6\7", 0, end - listing.shift, 1) + _END.pack(b"PK\5\6", 0, 0, 0, 0, 0, 0, 0)
    return zipfile.ZipFile(_Spliced(file, end, stored + ending))


class _Spliced(io.RawIOBase):
    """The start of a file, and then other bytes."""

    def __init__(self, file: IO[bytes], length: int, ending: bytes) -> None:
        self._file, self._length, self._ending, self._at = file, length, ending, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._length + len(self._ending))[whence]
        return self._at

    def read(self, size: Any = -1) -> bytes:
        size = self._length + len(self._ending) if size is None or size < 0 else size
        self._file.seek(self._at)
        data = self._file.read(max(0, min(size, self._length - self._at)))
        data += self._ending[max(0, self._at - self._length) :][: size - len(data)]
        self._at += len(data)
        return data
