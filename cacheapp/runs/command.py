"""Blanks the secrets in the command line of a run."""

import os
import re
from collections.abc import Sequence

from cacheapp.core import secrets

BLANK = "****"

_SECRET_NAME = r"[\w.-]{0,60}(?:api[-_]?key|[-_.]key|(?<![a-z])token|secret|password|passwd|credentials?|authorization)"
_NOT_SECRET = r"(?![\w.-]{0,60}(?:eos|bos|pad|unk|stop|sep|mask|input|output|sort|group|answer)[-_](?:token|key)\b)"
_OPTION = re.compile(rf"(?i)-{_NOT_SECRET}(?:{_SECRET_NAME}|-key)").fullmatch
_ASSIGNED = r"""["']?(?:=|: ?)\s?["']?(?:bearer |basic )?"""
_INLINE = re.compile(rf"""(?i)(?<![\w.-]){_NOT_SECRET}((?:{_SECRET_NAME}|-{{0,2}}key){_ASSIGNED})[^\s,&"']+""")
_SPACED = re.compile(rf"(?i)(?<![\w.-]){_NOT_SECRET}(--{_SECRET_NAME} +)[^\s-]\S*")
_USER = re.compile(r"(?<=://)[^/?#@\s]+(?=@)")
_VARIABLE = re.compile(r"(?i)KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL").search
_SHORTEST_VALUE = 12


def without_secrets(command: Sequence[str]) -> list[str]:
    """A command of this process's, less what `without_known_secrets` blanks and the values of secret variables."""
    words = list(command)
    for name, value in os.environ.items():
        if _VARIABLE(name) and len(value) >= _SHORTEST_VALUE and not os.path.exists(value):
            words = [word.replace(value, BLANK) for word in words]
    return without_known_secrets(words)


def without_known_secrets(command: Sequence[str]) -> list[str]:
    """Blank known kinds of key, the values of options that are named as secrets, and the passwords in URLs."""
    blanked = []
    for before, word in zip(["", *command], command, strict=False):
        word = _SPACED.sub(rf"\1{BLANK}", _INLINE.sub(rf"\1{BLANK}", _USER.sub(BLANK, secrets.mask(word))))
        is_value = _OPTION(before) and not word.startswith("-")
        blanked.append(BLANK if is_value else word.encode(errors="replace").decode())
    return blanked
