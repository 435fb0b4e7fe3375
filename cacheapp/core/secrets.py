"""What a secret is, and how one is found, masked or blanked.

A secret is a known form of key, a credential in a URL, the value of a field, header or option that is named as one,
or the value of such a variable in this process's environment. A name alone is never enough: its value must fit.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from cacheapp.core import key_forms

BLANK, MASK = "[redacted]", "****"
"""What stands for a secret in a request, and in a command or a message."""
KEY_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
KEY_PARAMETERS = ("key", "api-key", "api_key", "access_token")
"""Where the providers take their own keys. No entry's key covers these."""
SHORTEST_KEY = 20
"""Local servers take a dummy key such as "ollama", which a prompt or a reply may well contain."""
SIGNED_URL = "a URL with a credential"

# Names are matched in lower case, with a hyphen between their words.
_ALWAYS_SECRET = re.compile(
    r"(?:.*-)?(?:cookie|authorization|auth|credentials?|connection-?string|pwd|(?<!-)token|.*(?:password|passwd|passphrase|secrets?)"
    r"|(?<!-)pass|(?:db|database|pg|sql|mysql|redis|mongo|user|admin|root|proxy|smtp|mail|ssh|ftp|http|key|store)-pass"
    r"|.*(?:api|access|secret|private|subscription|embedding|license|master|virtual)-?key(?:-?id|-?string)?"
    r"|.*(?:access|auth|authorization|api|session|bearer|refresh|security|oauth|(?<![a-z])ad|hf)-?token|x-.*-token)"
).fullmatch
_MAY_BE_SECRET = re.compile(r"(?:.*-)?(?:key|token|pass)").fullmatch
_NEVER_SECRET = re.compile(
    r"(?:.*-)?(?:eos|bos|pad|unk|stop|sep|mask|page|next|cache|idempotency|public|primary|sort|partition|first|second"
    r"|single|multi|one|two|forward|backward|no|skip|use)-(?:key|token|pass|auth)"
).fullmatch
_SIGNS_A_URL = re.compile(r"(?:.*-)?(?:sig|signature)|code|jwt|sas").fullmatch
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[_. ]")

_NO_VALUE = re.compile(
    r"(?i)(?:bearer |basic )?(?:.{0,12}(?:\*{3}|\.{3}).*|[<{$\[%].*|[-+]?\d{0,5}(?:\.\d+(?:e-?\d+)?)?"
    r"|true|false|yes|no|on|off|none|null|auto|default|bearer|basic|oauth2?|include|omit)",
    re.DOTALL,
).fullmatch
_WORDS = re.compile(
    r"(?:(?:[A-Z]?[a-z]{1,19}|[A-Z]{1,19}){1,4}+\d{0,2}(?:[-_./ ]+|\Z)|\d{1,4}(?:[-_./ ]+|\Z))++"
).fullmatch
_EXAMPLE_PASSWORD = re.compile(
    r"(?i).*(?:pass|secret|pwd|change|admin|test|dummy|user|root|guest|postgres)\w{0,8}"
).fullmatch
_EXAMPLE_HOST = re.compile(r"(?i)localhost|127\.0\.0\.1|(?:.*\.)?example\.(?:com|org|net)").fullmatch

# PHP escapes the slashes in JSON.
_SLASHES = r":(?:\\{0,3}/){2}"
_has_url = re.compile(_SLASHES).search
_LOGIN = re.compile(_SLASHES + r"""([^\s/?#@:"'\\]{0,200})(?::([^\s/?#"'\\]{1,200}))?@([\w.-]*)""")
_PARAMETER = re.compile(r"""[?&](?:amp;)?([\w.-]{1,60})=([^\s&#"'\\<>()]++)""")
_ASSIGNED = r"""[=:] ?\\?["']?(?:[Bb]earer |Basic |Token )?"""
_LONG_VALUE = re.compile(_ASSIGNED + r"(?=([\w+/.~-]{12,2000}+={0,2}))", re.ASCII)
_NAMED = re.compile(r"""(?<![\w.-])([\w.-]{1,60}+)\\?["']? ?""" + _ASSIGNED)
_VALUE = re.compile(r"""[^\s,&"']+""").match
_NAME_BEFORE = re.compile(r"""([\w.-]{1,60})\\?["']? ?\Z""").search
_COOKIES = re.compile(r"""(?i)\bcookie: ?([^"'\n]+)""")
_OPTION_AND_VALUE = re.compile(r"""(?<!\S)(--?[\w.-]{1,60}) +(?=["']?([^\s"'-][^\s"']*))""")
_USER_OPTION = re.compile("-[sSkLfvi]{0,6}[uU]|--(?:proxy-)?user").fullmatch
_JOINED_LOGIN = re.compile(r"""(?<!\S)-[sSkLfvi]{0,6}[uU][^\s:=/\\]{2,}:([^\s:"']\S*)""")
# As an argument of its own, no shell expands a value, so `$x7` or `48213` is the password itself.
_NO_ARGUMENT = re.compile(r"(?i)-?\d{0,3}|--.*|-\w|\*{4}|\[\w+\]|<.*>|true|false|yes|no|on|off|none|null").fullmatch
_IS_PASSWORD = re.compile(r".*(?:password|passwd|passphrase|pass|pwd|secret|api-?key)").fullmatch
_USER_AND_PASSWORD = re.compile(r"[^\s:/\\]{2,}:([^\s:]\S*)").fullmatch
_MENTIONS_ONE = re.compile(
    r'(?i)(?:key|keyid|token|secrets?|pass|word|pwd|auth|tion|tials?|ring|headers|cookie)"'
).search


