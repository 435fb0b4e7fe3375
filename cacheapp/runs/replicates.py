"""Reads from a command which replicate it is, and whether it says that it resumes."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

_SEED_NAME = re.compile(
    r"(?!(?:.*_)?(?:n|num|max|min|no|per)_)(?:(?:.*_)?(?:trial|replicate|rep|repetition)|.*seeds?)"
    r"(?:_?(?:id|idx|index|num|number|no|value)|_?\d)?"
).fullmatch
_VALUE = re.compile(r"-?[\w.,+\[\]-]{1,40}").fullmatch
_IS_NUMBER = re.compile(r"[0-9]{1,20}").fullmatch
_ASSIGNMENT = re.compile(r"([-+]{0,2}[\w.-]+)=(.*)", re.DOTALL).fullmatch
_TAKE_A_NUMBER = ("timeout", "gtimeout", "sleep", "taskset", "chrt", "exit")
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
    """The values of the arguments and variables that are named like a seed, and any bare whole numbers."""
    variables = sorted((environ or {}).items())
    found = [(name, value) for name, value in variables if _is_seed(name) and _VALUE(value)] + list(
        _seeds(_words(command))
    )
    return Replicate(",".join(value for _, value in found)[:200], ", ".join(dict.fromkeys(name for name, _ in found)))


def says_it_resumes(command: Sequence[str]) -> bool:
    return any(map(_RESUMES, _words(command)[1:]))


def _words(command: Sequence[str]) -> list[str]:
    """A script that is given to a shell counts word by word."""
    words = list(command)
    for place, word in enumerate(words[:-2]):
        if os.path.basename(word) in _SHELLS and re.fullmatch("-[a-z]*c", words[place + 1]):
            with suppress(ValueError):
                return [*words[: place + 1], *shlex.split(words[place + 2]), *words[place + 3 :]]
    return words


def _seeds(words: list[str]) -> Iterator[tuple[str, str]]:
    option = ""
    for before, word in pairwise(words):
        is_value = before.startswith("-") and "=" not in before and before != "--" and not _IS_NUMBER(before[1:])
        # A list of seeds goes on until the next option.
        option = before if is_value else option if option.endswith("seeds") and not word.startswith("-") else ""
        if assigned := _ASSIGNMENT(word):
            if _is_seed(assigned[1]) and _VALUE(assigned[2]):
                yield assigned[1], assigned[2]
        elif option:
            is_named = _is_seed(option) and _VALUE(word) and (not word.startswith("-") or _IS_NUMBER(word[1:]))
            if is_named or (option == "-s" and _IS_NUMBER(word)):
                yield option, word
        elif _IS_NUMBER(word) and os.path.basename(before) not in _TAKE_A_NUMBER:
            yield "a number in the command", word


def _is_seed(name: str) -> bool:
    plain = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name.lstrip("-+")).lower()
    return plain != "pythonhashseed" and _SEED_NAME(plain) is not None
