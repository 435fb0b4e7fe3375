"""`cacheapp.toml`: a project's rules, its hosts and its cache's path. It can hold nothing that sends data elsewhere."""

import os
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from cacheapp.core import jsontypes
from cacheapp.core.errors import BadInput
from cacheapp.runs.flags import RunFlags
from cacheapp.system import os_errors, writing

NAME = "cacheapp.toml"
DEFAULT_FOLDER = "llm-cache"
# A stranger's project must not open an offline run to a host, so `--pass` is not among these.
_LISTS, _TABLES = ("host", "header", "ignore", "mask", "unordered"), ("alias", "mask_in")


class Config(NamedTuple):
    path: Path | None = None
    flags: RunFlags = RunFlags()
    cache: str | None = None


def find() -> Config:
    """The file in the current folder, or in the nearest one above."""
    path = next((each for folder in (Path.cwd(), *Path.cwd().parents) if os.path.isfile(each := folder / NAME)), None)
    if path is None:
        return Config()
    try:
        given = {name.replace("-", "_"): value for name, value in tomllib.loads(_text_of(path)).items()}
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise BadInput(f"{path} is not TOML: {error}") from None
    cache = given.pop("cache", None)
    if cache is not None and (not isinstance(cache, str) or "://" in cache or cache.startswith(("\\\\", "//"))):
        raise BadInput(f"In {path}, `cache` must be a folder on this machine. Give a server or a bucket with --cache.")
    flags = {name: _checked(path, name, value) for name, value in given.items()}
    return Config(path, jsontypes.load(RunFlags, flags), cache and str(path.parent / os.path.expanduser(cache)))


def save(rules: RunFlags) -> Path:
    """Add rules to the file that `find` gives, or to a new one here. Its comments and layout stay."""
    import tomlkit

    config = find()
    path, merged = config.path or Path.cwd() / NAME, config.flags.with_rules_of(rules)
    document = tomlkit.parse(
        _text_of(path) if config.path else "# Rules for `cacheapp run`, from `cacheapp why --save`.\n"
    )

    def literal(text: str) -> Any:
        return tomlkit.string(text, literal=text.isprintable() and "'" not in text)

    for name in _LISTS:
        for each in getattr(merged, name):
            if each not in getattr(config.flags, name):
                document.setdefault(name, tomlkit.array()).append(literal(each))
    for host in merged.alias.keys() - config.flags.alias.keys():
        document.setdefault("alias", tomlkit.table())[host] = merged.alias[host]
    for field, patterns in merged.mask_in.items():
        if set(patterns) != set(config.flags.mask_in.get(field, ())):
            table = document.setdefault("mask-in" if "mask-in" in document else "mask_in", tomlkit.table())
            table[field] = list(map(literal, patterns))
    with (
        os_errors.translated(f"write {path}"),
        writing.staged(str(path), [tomlkit.dumps(document).encode()]) as staged,
    ):
        writing.when_not_in_use(os.replace, staged, path)
    return path


def _text_of(path: Path) -> str:
    with os_errors.translated(f"read {path}"):
        return path.read_text("utf-8-sig")


def _checked(path: Path, name: str, value: Any) -> Any:
    def listed(given: Any) -> list[str]:
        items = given if isinstance(given, list) else [given]
        if not all(isinstance(each, str) for each in items):
            raise BadInput(f"In {path}, `{name}` must hold strings.")
        return items

    if name in _LISTS:
        return listed(value)
    if name not in _TABLES:
        raise BadInput(f"In {path}, {name!r:.40} is not known. It may hold: {', '.join(('cache', *_LISTS, *_TABLES))}.")
    if not isinstance(value, dict):
        raise BadInput(f"In {path}, `{name}` must be a table.")
    return {field: listed(each)[0] if name == "alias" else listed(each) for field, each in value.items()}
