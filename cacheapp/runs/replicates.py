"""Reads from a command which replicate it is, and whether it says that it resumes."""

import hashlib
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

_SEED_NAME = re.compile(
    r"(?!(?:.*_)?(?:n|num|max|min|no|per)_)(?:(?:.*_)?(?:trial|replicate|rep|repetition|(?:random|rng)_state)|.*seeds?)"
    r"(?:_?(?:id|idx|index|num|number|no|value|offset|everything)|_?\d)?"
).fullmatch
_SEED_IN_A_NAME = re.compile(r"(?i)(?<![a-z])seed[_-]?(\d{1,20})(?!\d)").search
_VALUE = re.compile(r"-?[\w.,:+\[\]-]{1,40}").fullmatch
_SMALL_NUMBERS = re.compile(r"(?<!\d)\d{1,3}(?!\d)|(?<![^=])\d+\Z").sub
# The numbers in a redirection such as `2>&1`, and the one at which `seq` ends.
_NO_SEEDS = re.compile(r"(?<!\S)\d+(?=[<>])|(?<=[<>]&)\d+|(\bseq(?: \d+)*) \d+").sub
_IS_NUMBER = re.compile(r"[0-9]{1,20}").fullmatch
_ASSIGNMENT = re.compile(r"([-+]{0,2}[\w.-]+)=(.*)", re.DOTALL).fullmatch
_TAKE_A_NUMBER = ("timeout", "gtimeout", "sleep", "taskset", "chrt", "exit")
# What Slurm, PBS, Grid Engine, LSF, AWS Batch and Kubernetes call a job's place in its array.
_ARRAY_INDEXES = (
    *("SLURM_ARRAY_TASK_ID", "PBS_ARRAY_INDEX", "PBS_ARRAYID", "SGE_TASK_ID", "LSB_JOBINDEX"),
    *("AWS_BATCH_JOB_ARRAY_INDEX", "JOB_COMPLETION_INDEX"),
)
_SETS_A_SIZE = re.compile(
    r"(?i)^-[njk]\b|worker|job|thread|proc|concurren|connection|parallel|batch|limit|max|num|count|size|sample|epoch"
    r"|port|timeout|retr"
).search
_LAUNCHES = re.compile(
    r"(?i)(?:-.*|\d+|python[\d.]*|py|node|Rscript|ruby|\w{0,2}sh|env|g?timeout|nice|srun|uvx?|poetry|pixi|np[mx]|run)(?:\.exe)?"
).fullmatch
_LONGEST_SHOWN = 10
_SHELLS = ("sh", "bash", "zsh", "dash")
_RESUMES = re.compile(
    r"(?i)(?!.*no[-_])(?:(?:--|\+{0,2})(?:[\w.-]*[-_.])?(?:resume|continue)(?:[-_](?:from|run|training|checkpoint|dir|id|path|last)[\w-]*)?"
    r"(?:=(?!false$|0$|no$|none$|null$).*)?|eval-retry)"
).fullmatch


class Replicate(NamedTuple):
    name: str = ""
    source: str = ""
    """Where it was found, such as `--seed` or `SEED`."""


def replicate_in(command: Sequence[str], environ: Mapping[str, str] | None = None) -> Replicate:
    """The values of the arguments and variables that are named like a seed, and any bare whole numbers.

    Failing those, it is a seed in a file's name. A job's place in its array counts too, since a program may read that.
    """
    environ = environ or {}
    found = [(name, _shown(value)) for name, value in sorted(environ.items()) if _is_seed(name) and _VALUE(value)]
    found += _seeds(words := _words(command))
    found = found or [*dict.fromkeys((named[0], named[1]) for named in map(_SEED_IN_A_NAME, words) if named)]
    for name in _ARRAY_INDEXES:
        # LSF gives the index 0 to a job that is in no array.
        is_in_array = _IS_NUMBER(index := environ.get(name, "")) and (name, index) != ("LSB_JOBINDEX", "0")
        if is_in_array and [value for _, value in found] != [index]:
            found.append((name, index))
    return Replicate(",".join(value for _, value in found)[:200], ", ".join(dict.fromkeys(name for name, _ in found)))


