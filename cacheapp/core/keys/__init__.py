"""What a key looks like."""

import re

from cacheapp.core.errors import BadInput

KEY_PATTERN = "[0-9a-f]{64}|[0-9a-f]{16}"
_LEGACY_LENGTH = 16
_match_key = re.compile(KEY_PATTERN).fullmatch
_match_short_key = re.compile("[0-9a-f]{32}").fullmatch


def is_key(text: object) -> bool:
    return isinstance(text, str) and _match_key(text) is not None


def is_legacy(key: str) -> bool:
    return len(key) == _LEGACY_LENGTH


def any_key(key: str) -> str:
    """Return `key` if an entry can be read or removed under it."""
    if not is_key(key):
        raise _bad_key(key, "a key is 64 lower-case hex digits, or 16 for a legacy key")
    return key


def listed_key(key: str) -> str:
    """Return `key` if an entry of any format can be shown under it. Inspect AI's keys have 32 digits."""
    return key if _match_short_key(key) else any_key(key)


def current_key(key: str) -> str:
    """Return `key` if a new reply can be stored under it."""
    if not is_key(key) or is_legacy(key):
        raise _bad_key(key, "a new reply needs a key of 64 lower-case hex digits")
    return key


def legacy_key(key: str) -> str:
    if not is_key(key) or not is_legacy(key):
        raise _bad_key(key, "a legacy key is 16 lower-case hex digits")
    return key


def _bad_key(key: object, rule: str) -> BadInput:
    return BadInput(f"Bad key {key!r:.80}: {rule}.", "bad-key")
