"""Unpacks a stranger's zip or tar: regular files only, inside one folder, within the limits.

LIBRARY INTERNALS: this empties `TarFile.members`, which would otherwise hold every header.
`tests/test_library_internals.py` fails when `tarfile` keeps them elsewhere.
"""

import bz2
import errno
import gzip
import lzma
import os
import re
import stat
import tarfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import IO, Any, NamedTuple

from cacheapp.core.errors import BadInput
from cacheapp.core.limits import MAX_ARCHIVE_BYTES, MAX_ARCHIVE_FILES, MAX_ARCHIVE_FOLDERS, MIB
from cacheapp.stores import zip_listing
from cacheapp.system import os_errors
from cacheapp.system.spool import Spool

_TAR_OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError, ValueError, RecursionError)
_LITTER = re.compile(r"\._.*|\.DS_Store|Thumbs\.db|desktop\.ini", re.DOTALL).fullmatch
_LARGEST_HEADER = 2 * MIB
_DRIVE = re.compile(r"[A-Za-z]:").match
_MAX_LEVELS = 64
_UNDATED_IN_ZIP = zipfile.ZipInfo().date_time
_LEAVES = "Its path leaves the folder that it is unpacked in."


@dataclass(frozen=True, slots=True)
class _Member:
    name: str
    kind: str
    """`file`, `folder`, `link` or `other`."""
    size: int
    modified: float | None
    """None if the archive gives it no date."""
    open: Callable[[], IO[bytes] | None]


class Refused(NamedTuple):
    """A file that was not unpacked. `code` is the audit's finding for it."""

    code: str
    path: str
    message: str


def is_archive(path: str) -> bool:
    with open(path, "rb") as file:
        head = file.read(tarfile.BLOCKSIZE)
    if head.startswith(b"PK") or _is_tar_header(head):
        return True
    for magic, opener in _TAR_OPENERS.items():
        if head.startswith(magic):
            try:
                with opener(path) as file:
                    return _is_tar_header(file.read(tarfile.BLOCKSIZE))
            except (*_DAMAGE, OSError):
                return True
    return False


def _is_tar_header(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "replace")
    except tarfile.TarError:
        return False
    return True


