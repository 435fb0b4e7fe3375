"""Parses a cache's location, and checks what is there."""

import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from cacheapp.core.errors import BadInput
from cacheapp.formats import layout
from cacheapp.stores.disk import Disk
from cacheapp.stores.medium import BUCKET_SCHEME, Medium
from cacheapp.system import os_errors

if TYPE_CHECKING:
    from cacheapp.stores.bucket import Bucket

Location = str | os.PathLike[str]

# `pathlib` turns the two slashes of a URL into one.
_SCHEME = re.compile(r"\s*(?:([a-zA-Z][a-zA-Z0-9+.-]+)://|(?i:(https?|s3)):[/\\])").match
_HOST_AND_PORT = re.compile(r"[\w.-]{2,}:\d+/").match
_BUCKET_ADDRESS = re.compile(r"s3://[A-Za-z0-9._-]+(/(?!\.\.?(/|$))[\w .,=@+()-]+)*").fullmatch


def is_server(location: Location) -> bool:
    return os.fspath(location).strip().lower().startswith(("http://", "https://"))


def resolve(location: Location) -> str:
    """The real, absolute path or the bucket address for what a user typed. Any other URL is refused."""
    text = os.fspath(location)
    if not text.strip():
        raise BadInput("The path is blank. Is an environment variable unset?")
    if "\0" in text:
        raise BadInput("The path holds a NUL character.")
    if in_bucket(text.strip().lower()):
        return _bucket_address(text.strip())
    if is_server(text):
        raise BadInput("That is a server's address, where a folder, a file or an s3:// bucket is needed.")
    if scheme := _SCHEME(text):
        raise BadInput(f"A location is a path, or starts with s3://, http:// or https://, not {scheme[0].strip()}")
    if _HOST_AND_PORT(text) and not os.path.lexists(text):
        raise BadInput(f"{text} looks like a server's address. Put http:// or https:// in front of it.")
    return os.path.realpath(os.path.expanduser(text))


def medium_at(root: str) -> Medium:
    return bucket_at(root) if in_bucket(root) else Disk(root)


def bucket_at(root: str) -> "Bucket":
    from cacheapp.stores.bucket import Bucket  # Most programs never need it.

    return Bucket(root)


def in_bucket(root: str) -> bool:
    return root.startswith(BUCKET_SCHEME)


def _bucket_address(text: str) -> str:
    address = BUCKET_SCHEME + text[len(BUCKET_SCHEME) :].rstrip("/")
    if not _BUCKET_ADDRESS(address):
        raise BadInput("A cache in a bucket is s3://bucket/prefix, with plain names between the slashes.")
    return address


def check_place(root: str) -> None:
    """Refuse a path that is something other than a cache. One that does not exist yet passes."""
    if os.path.exists(root) and not os.path.isdir(root):
        raise BadInput(f"{root} is a file. A cache is a folder.")
    parent, name = os.path.split(root)
    if layout.is_shard(name) and os.access(root, os.R_OK | os.X_OK) and layout.entry_files(parent, name):
        raise BadInput(f"{root} is one shard of a cache. Use the folder above it: {parent}")


def check_existing(root: str) -> None:
    """Refuse a path that is not a folder whose entries can be listed."""
    check_place(root)
    try:
        with os.scandir(root):
            os.stat(os.path.join(root, os.curdir))
    except (FileNotFoundError, NotADirectoryError):
        raise BadInput(f"There is no folder {root}") from None
    except OSError as error:
        raise BadInput(str(os_errors.translate(error, f"read {root}"))) from None


def folder_id(root: str) -> str:
    """The device and inode of a path, which tell an unmounted folder from an emptied one. A bucket has none."""
    if in_bucket(root):
        return ""
    found = os.stat(root)
    return f"{found.st_dev}:{found.st_ino}"


def why_missing(root: str, known_id: str, is_bare: Callable[[], bool]) -> str | None:
    """Why a cache that held entries in the folder `known_id` is not there. A bucket fails when it is used."""
    try:
        if known_id and folder_id(root) != known_id and is_bare():
            # An unmounted disk leaves its mount point behind: the same path, but another, empty folder.
            return (
                "The folder that held the entries has gone, and an empty one is in its place. Is a disk unmounted? "
                "To start again with the empty folder, add it again."
            )
        if not (in_bucket(root) or (os.path.isfile(root) and not is_bare())):
            os.scandir(root).close()
    except (FileNotFoundError, NotADirectoryError):
        return "The folder or file is missing. It may have been moved, or its disk may be unmounted."
    except OSError as error:
        return f"The folder cannot be read: {error.strerror}."
    return None