class Secret(NamedTuple):
    name: str
    start: int
    end: int
    """The value's place in the text."""
    masked: str
    """What may be shown in its place."""


def is_secret_name(name: str, *, in_url: bool = False) -> bool:
    """Whether a field, header, option or variable may hold a secret, by its name."""
    return bool(_strength(name) or (in_url and _SIGNS_A_URL(_plain(name))))


def is_secret(name: str, value: str, *, in_url: bool = False) -> bool:
    """So `--max-token 50` and `--text-key question` are none, and `--db-pass tulip` is one."""
    if not is_secret_name(name, in_url=in_url) or _NO_VALUE(value):
        return False
    if _strength(name) == 2 or (in_url and name == "key"):
        return True
    return len(value) >= 6 and not ((len(value) < 20 or "_" in value) and _WORDS(value)) and value[0] not in "/.~"


def find(text: str) -> Iterator[Secret]:
    """The secrets that show themselves for what they are, in any text. Examples and placeholders are left out."""
    for name, match in key_forms.find(text):
        shown = text[match.start() : match.start(1)].strip()[:40].partition("\n")[0]
        yield Secret(name, *match.span(), shown + MASK)
    if _has_url(text):
        for match in _LOGIN.finditer(text):
            if _has_real_password(match) and not match[2].isalpha():
                yield Secret("a URL with a password", *match.span(2), MASK)
        for match in _PARAMETER.finditer(text):
            if is_secret_name(match[1], in_url=True) and _looks_random(match[2], 16):
                yield Secret(SIGNED_URL, *match.span(2), MASK)
    if "uthorization" in text:
        for name, match in _assignments(text):
            if name.lower().endswith("authorization") and _looks_random(match[1], 16):
                yield Secret("an Authorization header", *match.span(1), MASK)


def mask(text: str) -> str:
    """`text` with nothing left of what `find` finds but its prefix."""
    return _replaced(text, ((each.start, each.end, each.masked) for each in find(text)))


def named_fields(settings: object) -> Iterator[str]:
    """The names of stored headers and options that hold a secret, such as `set-cookie`."""
    if isinstance(settings, list):
        for item in settings:
            yield from named_fields(item)
    elif isinstance(settings, dict):
        for name, value in settings.items():
            values = (text for text in (value if isinstance(value, list) else [value]) if isinstance(text, str))
            if any(len(text) > 7 and is_secret(name, text) and not key_forms.is_placeholder(text) for text in values):
                yield name
            yield from named_fields(value)


def may_name_one(json_text: str) -> bool:
    """A quick test for whether any field of a JSON text may be named as a secret."""
    return _MENTIONS_ONE(json_text) is not None


def in_environment() -> dict[str, str]:
    """The secrets in this process's variables, each with what it is."""
    found = {}
    for name in filter(_may_be_secret_variable, os.environ):
        value = os.environ.get(name, "").strip()
        if login := _LOGIN.search(value):
            value = login[2] or ""
        elif not is_secret_name(name.removesuffix("S").rstrip("_0123456789")):
            continue
        if (_looks_random(value, 8) or (len(value) >= SHORTEST_KEY and " " not in value)) and not os.path.exists(value):
            found[value] = f"the value of {name}"
    return found


