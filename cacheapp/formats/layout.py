"""Where things are in a harnessr directory."""

import os
import re
import sys

from cacheapp.core.keys import KEY_PATTERN
from cacheapp.system import files, writing

OWN = writing.OWN_FOLDER
CHECKSUMS = f"{OWN}/SHA256SUMS"
"""The list of checksums whose presence makes a cache frozen, and whose hash is its digest."""
RUNS = f"{OWN}/runs"
RUN_REQUESTS, RUN_CAUSES = RUN_TEXT = ".requests.jsonl", ".causes.jsonl"
"""How the names end of the files in `RUNS` that hold prompt text."""
VERSIONS = f"{OWN}/versions"
"""Holds the replies that a run got, and that are not the entry under their key."""
PINS = f"{OWN}/pins"
TOMBSTONES = f"{OWN}/tombstones"
TOOL_TRASH = f"{OWN}/tool-trash"
"""Holds a trash for each cache of another tool that is this folder, or a file in it."""

SHARDS = tuple(f"{number:02x}" for number in range(256))

_SHARD_NAMES = frozenset(SHARDS)
_ENTRY_NAME = re.compile(rf"({KEY_PATTERN})\.rds").fullmatch

RUN_ID_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}"
is_record_file = re.compile(rf"{RUN_ID_PATTERN}(?:\.json|(?:\.\w{{1,40}}){{0,2}}\.jsonl)", re.ASCII).fullmatch
"""Whether a name in `RUNS` is that of a part of a run's record. Nothing else there is read."""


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


def tool_trash(format: str, file_name: str = "") -> str:
    return f"{TOOL_TRASH}/{format}-{file_name}" if file_name else f"{TOOL_TRASH}/{format}"


def was_changed_as(root: str, format: str) -> bool:
    """Whether entries were ever removed from a folder as this tool's. It may have none left to tell by."""
    return files.is_folder(os.path.join(root, tool_trash(format)))


def checksum_line(path: str, sha256: str) -> bytes:
    """A line of `SHA256SUMS`, as `sha256sum` writes it."""
    return f"{sha256}  {path}\n".encode()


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
    return os.path.realpath(os.path.expanduser(os.path.join(base, "R", package)))


def usual_fallback(root: str) -> str | None:
    """The folder that is read second: readgpt's, at harnessr's usual location and only there."""
    return usual_location("readgpt") if root == usual_location("harnessr") else None


def is_cache(root: str) -> bool:
    """Whether a folder holds entries. A shard that we may not list counts, and so does a frozen list."""
    try:
        listed = files.status(os.path.join(root, CHECKSUMS))
        return bool(listed and listed.st_size) or any(entry_files(root, shard) for shard in shards(root))
    except PermissionError:
        return os.access(root, os.R_OK | os.X_OK)
