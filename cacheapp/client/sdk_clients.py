"""The clients for an SDK's `http_client=`, whether the SDK is built on httpx2 or on httpx.

An SDK checks its client's class, and some that are built on httpx2 refuse any class that derives from httpx's. So these
are httpx2's clients, which pass for httpx's in `isinstance`, and hand an SDK on httpx to a twin that is one.

LIBRARY INTERNALS: this reads its caller's frame, and calls the setter of httpx2's `timeout`.
`tests/test_library_internals.py` fails when either stops working.
"""

import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any

import httpx
import httpx2

from cacheapp.client.session import HasSession
from cacheapp.client.transports import AsyncCacheTransport, CacheTransport

_CONNECTION_OPTIONS = ("transport", "verify", "cert", "trust_env", "http1", "http2", "proxy", "mounts", "limits")
_OF_HTTPX = (httpx.Request, httpx.URL, httpx.Headers, httpx.Timeout)
_OF_HTTPX2 = (httpx2.Request, httpx2.URL, httpx2.Headers, httpx2.Timeout)


def make(cache: HasSession, options: dict[str, Any], *, asynchronous: bool) -> Any:
    connection = {name: options.pop(name) for name in _CONNECTION_OPTIONS if name in options}
    if isinstance(options.get("timeout"), httpx.Timeout):
        options["timeout"] = httpx2.Timeout(**options["timeout"].as_dict())
    kind, transport = (AsyncSdkClient, AsyncCacheTransport) if asynchronous else (SdkClient, CacheTransport)
    return kind(transport(cache, **connection), {"follow_redirects": True, **options})


def _callers_library() -> Any:
    """httpx or httpx2, whichever the module that called our caller has imported. None if it has neither."""
    names = sys._getframe(2).f_globals
    return names.get("httpx2") or names.get("httpx")


def _either(name: str) -> Callable[..., Any]:
    """A method that goes to the twin if its arguments are httpx's or, where they are plain, if its caller is."""

    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        given = (*arguments, *options.values())
        is_plain = not any(isinstance(each, _OF_HTTPX2) for each in given)
        wants_httpx = self._has_passed and _callers_library() is httpx
        if any(isinstance(each, _OF_HTTPX) for each in given) or (is_plain and wants_httpx):
            return getattr(self._twin, name)(*arguments, **options)
        return getattr(super(_EitherKind, self), name)(*arguments, **options)

    return method


class _EitherKind:
    _twin_class: type
    _has_passed = False
    build_request, request, send, stream = map(_either, ("build_request", "request", "send", "stream"))

    def __init__(self, transport: Any, options: dict[str, Any]) -> None:
        self._cache_transport, self._auth_option = transport, options.get("auth")
        super().__init__(transport=transport, **options)  # type: ignore[call-arg]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this when the real class does not match."""
        if _callers_library() is httpx2:
            return type(self)
        self._has_passed = True
        return self._twin_class

    @property
    def timeout(self) -> Any:
        """An SDK compares it with its own library's default, to see whether the user has set one."""
        own = super().timeout  # type: ignore[misc]
        return httpx.Timeout(**own.as_dict()) if _callers_library() is httpx else own

    @timeout.setter
    def timeout(self, value: Any) -> None:
        httpx2.Client.timeout.fset(self, value)  # type: ignore[attr-defined]

    @cached_property
    def _twin(self: Any) -> Any:
        return self._twin_class(
            transport=self._cache_transport,
            auth=self._auth_option,
            base_url=str(self.base_url),
            params=self.params.multi_items(),
            headers=self.headers.multi_items(),
            cookies=self.cookies.jar,
            timeout=httpx.Timeout(**self.timeout.as_dict()),
            follow_redirects=self.follow_redirects,
            event_hooks=self.event_hooks,
        )


class SdkClient(_EitherKind, httpx2.Client):
    _twin_class = httpx.Client


class AsyncSdkClient(_EitherKind, httpx2.AsyncClient):
    _twin_class = httpx.AsyncClient