def unpack(path: str, folder: str, shown_as: str, *, stop_at_first: bool = False) -> Spool[Refused]:
    """Unpack into the empty `folder`. What must not be unpacked is left out, and returned.

    Raises `BadInput` if the archive is damaged or past a limit. The caller removes `folder`.
    """
    refused, total, absolute, folders = Spool(Refused), 0, False, set[int]()
    try:
        with ExitStack() as stack:
            for count, member in enumerate(_members(path, stack), 1):
                total += member.size
                _check_limits(count, total)
                # R's `tar()` writes absolute paths. They are unpacked inside the folder, so that they get
                # inspected, and reported once: another tool might not keep them there.
                refusal = _extract(member, folder, folders)
                if member.name.startswith(("/", "\\")) and not (refusal or absolute):
                    absolute, refusal = True, Refused("uninspectable", member.name, _LEAVES)
                if refusal:
                    refused.append(refusal)
                    if stop_at_first:
                        break
    except BadInput as error:
        raise BadInput(f"{shown_as} {error}", error.code) from None
    except (*_DAMAGE, NotImplementedError, RuntimeError, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise os_errors.translate(error, f"unpack {shown_as}") from None
        cause = "it is encrypted" if "encrypted" in str(error) else str(error).partition("\n")[0]
        raise BadInput(f"{shown_as} cannot be unpacked: {cause:.200}") from None
    return refused


def first_names(path: str) -> list[str]:
    """What an archive opens with. Reading further into a compressed tar would mean unpacking it."""
    names, size = [], 0
    if os.path.isfile(path):
        with suppress(*_DAMAGE, NotImplementedError, OSError), ExitStack() as stack:
            for member in islice(_members(path, stack), 1000):
                names.append(member.name)
                if (size := size + member.size) > 16 * MIB:
                    break
    return names


def _check_limits(count: int, size: int) -> None:
    if count > MAX_ARCHIVE_FILES:
        raise BadInput(f"holds more than the limit of {MAX_ARCHIVE_FILES:,} files.", "too-large")
    if size > MAX_ARCHIVE_BYTES:
        raise BadInput(f"unpacks to more than the limit of {MAX_ARCHIVE_BYTES >> 30} GiB.", "too-large")


def _members(path: str, stack: ExitStack) -> Iterator[_Member]:
    file = stack.enter_context(open(path, "rb"))  # noqa: SIM115
    head = file.read(6)
    file.seek(0)
    if head.startswith(b"PK"):
        return _zip_members(file)
    opener = next((opener for magic, opener in _TAR_OPENERS.items() if head.startswith(magic)), None)
    stream: Any = _Guarded(stack.enter_context(opener(file)) if opener else file)
    # `ignore_zeros` reads past an end marker, behind which a second archive could hide.
    return _tar_members(stack.enter_context(tarfile.open(fileobj=stream, mode="r:", ignore_zeros=True)), stream)


def _zip_members(file: IO[bytes]) -> Iterator[_Member]:
    listing, slices, count = zip_listing.find(file), [], 0
    _check_limits(listing.declared_files, 0)
    for each in zip_listing.slices(file, listing):
        _check_limits(count := count + each[2], 0)
        slices.append(each)
    size = 0
    for each in slices:
        with zip_listing.open_slice(file, listing, *each) as archive:
            _check_limits(0, size := size + sum(info.file_size for info in archive.infolist()))
            yield from _listed_members(archive)


def _listed_members(archive: zipfile.ZipFile) -> Iterator[_Member]:
    kinds = {0: "file", stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
    for info in archive.infolist():
        kind = kinds.get(stat.S_IFMT(info.external_attr >> 16), "other")
        if kind != "link":
            kind = "folder" if info.filename.endswith(("/", "\\")) else "file"
        if kind == "file" and info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            # `zipfile` inflates the other methods without a bound on memory.
            raise BadInput("uses a compression method other than deflate. Make an ordinary zip, or a tar.")
        # A zip's dates are in local time. Its earliest date stands for none, as do the zeros that some tools write.
        modified = time.mktime((*info.date_time, 0, 0, -1)) if info.date_time > _UNDATED_IN_ZIP else None
        yield _Member(info.filename, kind, info.file_size, modified, partial(archive.open, info))


def _tar_members(archive: tarfile.TarFile, stream: "_Guarded") -> Iterator[_Member]:
    while info := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]
        kind = "file" if info.isreg() else "folder" if info.isdir() else "other"
        kind = "link" if info.issym() or info.islnk() else kind
        if info.size < 0:
            raise tarfile.ReadError("a file has a negative size")
        stream.header_room = None
        yield _Member(info.name, kind, info.size, info.mtime or None, partial(archive.extractfile, info))
        stream.header_room = _LARGEST_HEADER
    if not stream.ended:
        raise tarfile.ReadError("it has no end marker, so it was cut off")


class _Guarded:
    """A tar stream that refuses what `tarfile` would take on trust: a huge header, or endless padding."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.seek, self.tell, self.seekable = stream.seek, stream.tell, stream.seekable
        self._blank_blocks = 0
        self.ended = False
        self.header_room: int | None = _LARGEST_HEADER
        """How much more the next member's headers may take. None while a member's own bytes are read."""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= (_LARGEST_HEADER if self.header_room is None else self.header_room):
            raise BadInput("has a header larger than the limit of 2 MiB.", "too-large")
        _check_limits(0, self.tell() - 2048 * MAX_ARCHIVE_FILES)
        data = self._stream.read(size)
        if data:
            self.ended = size == tarfile.BLOCKSIZE and not data.strip(b"\0")
        is_padding = (
            size == tarfile.BLOCKSIZE and data[257:262] != b"ustar" and not (data.strip(b"\0") and _is_tar_header(data))
        )
        if self.header_room is not None and not is_padding:
            # Newer Pythons read one header in many pieces.
            self.header_room -= size
        self._blank_blocks = self._blank_blocks + 1 if is_padding else 0
        if self._blank_blocks * tarfile.BLOCKSIZE > 16 * MIB:
            raise BadInput("has more than the limit of 16 MiB of padding.", "too-large")
        return data


def _extract(member: _Member, folder: str, folders: set[int]) -> Refused | None:
    """`folders` holds a hash of each folder that has been made."""
    # Windows PowerShell writes backslashes, and on Windows they separate folders whoever wrote them.
    name = member.name.replace("\\", "/")
    parts = [part for part in name.split("/") if part not in ("", ".")]
    path = "/".join(parts)
    if ".." in parts or _DRIVE(name) or (os.name == "nt" and ":" in name):
        return Refused("uninspectable", member.name, _LEAVES)
    if member.kind == "link":
        return Refused("symlink", path, "It is a link.")
    if member.kind == "other":
        return Refused("uninspectable", path, "It is a device or a pipe, not a file.")
    if len(parts) > _MAX_LEVELS:
        return Refused("too-large", path, f"Its path is past the limit of {_MAX_LEVELS} folders.")
    if member.kind == "folder" or not parts or "__MACOSX" in parts or _LITTER(parts[-1]):
        return None
    target = os.path.join(folder, *parts)
    try:
        if (parent := hash(tuple(parts[:-1]))) not in folders:
            folders.update(hash(tuple(parts[:depth])) for depth in range(1, len(parts) - 1))
            if len(folders) >= MAX_ARCHIVE_FOLDERS:
                raise BadInput(f"holds more than the limit of {MAX_ARCHIVE_FOLDERS:,} folders.", "too-large")
            os.makedirs(os.path.dirname(target), exist_ok=True)
            folders.add(parent)
        with open(target, "xb") as copy, member.open() or open(os.devnull, "rb") as source:
            while chunk := source.read(MIB):
                copy.write(chunk)
    except (FileExistsError, NotADirectoryError, IsADirectoryError):
        return Refused("uninspectable", path, "The archive holds two files under this path.")
    except OSError as error:
        if error.errno not in (errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ):
            raise
        return Refused("uninspectable", path, f"It cannot be unpacked under its name: {error.strerror}.")
    if member.modified is not None:
        # Some formats date an entry by its file. A date that no file can have counts as none.
        with suppress(OverflowError, ValueError, OSError):
            os.utime(target, (member.modified, member.modified))
    return None
