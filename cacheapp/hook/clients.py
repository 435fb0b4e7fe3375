"""Has Python's HTTP libraries send model calls to the run, however they are set up, and leaves all else alone.

The run may answer that it has no part in a request, or cannot reach its host. The library then sends it as it would
have, so the program gets its own library's answer or error.

LIBRARY INTERNALS: this reads the connection settings of httpx and http.client, and wraps `ClientSession._request` of
aiohttp and `Http._conn_request` of httplib2. `tests/runs/test_libraries.py` fails when those change.
"""

from __future__ import annotations

import os

from . import handover
from .handover import HEADER, origin_of, settings, tls_of
from .patching import on_import, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HOOKED = ("httpx", "httpx2", "requests", "botocore", "aiobotocore", "aiohttp", "urllib", "pip")


def install() -> None:
    on_import("ssl", handover.note_what_contexts_load)
    on_import("socket", handover.refuse_model_hosts)
    on_import("urllib.request", lambda module: handover.hide_the_proxy(module, _HOOKED))
    on_import("http.client", _patch_http_client)
    on_import("httplib2", _patch_httplib2)
    on_import("aiohttp", _patch_aiohttp)
    on_import("tornado.simple_httpclient", _patch_tornado)
    on_import("certifi", _patch_certifi)
    for name in ("httpx", "httpx2"):
        on_import(name, _patch_httpx)
    for prefix in ("", "pip._vendor."):
        on_import(f"{prefix}urllib3", _patch_urllib3)
        on_import(f"{prefix}requests", _patch_requests)


def _patch_httpx(httpx: Any) -> None:
    def for_the_run(transport: Any, request: Any) -> tuple[Any, Any]:
        """The request, and a transport that reaches loopback."""
        pool, url = transport._pool, request.url
        via, proxy = getattr(pool, "_proxy_url", None), ""
        if via:
            login = dict(getattr(pool, "_proxy_headers", ())).get(b"Proxy-Authorization", b"").decode()
            proxy = handover.proxy_url(via.scheme.decode(), via.host.decode(), via.port, login)
        headers, origin = request.headers.copy(), origin_of(url.scheme, url.raw_host.decode(), url.port)
        headers[HEADER] = handover.header(origin, tls_of(pool._ssl_context), proxy)
        where = httpx.URL(scheme="http", host="127.0.0.1", port=settings()["port"], raw_path=url.raw_path)
        timeout = {"timeout": request.extensions.get("timeout", {})}
        sent = httpx.Request(request.method, where, headers=headers, stream=request.stream, extensions=timeout)
        if via or pool._local_address or not pool._http1:
            kind = httpx.HTTPTransport if isinstance(transport, httpx.HTTPTransport) else httpx.AsyncHTTPTransport
            transport = kind(verify=False, limits=httpx.Limits(max_keepalive_connections=0))
        return transport, sent

    def is_wanted(transport: Any, request: Any) -> bool:
        url = request.url
        origin = origin_of(url.scheme, url.raw_host.decode(), url.port)
        is_usual = url.scheme in ("http", "https") and getattr(transport._pool, "_uds", True) is None
        return is_usual and handover.is_wanted(request.method, origin, url.raw_path.decode(), request.headers)

    @wrap(httpx.HTTPTransport, "handle_request")
    def send(original: Any, transport: Any, request: Any) -> Any:
        if _safely(is_wanted, transport, request):
            request.read()
            prepared = _safely(for_the_run, transport, request)
            response = prepared and original(*prepared)
            if response and HEADER not in response.headers:
                return response
            response and response.close()
        return original(transport, request)

    @wrap(httpx.AsyncHTTPTransport, "handle_async_request")
    async def send_async(original: Any, transport: Any, request: Any) -> Any:
        if _safely(is_wanted, transport, request):
            await request.aread()
            prepared = _safely(for_the_run, transport, request)
            response = prepared and await original(*prepared)
            if response and HEADER not in response.headers:
                return response
            response and await response.aclose()
        return await original(transport, request)