class Blanker:
    """Blanks the secrets of one request or command, and remembers them, since a reply may repeat one."""

    def __init__(self, keys: Iterable[str] = (), blank: str = BLANK) -> None:
        """`keys` are those that the request was sent with."""
        self._blank = blank
        self._passwords: set[str] = set()
        """Those of URLs. One may be a plain word, so it is a secret only where it stands in a URL."""
        self._known = in_environment() | {key: "its request's key" for key in keys if len(key) >= SHORTEST_KEY}

    def text(self, text: str) -> str:
        """Any text, such as a prompt. Where that is JSON, it stays so."""
        for value in sorted(self._known, key=len, reverse=True):
            text = text.replace(json.dumps(value, ensure_ascii=False)[1:-1], self._blank).replace(value, self._blank)
        spans = [(each.start, each.end, each.masked.replace(MASK, self._blank)) for each in find(text)]
        for match in _LOGIN.finditer(text) if _has_url(text) else ():
            if match[2] and not _NO_VALUE(match[2]):
                spans.append((*match.span(2), self._blank))
                if _has_real_password(match):
                    self._passwords.add(match[2])
            elif not match[2] and _looks_random(match[1], 16):
                spans.append((*match.span(1), self._blank))
        for match in _PARAMETER.finditer(text) if _has_url(text) else ():
            if is_secret(match[1], match[2], in_url=True):
                spans.append((*match.span(2), self._blank))
        for name, match in _assignments(text):
            if _strength(name) and _looks_random(match[1], 12 if _strength(name) == 2 else 24):
                spans.append((*match.span(1), self._blank))
        return _replaced(text, spans)

    def value(self, name: str, value: str) -> str:
        """A setting that has been judged to be a secret."""
        secret = value.rpartition(" ")[2]
        if _looks_random(secret, 8) or len(secret) >= SHORTEST_KEY:
            self._known.setdefault(secret, f"the value of its request's {name:.40}")
        return self._blank if value else value

    def json(self, value: Any) -> Any:
        """Any JSON value, as `text` would leave it."""
        blanked = self.text(text := json.dumps(value, ensure_ascii=False, default=str))
        return value if blanked == text else json.loads(blanked)

    def repeated_in(self, text: str) -> str | None:
        """Says which secret a reply repeats, of the environment's and those that were blanked by their names."""
        if any(f":{password}@" in text for password in self._passwords):
            return "the password of a URL in its request"
        return next((what for value, what in self._known.items() if value in text), None)


def blank_command(command: Sequence[str]) -> list[str]:
    """A command line without its secrets. An argument may itself be a shell's command."""
    blanker, blanked = Blanker(blank=MASK), []
    for place, word in enumerate(command):
        word = blanker.text(word.encode(errors="replace").decode())
        spans = [match.span(1) for match in _COOKIES.finditer(word)]
        for match in _NAMED.finditer(word):
            given = is_secret_name(match[1]) and _VALUE(word, match.end(), match.end() + 2_000)
            if given and is_secret(match[1], given[0]):
                spans.append(given.span())
        options = [(match[1], match[2], match.start(2)) for match in _OPTION_AND_VALUE.finditer(word)]
        spans += (match.span(1) for match in _JOINED_LOGIN.finditer(word))
        option, start = command[place - 1] if place else "", 0
        if word.startswith("--") and "=" in word:
            option, start = word.partition("=")[0], word.index("=") + 1
        if option.startswith("-") and "=" not in option and not (option == "-u" and "python" in command[place - 2]):
            options += [] if word.startswith("-") and not start else [(option, word[start:], start)]
            if _strength(option) == 2 and _IS_PASSWORD(_plain(option)) and _is_literal(word[start:]):
                spans.append((start, len(word)))
        for option, value, start in options:
            if _USER_OPTION(option) and (login := _USER_AND_PASSWORD(value)):
                spans.append((start + login.start(1), start + login.end(1)))
            elif is_secret(option, value) and not os.path.exists(value):
                spans.append((start, start + len(value)))
        blanked.append(_replaced(word, ((*span, MASK) for span in spans)))
    return blanked


def _is_literal(argument: str) -> bool:
    return not (_NO_ARGUMENT(argument) or os.path.exists(argument))


def _plain(name: str) -> str:
    return _WORD_START.sub("-", name[-100:]).lower().strip("-")


@lru_cache(maxsize=4096)
def _strength(name: str) -> int:
    """2 for a name whose value is a secret whatever it looks like, 1 where that depends, and 0 for any other."""
    plain = _plain(name)
    return 0 if _NEVER_SECRET(plain) else 2 if _ALWAYS_SECRET(plain) else int(bool(_MAY_BE_SECRET(plain)))


@lru_cache(maxsize=4096)
def _may_be_secret_variable(name: str) -> bool:
    is_url = name.upper().endswith(("URL", "URI", "DSN", "PROXY"))
    return name not in ("PWD", "OLDPWD") and (is_url or is_secret_name(name.removesuffix("S").rstrip("_0123456789")))


def _has_real_password(login: re.Match[str]) -> bool:
    password, host = login[2] or "", login[3]
    is_example = _EXAMPLE_HOST(host) or _EXAMPLE_PASSWORD(password) or key_forms.is_placeholder(password)
    return len(password) >= 6 and password != login[1] and not (_NO_VALUE(password) or is_example)


def _looks_random(value: str, shortest: int) -> bool:
    return len(value) >= shortest and not (_NO_VALUE(value) or _WORDS(value) or key_forms.is_placeholder(value))


def _assignments(text: str) -> Iterator[tuple[str, re.Match[str]]]:
    """Each `NAME=VALUE` or `"NAME": "VALUE"` with a long value. That is found first, to pass over data quickly."""
    for match in _LONG_VALUE.finditer(text):
        if name := _NAME_BEFORE(text, max(0, match.start() - 64), match.start()):
            yield name[1], match


def _replaced(text: str, spans: Iterable[tuple[int, int, str]]) -> str:
    pieces, done = [], 0
    for start, end, replacement in sorted(spans, key=lambda span: span[0]):
        if start >= done:
            pieces += [text[done:start], replacement]
        done = max(done, end)
    return "".join([*pieces, text[done:]])
