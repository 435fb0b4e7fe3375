"""What can be wrong beside a cache's entries: links, start-up files, leftovers and the trash."""

import os
import re
from collections.abc import Iterator

from cacheapp.audit import inspection
from cacheapp.audit.findings import Finding
from cacheapp.core.keys import KEY_PATTERN
from cacheapp.core.wording import counted
from cacheapp.formats import diskcache, layout
from cacheapp.formats.interface import EntryBytes
from cacheapp.formats.registry import FORMATS
from cacheapp.stores import archive, locations, trash
from cacheapp.stores.base import Store
from cacheapp.stores.disk import EntryFile
from cacheapp.stores.tool_trash import ToolTrash
from cacheapp.system import files

# In any case, because macOS and Windows find these files under any spelling.
_STARTUP_FILES = re.compile(r"(?i)\.rprofile|\.rdata|\.renviron(\.(x64|i386|x86_64|arm64))?").fullmatch
_LOOKS_LIKE_ENTRY = re.compile(rf"(?i)({KEY_PATTERN})( ?\(\d+\)| \d+| copy)?\.rds(?!\w).*", re.DOTALL).fullmatch
_ARCHIVE = re.compile(r"(?i).*\.(zip|tar|tgz|tar\.(gz|bz2|xz))", re.DOTALL).fullmatch


def check(top: str, caches: list[Store]) -> Iterator[Finding]:
    """Findings in and under `top`, with paths relative to it. Entries of `caches` are left to the rules."""
    roots = {each.location for each in caches if each.format.is_native}
    if locations.in_bucket(top):
        yield from _check_bucket(top, roots)
        return
    others = {each.location for each in caches if not each.format.is_native}
    for each in caches:
        if each.location == top and each.format.is_one_file:
            # Its trash lies beside it, where the walk below does not reach.
            folder, name = os.path.split(top)
            place = os.path.join(folder, layout.tool_trash(each.format.name, name))
            yield from _check_tool_trash(ToolTrash(folder, each.format, name), place, folder)
    pending = [top]
    while pending:
        folder = pending.pop()
        parent, name = os.path.split(folder)
        shard = name if parent in roots and layout.is_shard(name) else None
        try:
            children = files.children(folder)
        except OSError as error:
            yield Finding("uninspectable", _relative(folder, top), None, f"It cannot be listed: {error.strerror}.")
            continue
        for child in children:
            if shard and layout.key_of(shard, child.name) and not child.is_dir(follow_symlinks=False):
                continue
            path = _relative(child.path, top)
            if problem := _problem(child, in_cache=parent in roots):
                yield Finding(problem[0], path, None, problem[1])
            elif child.name == diskcache.DATABASE and not {folder, parent} & others and _is_diskcache(folder):
                yield Finding("uninspectable", path, None, "It is a diskcache of pickles, from no tool that is known.")
            elif path.endswith(trash.FOLDER) and os.path.dirname(folder) in roots | {top}:
                yield from _check_trash(child.path, top)
            elif f"/{folder}".replace(os.sep, "/").endswith(f"/{layout.TOOL_TRASH}") and (
                tool := _tool_trash(child.path)
            ):
                others |= {os.path.join(child.path, batch.name) for batch in tool.batches()}
                yield from _check_tool_trash(tool, child.path, top)
                pending.append(child.path)
            elif child.name != ".git" and files.is_folder(child.path):
                pending.append(child.path)


def _problem(child: os.DirEntry[str], *, in_cache: bool) -> tuple[str, str] | None:
    found = files.status(child.path)
    if found and files.is_link(found):
        return "symlink", "It is a link."
    if child.is_dir():
        return None
    if _ARCHIVE(child.name) and _packs_entries(child.path):
        return "uninspectable", "It is an archive with entry files in it, which were not read. Audit it by itself."
    return _problem_with_name(child.path, in_cache=in_cache)


