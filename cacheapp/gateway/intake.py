"""Tells a program's model calls, and what goes with them, from its other requests."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from cacheapp.gateway import messages
from cacheapp.gateway.messages import CacheRequest, decoded
from cacheapp.gateway.upstream import Outgoing
from cacheapp.providers import companions, hosts, requests, routes
from cacheapp.providers.base import Role
from cacheapp.providers.requests import ModelRequest, Target

if TYPE_CHECKING:
    from cacheapp.runs.active import ActiveRun

_CLOUD_PROJECT = re.compile(r"/projects/([\w.:-]{1,100})/locations/").search
_USUAL_LIST = re.compile(r"/v1\w*/models|/api/tags|/api/models/").search


def may_be_kept(method: str, where: Target, run: "ActiveRun | None") -> bool:
    """Whether the path calls for a look at the body."""
    return bool((method == "POST" and where.route) or (run and companions.route(method, where.path)))


def is_for_a_provider(where: Target, headers: Mapping[str, str], run: "ActiveRun | None") -> bool:
    is_listed = run is not None and run.hosts.serves_models(where.host or "", where.port)
    return is_listed or _is_surely_for_a_provider(where, headers)


def recognise(
    method: str,
    where: Target,
    headers: Mapping[str, str],
    body: bytes,
    run: "ActiveRun | None",
    draw: int | None = None,
) -> CacheRequest:
    """Read a request. It has no `api` if it is the program's own business, though its path ends as a model's does."""
    keyed = run.keyed_headers if run else []
    # An ingress chooses the service by this header.
    if (host := headers.get("host")) and requests.target_at(host).host != where.host:
        keyed = [*keyed, "host"]
    request = messages.parse_request(method, where, headers, body, draw, keyed)
    route = companions.route(method, where.path) if run else None
    if request.api and (
        (request.call and request.call.has_shape) or (not route and _path_is_proof(request, where, headers, run))
    ):
        return _noted(request, where, run)
    if route and run:
        # These have no body, so the method is what their key covers.
        keyed_body = body if method == "POST" else json.dumps({"method": method}).encode()
        request = messages.parse_request(method, where, headers, keyed_body or b"{}", draw, keyed, route)
        if call := request.call:
            if call.has_shape or is_for_a_provider(where, headers, run):
                return request if call.role is Role.LIST else _noted(request, where, run)
            # Whether these are a provider's is told by the reply, or by the cache.
            if (call.role is Role.LIST and _USUAL_LIST(where.path)) or (method == "GET" and run.header.flags.offline):
                return request
    return replace(request, call=None, api=None)


def asks_a_model(outgoing: Outgoing) -> bool:
    """Whether a request on a route that we do not know has the body of a model call."""
    body = decoded(outgoing.header("content-encoding"), outgoing.body)
    fields = requests.parse_body(outgoing.header("content-type"), body) if b"model" in body else None
    return routes.asks_a_model(fields or {})


def to_send(outgoing: Outgoing, call: ModelRequest | None = None) -> Outgoing:
    """Takes out the headers that speak to cacheapp. A cacheapp server's proxy is told the draw and the scope."""
    if not hosts.is_proxy_path(outgoing.target):
        return outgoing.with_headers(dict.fromkeys(messages.OWN_HEADERS))
    return (
        outgoing.with_headers({"cacheapp-scope": None, **dict(messages.headers_for_proxy(call))}) if call else outgoing
    )


def _is_surely_for_a_provider(where: Target, headers: Mapping[str, str]) -> bool:
    is_known = hosts.is_hosted(where.host or "") or hosts.is_proxy_path(where.path)
    return bool(is_known or hosts.is_an_sdk(headers.get("user-agent", "")) or "anthropic-version" in headers)


def _path_is_proof(request: CacheRequest, where: Target, headers: Mapping[str, str], run: "ActiveRun | None") -> bool:
    if _is_surely_for_a_provider(where, headers) or (request.api and not request.api.shapes):
        return True
    is_likely = is_for_a_provider(where, headers, run) or (not request.call and where.path.startswith("/v1/"))
    return is_likely and routes.is_only_a_model_route(where.path)


def _noted(request: CacheRequest, where: Target, run: "ActiveRun | None") -> CacheRequest:
    if run:
        run.hosts.note_called(where.host or "", where.port, where.address)
        if project := _CLOUD_PROJECT(where.path):
            run.note_cloud_project(project[1])
    return request
