"""Finds the keys and tokens of known services, by their real prefix and length. `secrets` is built on this."""

import re
import string
from collections.abc import Iterator

_URL_SAFE = "[A-Za-z0-9_-]"
_ALNUM = "[A-Za-z0-9]"

# What it is, the literal prefixes that it starts with, and what follows them.
_CREDENTIALS = (
    ("an Anthropic API key", ("sk-ant-",), rf"[a-z]+\d\d-{_URL_SAFE}{{40,}}"),
    ("an OpenRouter API key", ("sk-or-v1-",), "[0-9a-f]{64}"),
    ("an OpenAI API key", ("sk-proj-", "sk-svcacct-", "sk-admin-", "sk-None-"), f"{_URL_SAFE}{{40,}}"),
    ("an OpenAI or DeepSeek API key", ("sk-",), f"(?:{_ALNUM}{{48}}|[0-9a-f]{{32}})"),
    ("a Google API key", ("AIza",), f"{_URL_SAFE}{{35}}"),
    ("a Google OAuth token", ("ya29.",), r"[A-Za-z0-9_.-]{50,}"),
    ("a Google OAuth client secret", ("GOCSPX-",), f"{_URL_SAFE}{{28}}"),
    ("a Hugging Face token", ("hf_",), f"{_ALNUM}{{34,40}}"),
    ("a Groq API key", ("gsk_",), f"{_ALNUM}{{48,56}}"),
    ("an xAI API key", ("xai-",), f"{_ALNUM}{{80}}"),
    ("a Perplexity API key", ("pplx-",), f"{_ALNUM}{{48}}"),
    ("a Replicate token", ("r8_",), f"{_ALNUM}{{37}}"),
    ("a Together API key", ("tgp_v1_",), f"{_URL_SAFE}{{43}}"),
    ("a Cerebras API key", ("csk-",), "[a-z0-9]{48}"),
    ("an NVIDIA API key", ("nvapi-",), f"{_URL_SAFE}{{60,}}"),
    ("an AWS access key", ("AKIA",), "[A-Z0-9]{16}"),
    # With no digit, it is far more likely a word such as ASIAPACIFICSALESDATA.
    ("an AWS access key", ("ASIA",), r"(?=[A-Z]{0,15}\d)[A-Z0-9]{16}"),
    (
        "an AWS secret key",
        ("aws_secret_access_key", "AWS_SECRET_ACCESS_KEY", "SecretAccessKey"),
        r"""["']? {0,20}[=:] {0,20}["']?[A-Za-z0-9+/]{40}""",
    ),
    ("an Amazon Bedrock API key", ("ABSK",), "[A-Za-z0-9+/]{100,}={0,2}"),
    ("an Azure storage key", ("AccountKey=",), "[A-Za-z0-9+/]{86}=="),
    ("a GitHub token", ("ghp_", "gho_", "ghu_", "ghs_", "ghr_"), f"{_ALNUM}{{36,}}"),
    ("a GitHub token", ("github_pat_",), "[A-Za-z0-9_]{70,}"),
    ("a GitLab token", ("glpat-",), f"{_URL_SAFE}{{20,}}"),
    ("a Slack token", ("xoxb-", "xoxp-"), r"\d{8,}-[A-Za-z0-9-]{24,}"),
    ("a Stripe key", ("sk_live_", "rk_live_"), f"{_ALNUM}{{24,}}"),
    ("a cacheapp token", ("cacheapp_",), "[0-9a-f]{48}"),
)


def _starts_a_word(prefix: str) -> str:
    """The letter or digit that ends an escape, as in \\n, %20 or a terminal's colour code, is no part of a word."""
    escapes = (r"\\[nrt]", "%[0-9A-Fa-f]{2}", r"\\u[0-9A-Fa-f]{4}", r"[\[;]\dm", r"[\[;]\d\dm")
    return f"(?:(?<!{_ALNUM}{prefix})|{'|'.join(f'(?<={escape}{prefix})' for escape in escapes)})"


# Each pattern opens with its literal prefix, and looks behind only after that, so that `re` can skip ahead.
# They are compiled when first used, since compiling them all would slow every program's start.
_PATTERNS = [
    (name, prefix, rf"{re.escape(prefix)}{_starts_a_word(re.escape(prefix))}({rest})(?!{_ALNUM})")
    for name, prefixes, rest in _CREDENTIALS
    for prefix in prefixes
] + [
    # Azure's AI services mark a key in its middle, not at its start.
    ("an Azure AI key", "JQQJ99", rf"(?<!{_ALNUM})({_ALNUM}{{52}}JQQJ99{_ALNUM}{{26}})(?!{_ALNUM})"),
    (
        "a private key",
        "PRIVATE KEY",
        (
            r"-----BEGIN (?:[A-Z0-9]+ )?PRIVATE KEY(?: BLOCK)?-----(?:[\s>#]|\\[rn])*+"
            r"(?:[A-Za-z-]{1,20}: [^\n\\]{1,200}(?:\s|\\[rn])++){0,4}"
            r"([A-Za-z0-9+/]{32}(?:[A-Za-z0-9+/=\s>#]|\\[rn])*+)"
        ),
    ),
]
# Every credential but a private key has 20 such characters in a row, and most text does not.
_LONG_RUN = bytes(
    1 if chr(byte).isascii() and (chr(byte).isalnum() or chr(byte) in "_-+/.") else 0 for byte in range(256)
)
_BASE64_ALPHABETS = [string.ascii_letters + string.digits + extra for extra in ("+/", "-_")]
_BLOB = 300
"""The length from which a run of base64 is taken for data."""
_PLACEHOLDER = re.compile(
    r"(?i:example|placeholder|redacted|replace[_-]?(?:this|me|with)|x{8}|your[_-]|[_-]here\b|your(?:api|key|token))"
)


def find(text: str) -> Iterator[tuple[str, re.Match[str]]]:
    """What each is, and where. A match's first group is what follows the prefix."""
    if b"\1" * 20 in text.encode("ascii", "replace").translate(_LONG_RUN):
        for name, prefix, pattern in _PATTERNS:
            for match in re.finditer(pattern, text) if prefix in text else ():
                if not is_placeholder(match[1]) and not _is_inside_base64(text, *match.span()):
                    yield name, match


def _is_inside_base64(text: str, start: int, end: int) -> bool:
    """Whether a match is a piece of a long encoded image or signature, where any prefix turns up by chance."""
    before, after = text[max(0, start - _BLOB) : start], text[end : end + _BLOB]
    for alphabet in _BASE64_ALPHABETS:
        around = before[len(before.rstrip(alphabet)) :] + after[: len(after) - len(after.lstrip(alphabet))]
        # One character repeated is a rule or padding, not data.
        if len(around) + end - start >= _BLOB and len(set(around)) > 2 and not text[start:end].strip(alphabet + "="):
            return True
    return False


def is_placeholder(body: str) -> bool:
    """Such as a run of x's, `YOUR_KEY_HERE`, or the `...EXAMPLE` keys in AWS's manuals."""
    return bool(_PLACEHOLDER.search(body[:200])) or len(set(body[-32:])) <= 2
