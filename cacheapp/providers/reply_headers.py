"""The headers of a reply that programs read, which an entry keeps. None is a cookie or names an account."""

import re
from collections.abc import Iterable

from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Usage
from cacheapp.providers import base

_BEDROCK_COUNTS = [
    f"x-amzn-bedrock-{name}-token-count" for name in ("input", "output", "cache-read-input", "cache-write-input")
]
KEPT = frozenset(
    {"request-id", "x-request-id", "x-amzn-requestid", "openai-model", "openai-processing-ms"}
    | {*_BEDROCK_COUNTS, "x-amzn-bedrock-invocation-latency", "x-amzn-bedrock-content-type"}
    | {"x-amzn-invoked-production-variant", "x-amzn-sagemaker-content-type"}
    | {"x-prompt-tokens", "x-generated-tokens", "x-compute-time", "x-litellm-response-cost", "x-goog-upload-status"}
)
_IS_PLAIN = re.compile(r"[!-~](?:[ -~]{0,198}[!-~])?").fullmatch


def kept(headers: Iterable[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
    """An entry may be a stranger's, so its headers pass through here again when they are replayed."""
    return tuple({name: value for name, value in headers if name in KEPT and _IS_PLAIN(value)}.items())


def usage(headers: Iterable[tuple[str, str]]) -> Usage:
    """The token counts that Bedrock and TGI report only in headers."""
    counts = Node({name: int(value) for name, value in headers if value.isdecimal() and len(value) < 10})
    fresh, output, read, written = (counts[name] for name in _BEDROCK_COUNTS)
    asked, answered = fresh or counts["x-prompt-tokens"], output or counts["x-generated-tokens"]
    return base.reported(base.total(asked, read, written), answered.count, None, read.count, cache_write=written.count)
