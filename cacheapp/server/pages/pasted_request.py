"""Reads an HTTP request as people paste one: as it is on the wire, or as a curl command."""

import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise

from cacheapp.core.errors import BadInput, NotFound
from cacheapp.gateway import messages
from cacheapp.gateway.messages import CacheRequest
from cacheapp.providers import requests
from cacheapp.server.proxy import upstreams

_FIRST_LINE = re.compile(r"(?:POST\s+(\S+)|(https?://\S+))(?:\s+HTTP/[\d.]+)?\s*", re.IGNORECASE).fullmatch
_THROUGH_PROXY = re.compile(r"https?://[^/]+/proxy/[^/]+/([^/?]+)(.*)").fullmatch
_BODY_OPTIONS = ("-d", "--data", "--data-raw", "--data-ascii", "--data-binary", "--json")
_SHELL_PROMPT = re.compile(r"\A\s*(?:[$%>]\s+)?")
# Quoted text and escapes, as a shell reads them. The group is what lies in `$'...'`, which `shlex` does not know.
_QUOTED = re.compile(r"""\$'((?:\\.|[^'\\])*)'|'[^']*'|"(?:\\.|[^"\\])*"|\\.""", re.DOTALL)
_JOINED_OPTION = re.compile(r"-[sSLNkiv]*([dH])(.*)|(--[\w-]+)=(.*)", re.DOTALL).fullmatch
_URL = re.compile(r"https?://\S+|[\w.-]+(?::\d+)?/(?:v1|api|proxy)\S*").fullmatch


def is_http(text: str) -> bool:
    return _SHELL_PROMPT.sub("", text).lower().startswith(("post ", "curl ", "curl.exe ", "http://", "https://"))


def read(text: str) -> CacheRequest:
    """The request as the cache would take it. One that is addressed to our proxy is taken as its upstream gets it."""
    text = _SHELL_PROMPT.sub("", text).strip().replace("\r\n", "\n")
    url, lines, body = _from_curl(text) if text.lower().startswith("curl") else _from_wire(text)
    headers = _headers(lines)
    if url.startswith("/"):
        host = headers.get("host", "")
        if not (host or url.startswith("/proxy/")):
            raise BadInput("Give the whole URL after POST, or a Host header.")
        scheme = "http" if host.startswith(("localhost", "127.", "[::1]")) else "https"
        url = f"{scheme}://{host or 'proxy'}{url}"
    if through := _THROUGH_PROXY(url):
        with suppress(NotFound):
            url = upstreams.recent(through[1]).url + through[2]
    try:
        request = messages.parse_request("POST", requests.target(url), headers, body.encode(errors="replace"))
    except ValueError as error:
        raise BadInput(str(error)) from None
    if request.call is None:
        raise BadInput("The body is not a JSON object." if request.api else "The URL is not that of a model call.")
    return request


def _from_wire(text: str) -> tuple[str, list[str], str]:
    head, brace, rest = text.partition("\n{") if "\n\n" not in text.partition("{")[0] else text.partition("\n\n")
    first, *lines = head.split("\n")
    if not (match := _FIRST_LINE(first)):
        raise BadInput("The first line must be POST and a URL.")
    return match[1] or match[2], lines, brace.strip() + rest


def _from_curl(text: str) -> tuple[str, list[str], str]:
    if '^"' in text:
        # As a browser copies it for Windows' cmd, where a caret escapes the next character.
        text = re.sub(r"\^\n|\^(.)", r"\1", text)
    try:
        words = [each for word in shlex.split(_QUOTED.sub(_plainly_quoted, text)) for each in _option_and_value(word)]
    except ValueError as error:
        raise BadInput(f"The curl command cannot be read: {error}.") from None
    pairs = list(pairwise(words))
    url = next(filter(_URL, words), "")
    body = next((value for option, value in pairs if option in _BODY_OPTIONS), "")
    if not url:
        raise BadInput("The curl command has no URL.")
    if body.startswith("@"):
        raise BadInput(f"The curl command reads its body from {body[1:]!r:.60}. Paste the body in its place.")
    headers = [value for option, value in pairs if option in ("-H", "--header")]
    return url if "://" in url else f"http://{url}", headers, body


def _plainly_quoted(match: re.Match[str]) -> str:
    if match[1] is None:
        return "" if match[0] == "\\\n" else match[0]
    unescaped = match[1].encode("latin-1", "backslashreplace").decode("unicode_escape")
    return shlex.quote(unescaped.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))


def _option_and_value(word: str) -> list[str]:
    """Splits `-dBODY` and `--data=BODY` in two."""
    if not (match := _JOINED_OPTION(word)):
        return [word]
    return [match[3], match[4]] if match[3] else [f"-{match[1]}", *filter(None, [match[2]])]


def _headers(lines: Iterable[str]) -> dict[str, str]:
    return {name.strip().lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
