"""Where things are in a harnessr directory, and which paths can be one."""

import os
import re
import sys
from pathlib import Path

from cacheapp import files
from cacheapp.core.errors import BadInput
from cacheapp.core.keys import KEY_PATTERN

OWN = ".cacheapp"
"""The folder for cacheapp's own files inside a cache."""

SHARDS = tuple(f"{number:02x}" for number in range(256))
BUCKET_SCHEME = "s3://"

_BUCKET_ADDRESS = re.compile(r"s3://[A-Za-z0-9._-]+(/(?!\.\.?(/|$))[\w .,=@+()-]+)*").fullmatch
_SHARD_NAMES = frozenset(SHARDS)
_ENTRY_NAME = re.compile(rf"({KEY_PATTERN})\.rds").fullmatch


def file_name(key: str) -> str:
    return f"{key}.rds"


def relative_path(key: str) -> str:
    return f"{key[:2]}/{key}.rds"


def entry_path(root: str, key: str) -> str:
    return f"{root}{os.sep}{key[:2]}{os.sep}{key}.rds"


def key_of(shard: str, name: str) -> str | None:
    """The key of the file `shard/name`, if that is an entry's place."""
    match = _ENTRY_NAME(name)
    return match[1] if match and name[:2] == shard else None


def is_shard(name: str) -> bool:
    return name in _SHARD_NAMES


def shards(root: str) -> list[str]:
    return sorted(child.name for child in files.children(root) if is_shard(child.name) and files.is_folder(child.path))


def entry_files(root: str, shard: str) -> dict[str, os.DirEntry[str]]:
    """A shard's entry files by key, usable or not."""
    return {
        key: child
        for child in files.children(os.path.join(root, shard))
        if (key := key_of(shard, child.name)) and not child.is_dir(follow_symlinks=False)
    }


def checksum_line(path: str, sha256: str) -> bytes:
    """As `sha256sum` writes it."""
    return f"{sha256}  {path}\n".encode()


def resolve(path: str | os.PathLike[str]) -> str:
    """The real, absolute path for what a user typed. The root alone may be reached through links."""
    text = os.fspath(path)
    if not text.strip():
        raise BadInput("The path is blank. Is an environment variable unset?")
    if "\0" in text:
        raise BadInput("The path holds a NUL character.")
    return (
        _bucket_address(text.strip()) if in_bucket(text.strip().lower()) else os.path.realpath(os.path.expanduser(text))
    )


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
    if is_shard(name) and os.access(root, os.R_OK | os.X_OK) and entry_files(parent, name):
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
        raise BadInput(str(files.failure(error, f"read {root}"))) from None


def usual_location(package: str) -> str:
    """Where R's `tools::R_user_dir(package, "cache")` points."""
    base = os.environ.get("R_USER_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    if not base:
        if sys.platform == "win32":
            base = os.path.join(os.environ.get("LOCALAPPDATA", "~"), "R", "cache")
        elif sys.platform == "darwin":
            base = "~/Library/Caches/org.R-project.R"
        else:
            base = "~/.cache"
    return resolve(Path(base, "R", package))


def usual_fallback(root: str) -> str | None:
    """At harnessr's usual location, and only there, readgpt's is read second."""
    return usual_location("readgpt") if root == usual_location("harnessr") else None