def _patch_urllib3(urllib3: Any) -> None:
    """This covers requests and boto3 too."""
    pools: dict[int, Any] = {}

    def describe(pool: Any, method: str, url: str, headers: Any) -> tuple[str, str] | None:
        """The target, and the header for the run. None if the run does not want the request."""
        parts = urllib3.util.parse_url(url)
        where = parts if parts.host else pool
        origin, via = origin_of(where.scheme, where.host, where.port), pool.proxy
        if not handover.is_wanted(method, origin, parts.request_uri, headers):
            return None
        login = {name.lower(): value for name, value in pool.proxy_headers.items()}.get("proxy-authorization")
        proxy = handover.proxy_url(via.scheme, via.host, via.port, login) if via else ""
        tls: dict[str, Any] = tls_of(pool.conn_kw.get("ssl_context")) or {"roots": [], "verify": True, "hostname": True}
        named = [
            os.path.abspath(path)
            for path in (getattr(pool, name, None) for name in ("ca_certs", "ca_cert_dir"))
            if path
        ]
        tls["roots"] = [*tls["roots"], *named]
        tls["system"] = tls.get("system") or not tls["roots"]
        if getattr(pool, "cert_reqs", None) in ("CERT_NONE", "NONE", 0):
            tls["verify"] = tls["hostname"] = False
        if getattr(pool, "cert_file", None):
            tls["cert"] = [os.path.abspath(pool.cert_file), pool.key_file and os.path.abspath(pool.key_file), None]
        return parts.request_uri, handover.header(origin, tls, None if "_socks_options" in pool.conn_kw else proxy)

    @wrap(urllib3.HTTPConnectionPool, "urlopen")
    def urlopen(
        original: Any,
        pool: Any,
        method: str,
        url: str,
        body: Any = None,
        headers: Any = None,
        *rest: Any,
        **options: Any,
    ) -> Any:
        given = pool.headers if headers is None else headers
        described = _safely(describe, pool, method, url, given)
        if described:
            body = _whole(body)
            if os.getpid() not in pools:
                pools[os.getpid()] = urllib3.HTTPConnectionPool("127.0.0.1", settings()["port"], maxsize=1024)
            # The library follows a redirect and retries, as it would have. Each time comes through here again.
            own = {"timeout": pool.timeout, "retries": pool.retries, **options, "assert_same_host": False}
            sent = {**given, HEADER: described[1]}
            response = original(pools[os.getpid()], method, described[0], body, sent, *rest, **own)
            if HEADER not in response.headers:
                return response
            response.read()
            response.release_conn()
        return original(pool, method, url, body, headers, *rest, **options)


def _patch_requests(requests: Any) -> None:
    """A bundle in the environment overrides a session's own `verify`, and the run has put one there."""

    @wrap(requests.Session, "merge_environment_settings")
    def merge(original: Any, session: Any, url: Any, proxies: Any, stream: Any, verify: Any, cert: Any) -> Any:
        merged, run = original(session, url, proxies, stream, verify, cert), settings()
        if run and verify in (None, True) and merged["verify"] == run["bundle"]:
            own = session.verify if verify is None else verify
            merged["verify"] = run["users_bundle"] or own
        return merged


def _patch_certifi(certifi: Any) -> None:
    """For a library that goes through the run's proxy, and names certifi's roots itself."""
    bundle = os.environ.get("CACHEAPP_RUN_CERTIFI", "")
    if os.path.isfile(bundle):
        certifi.where = lambda: bundle


def _patch_http_client(client: Any) -> None:
    """This covers urllib too."""

    @wrap(client.HTTPConnection, "request")
    def request(
        original: Any, connection: Any, method: str, url: str, body: Any = None, headers: Any = None, **options: Any
    ) -> None:
        is_urllib3 = any("urllib3" in each.__module__ for each in type(connection).__mro__)
        described = None if is_urllib3 else _safely(_describe_connection, connection, method, url, headers or {})
        if described:
            body, own = _whole(body), client.HTTPConnection("127.0.0.1", settings()["port"], connection.timeout)
            sent = {**(headers or {}), HEADER: described[1], "Connection": "close"}
            original(own, method, described[0], body, sent, **options)
            try:
                answer = own.getresponse()
            except Exception as error:
                answer = error
            if isinstance(answer, Exception) or HEADER not in answer.headers:
                connection._cacheapp_answer = answer
                return
            answer.close()
        if not is_urllib3 and vars(connection).pop("_cacheapp_connects", False):
            connection.connect()
        original(connection, method, url, body, headers or {}, **options)

    @wrap(client.HTTPConnection, "getresponse")
    def getresponse(original: Any, connection: Any, *arguments: Any, **options: Any) -> Any:
        answer = vars(connection).pop("_cacheapp_answer", None)
        if isinstance(answer, Exception):
            raise answer
        return original(connection, *arguments, **options) if answer is None else answer


def _describe_connection(connection: Any, method: str, url: str, headers: Any) -> tuple[str, str] | None:
    from urllib.parse import urlsplit

    parts, context = urlsplit(url), getattr(connection, "_context", None)
    origin, proxy = origin_of("https" if context else "http", connection.host, connection.port), ""
    if connection._tunnel_host or parts.netloc:
        sent = {name.lower(): value for name, value in {**headers, **connection._tunnel_headers}.items()}
        proxy = handover.proxy_url("http", connection.host, connection.port, sent.get("proxy-authorization"))
        tunnelled = connection._tunnel_host and origin_of("https", connection._tunnel_host, connection._tunnel_port)
        origin = tunnelled or f"{parts.scheme}://{parts.netloc}"
        url = url[len(f"{parts.scheme}://{parts.netloc}") :] if parts.netloc else url
    is_wanted = handover.is_wanted(method, origin, url, headers)
    return (url or "/", handover.header(origin, tls_of(context), proxy)) if is_wanted else None


