"""How much of a disk files take, and whether that disk is this machine's own."""

import os
import stat
import sys
import time
from functools import lru_cache

from cacheapp.system.files import children, status

_LOCAL_TYPES = ("ext4", "ext3", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay", "apfs", "hfs", "ntfs", "refs")


def disk_bytes(path: str) -> int:
    """What a file, or a folder with all below it, takes on the disk, as `du` counts it."""
    total, waiting = 0, [path]
    while waiting:
        if found := status(path := waiting.pop()):
            total += allocated(found)
            waiting += [child.path for child in children(path)] if stat.S_ISDIR(found.st_mode) else []
    return total


def allocated(found: os.stat_result) -> int:
    return found.st_size if sys.platform == "win32" else found.st_blocks * 512


def is_on_local_disk(path: str) -> bool:
    """Whether a path is on a file system that is known to be this machine's own, and so never hangs."""
    mounts = [each for each in _mounts() if f"{path}{os.sep}".startswith(each[0].rstrip(os.sep) + os.sep)]
    return bool(mounts) and max(mounts, key=lambda each: len(each[0]))[1]


def _mounts() -> list[tuple[str, bool]]:
    """Each mount point, and whether it is local. The list is read again each second."""
    return _mounts_at(int(time.monotonic()))


@lru_cache(maxsize=1)
def _mounts_at(second: int) -> list[tuple[str, bool]]:
    import psutil

    try:
        found = reversed(psutil.disk_partitions(all=True))
    except OSError:
        # On Windows one drive that cannot be read fails the whole list. No disk is then known to be local.
        return []
    return [(each.mountpoint, each.fstype.lower() in _LOCAL_TYPES and "remote" not in each.opts) for each in found]
