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
_BODY_OPTIONS = ("-d", "--data", "--data-raw", "--data-binary", "--json")


def is_http(text: str) -> bool:
    return text.lstrip().lower().startswith(("post ", "curl ", "http://", "https://"))


def read(text: str) -> CacheRequest:
    """The request as the cache would take it. One that is addressed to our proxy is taken as its upstream gets it."""
    text = text.strip().replace("\r\n", "\n")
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
    try:
        words = shlex.split(text.replace("\\\n", " "))
    except ValueError as error:
        raise BadInput(f"The curl command cannot be read: {error}.") from None
    pairs = list(pairwise(words))
    url = next((word for word in words if word.startswith(("http://", "https://"))), "")
    body = next((value for option, value in pairs if option in _BODY_OPTIONS), "")
    return url, [value for option, value in pairs if option in ("-H", "--header")], body


def _headers(lines: Iterable[str]) -> dict[str, str]:
    return {name.strip().lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