def says_it_resumes(command: Sequence[str]) -> bool:
    return any(map(_RESUMES, _words(command)[1:]))


def changed_number(before: Sequence[str], command: Sequence[str]) -> str | None:
    """If two commands differ only in numbers, the first that may be a seed, with its option."""
    old, new = _words(before), _words(command)
    if old[:1] != new[:1] or [_SMALL_NUMBERS("0", word) for word in old] != [_SMALL_NUMBERS("0", word) for word in new]:
        return None
    places = (place for place, pair in enumerate(zip(old, new, strict=True)) if pair[0] != pair[1])
    shown = (new[place] if "=" in new[place] else f"{new[place - 1]} {new[place]}" for place in places)
    return next((each for each in shown if not _SETS_A_SIZE(each)), None)


def without_resuming(command: Sequence[str]) -> list[str]:
    return [word for word in _words(command) if not _RESUMES(word)]


def program_of(command: Sequence[str]) -> str:
    """The first word that names no launcher, such as `eval.py` in `uv run python eval.py`."""
    names = (os.path.basename(word) for word in _words(command) if "=" not in word)
    return next((name for name in names if not _LAUNCHES(name)), "")


def _shown(value: str) -> str:
    """A long value of a variable may be a secret, as that of TOTP_SEED is. Its hash tells runs apart as well."""
    is_short = all(len(part) <= _LONGEST_SHOWN for part in value.split(","))
    return value if is_short else hashlib.sha256(value.encode()).hexdigest()[:8]


def script_place(command: Sequence[str]) -> int | None:
    """Which word is a script that is given to a shell."""
    for shell in (place for place, word in enumerate(command) if os.path.basename(word) in _SHELLS):
        for place in range(shell + 1, len(command) - 1):
            if re.fullmatch("-[a-z]*c", command[place]):
                return place + 1
            if not (command[place].startswith(("-", "+")) or re.fullmatch("[-+][a-z]*o", command[place - 1])):
                break
    return None


def _words(command: Sequence[str]) -> list[str]:
    """A script that is given to a shell counts word by word."""
    with suppress(ValueError):
        if place := script_place(command):
            script = shlex.shlex(_NO_SEEDS(r"\1", command[place]), posix=True, punctuation_chars=True)
            script.whitespace_split, script.commenters = True, ""
            return [*command[:place], *script, *command[place + 1 :]]
    return list(command)


def _seeds(words: list[str]) -> Iterator[tuple[str, str]]:
    option = ""
    for before, word in pairwise(words):
        is_value = before.startswith("-") and "=" not in before and before != "--" and not _IS_NUMBER(before[1:])
        # A list of seeds goes on until the next option.
        option = before if is_value else option if option.endswith("seeds") and not word.startswith("-") else ""
        if assigned := _ASSIGNMENT(word):
            if _is_seed(assigned[1]) and _VALUE(assigned[2]):
                yield assigned[1], assigned[2]
            elif assigned[2].startswith("-"):
                # As in make's ARGS="--seed 1".
                yield from _seeds(["", *assigned[2].split()])
        elif option:
            is_named = _is_seed(option) and _VALUE(word) and (not word.startswith("-") or _IS_NUMBER(word[1:]))
            if is_named or (option == "-s" and _IS_NUMBER(word)):
                yield option, word
        elif _IS_NUMBER(word) and os.path.basename(before) not in _TAKE_A_NUMBER:
            yield "a number in the command", word


def _is_seed(name: str) -> bool:
    plain = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name.lstrip("-+")).lower()
    return plain != "pythonhashseed" and _SEED_NAME(plain) is not None