def _patch_httplib2(httplib2: Any) -> None:
    """It connects before it sends, which a replay must not need."""

    @wrap(httplib2.Http, "_conn_request")
    def request(original: Any, http: Any, connection: Any, *arguments: Any) -> Any:
        via = getattr(connection, "proxy_info", None)
        if via and handover.is_the_run(f"{via.proxy_host}:{via.proxy_port}"):
            connection.proxy_info = None
        connect = connection.connect

        def connect_later() -> None:
            del connection.connect
            connection._cacheapp_connects = True

        if connection.sock is None and connect is not None:
            connection.connect = connect_later
        return original(http, connection, *arguments)


def _patch_aiohttp(aiohttp: Any) -> None:
    import contextvars

    is_direct = contextvars.ContextVar("cacheapp_is_direct", default=False)
    has_sent = contextvars.ContextVar("cacheapp_has_sent", default=False)

    def hand_over(connector: Any, request: Any) -> None:
        url, via, is_first_hop = request.url, request.proxy, not has_sent.get()
        has_sent.set(True)
        origin = origin_of({"ws": "http", "wss": "https"}.get(url.scheme, url.scheme), url.raw_host, url.port)
        if is_direct.get() or not handover.is_wanted(request.method, origin, url.raw_path_qs, request.headers):
            return
        context = connector._get_ssl_context(request) if origin.startswith("https") else None
        login = request.proxy_auth and request.proxy_auth.encode()
        proxy = handover.proxy_url(via.scheme, via.host, via.port, login) if via else ""
        # After a redirect, sending again would repeat the requests before this one too.
        can_resend = is_first_hop and isinstance(request.body, (bytes, aiohttp.BytesPayload))
        request.headers[HEADER] = handover.header(origin, tls_of(context), proxy, can_resend=can_resend)
        request.url = type(url)(f"http://127.0.0.1:{settings()['port']}{url.raw_path_qs}", encoded=True)
        request.proxy = None

    @wrap(aiohttp.TCPConnector, "connect")
    async def connect(original: Any, connector: Any, request: Any, *arguments: Any, **options: Any) -> Any:
        _safely(hand_over, connector, request)
        return await original(connector, request, *arguments, **options)

    @wrap(aiohttp.ClientSession, "_request")
    async def send(original: Any, *arguments: Any, **options: Any) -> Any:
        has_sent.set(False)
        response = await original(*arguments, **options)
        if HEADER not in response.headers:
            return response
        response.release()
        token = is_direct.set(True)
        try:
            return await original(*arguments, **options)
        finally:
            is_direct.reset(token)


def _patch_tornado(module: Any) -> None:
    import copy
    from urllib.parse import urlsplit

    def for_the_run(request: Any) -> Any:
        parts = urlsplit(request.url)
        origin, target = f"{parts.scheme}://{parts.netloc}", request.url.partition(parts.netloc)[2] or "/"
        if request.body_producer or not handover.is_wanted(request.method, origin, target, request.headers):
            return None
        roots = [os.path.abspath(request.ca_certs)] if request.ca_certs else []
        verify = request.validate_cert is not False
        tls = tls_of(request.ssl_options) or {"roots": roots, "system": not roots, "verify": verify, "hostname": verify}
        sent = copy.copy(request.request)
        sent.url, sent.headers = f"http://127.0.0.1:{settings()['port']}{target}", request.headers.copy()
        sent.headers[HEADER] = handover.header(origin, tls, "")
        return type(request)(sent, request.defaults)

    @wrap(module.SimpleAsyncHTTPClient, "fetch_impl")
    def fetch(original: Any, client: Any, request: Any, callback: Any) -> Any:
        def answered(response: Any) -> None:
            response.request, response.effective_url = request.request, request.url
            original(client, request, callback) if HEADER in response.headers else callback(response)

        sent = _safely(for_the_run, request)
        return original(client, sent, answered) if sent else original(client, request, callback)


def _whole(body: Any) -> Any:
    """A body that can be sent twice."""
    if hasattr(body, "read"):
        return body.read()
    if body is None or isinstance(body, (str, bytes, bytearray, memoryview)):
        return body
    return b"".join(chunk.encode() if isinstance(chunk, str) else chunk for chunk in body)


def _safely(function: Any, *arguments: Any) -> Any:
    """If a library has changed, its request goes on as it would have, and the run is told."""
    try:
        return function(*arguments)
    except Exception as error:
        handover.note("failed", f"{function.__qualname__.partition('.')[0]}: {error!r}".replace("\n", " ")[:200])
        return None