def _problem_with_name(path: str, *, in_cache: bool) -> tuple[str, str] | None:
    parent, name = os.path.split(path)
    if _STARTUP_FILES(name):
        return "startup-file", "R loads it when it starts in this folder."
    match = _LOOKS_LIKE_ENTRY(name)
    if match is None:
        return None
    folder, name = os.path.basename(parent).lower(), name.lower()
    if in_cache and layout.key_of(folder, name):
        return ("uninspectable", "Its name differs from an entry's only in case. R loads it on macOS and Windows.")
    if ".tmp" in name:
        return "stray-file", "It was left by a write that was interrupted."
    return "stray-file", f"An entry with this key belongs at {layout.relative_path(match[1].lower())}."


def _is_diskcache(folder: str) -> bool:
    return diskcache.first_keys(folder) is not None


def _packs_entries(path: str) -> bool:
    """The owner's other archives are no concern of ours."""
    return any(_LOOKS_LIKE_ENTRY(name.replace("\\", "/").rpartition("/")[2]) for name in archive.first_names(path))


def _check_trash(bin_path: str, top: str) -> Iterator[Finding]:
    """One note for the trash. No look-up reads it, but a secret in it would still travel with the folder."""
    count = 0
    for folder, subfolders, names in os.walk(bin_path):
        for name in [*names, *subfolders]:
            full = os.path.join(folder, name)
            path = _relative(full, top)
            key = layout.key_of(os.path.basename(folder), name)
            count += key is not None
            if os.path.islink(full):
                yield Finding("symlink", path, None, "It is a link.")
            elif _STARTUP_FILES(name):
                yield Finding("startup-file", path, None, "R loads it when it starts in this folder.")
            elif key and (record := EntryFile(os.path.dirname(folder), key).load()):
                yield from _secrets_in_trash(record, path)
    if count:
        yield Finding("trash", _relative(bin_path, top), None, f"The trash holds {counted(count)}.")


def _tool_trash(path: str) -> ToolTrash | None:
    """The trash that a folder is named for. Its cache may have been moved or renamed since."""
    name, _, file_name = os.path.basename(path).partition("-")
    format = FORMATS.get(name)
    if format is None or format.is_native or format.is_one_file != bool(file_name.strip(".")):
        return None
    return ToolTrash(os.path.dirname(os.path.dirname(os.path.dirname(path))), format, file_name)


def _check_tool_trash(tool: ToolTrash, place: str, top: str) -> Iterator[Finding]:
    count = 0
    for batch in tool.batches():
        with batch.reader() as reader:
            folder = _relative(os.path.join(place, batch.name), top)
            for record in reader.read_all():
                count += 1
                yield from _secrets_in_trash(record, f"{folder}/{record.path}")
            for path, (_, message) in reader.problems.items():
                yield Finding("trash", f"{folder}/{path}", None, f"It was not searched for secrets. {message}")
    if count:
        yield Finding("trash", _relative(place, top), None, f"The trash holds {counted(count)}.")


def _secrets_in_trash(record: EntryBytes, path: str) -> Iterator[Finding]:
    for code, message in inspection.inspect(record).problems:
        if code == "secret":
            yield Finding(code, path, None, f"{message} It is in the trash.")


def _check_bucket(top: str, roots: set[str]) -> Iterator[Finding]:
    """A bucket has no links, so only names and the trash are left to check."""
    for path, _ in locations.bucket_at(top).walk():
        root, shard, name = f"{top}/{path}".rsplit("/", 2)
        key = layout.key_of(shard, name)
        if not (key and (root in roots or root.rpartition(f"/{trash.FOLDER}/")[0] in roots)) and (
            problem := _problem_with_name(path, in_cache=root in roots)
        ):
            yield Finding(problem[0], path, None, problem[1])
    for root in sorted(roots):
        count = 0
        for batch in trash.Trash(locations.medium_at(root)).batches():
            for record in batch.reader().read_all():
                count += 1
                yield from _secrets_in_trash(record, _relative(f"{root}/{batch.folder}/{record.path}", top))
        if count:
            yield Finding("trash", _relative(f"{root}/{trash.FOLDER}", top), None, f"The trash holds {counted(count)}.")


def _relative(path: str, top: str) -> str:
    return path[len(top) :].lstrip(f"/{os.sep}").replace(os.sep, "/") or "."
