"""What an HTTP request to a model asks for, and its key."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from cacheapp.core import jsontext, secrets
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Context, KeptRequest
from cacheapp.core.request import Request
from cacheapp.core.secrets import Blanker
from cacheapp.providers import companions, multipart, routes, sampling, state
from cacheapp.providers.base import SIGNING_SECRETS, Api, Role, Route
from cacheapp.providers.credentials import kept_body

KEY_VERSION = "cacheapp-http-v1"
VERSION_HEADERS = (
    *("anthropic-beta", "anthropic-version", "openai-beta", "openai-version"),
    *("api-version", "x-api-version", "azureml-model-deployment"),
)
# With these, a gateway sends one URL's requests to different providers.
_ROUTING_HEADERS = (
    *("helicone-target-url", "helicone-openai-api-base"),
    *(f"x-portkey-{name}" for name in ("provider", "config", "virtual-key", "custom-host", "azure-deployment-id")),
)
_CHOOSES_A_MODEL = re.compile(
    r"(?!.*(?:wait-for|request-id|trace|-key$|-token$|secret))(?:.*-)?"
    r"(?:models?|modelid|modelname|deployment|provider|adapter|lora|resource-name)(?:-.*)?"
).fullmatch

_USUAL_PORTS = {"http": 80, "https": 443}
_NOT_FIELDS = ("base_url", "draw_index")
_USUAL_ACCEPT = ("*/*", "application/json")


@dataclass(frozen=True, slots=True)
class Target:
    """A URL, split into what a key covers and what it must not."""

    route: Route | None
    scheme: str
    host: str | None
    port: int | None
    path: str
    query: list[tuple[str, str]]
    credentials: tuple[str, ...]

    @property
    def keyed(self) -> tuple[object, ...]:
        return self.scheme, self.host, self.port, self.path, self.query

    @property
    def address(self) -> str:
        """The host, with its port unless that is the usual one."""
        host = f"[{self.host}]" if ":" in (self.host or "") else self.host or ""
        return host if self.port in (None, _USUAL_PORTS.get(self.scheme)) else f"{host}:{self.port}"

    @property
    def url(self) -> str:
        """The URL without its credentials."""
        pairs = [
            (name, secrets.BLANK if value in self.credentials or secrets.is_secret(name, value, in_url=True) else value)
            for name, value in self.query
        ]
        path, query = quote(self.path, "/:@,=+", errors="surrogateescape"), urlencode(pairs, errors="surrogateescape")
        return f"{self.scheme}{'://' * bool(self.scheme)}{self.address}{path}{'?' * bool(query)}{query}"


@dataclass(frozen=True, slots=True)
class ModelRequest:
    api: Api
    key: str
    model: str | None
    streams: bool
    expect_json: bool
    stateful: str | None
    body: bytes
    target: Target
    headers: dict[str, list[str]]
    """Those that the key covers."""
    draw: int
    content_type: str = ""
    background: bool = False
    """Whether a model call starts a job at the provider."""
    role: Role = Role.CALL
    has_shape: bool = True
    """Whether its body shows that it is for a model, whatever its host."""
    is_sampled: bool = False
    """Whether it generates, with a temperature that is not 0 and no seed."""
    conversation: str | None = None
    """The id of a conversation that the provider holds, to which this call adds a turn."""
    context: Context = ()

    def fields(self) -> dict[str, Any]:
        """The body, parsed anew."""
        return parse_body(self.content_type, self.body) or {}

    def kept(self, blanker: Blanker) -> KeptRequest:
        """The request as an entry keeps it."""
        for name, value in self.target.query:
            if secrets.is_secret(name, value, in_url=True):
                blanker.value(name, value)
        body = kept_body(self.fields(), blanker)
        headers = tuple((name, _kept_header(name, ",".join(values))) for name, values in sorted(self.headers.items()))
        return KeptRequest(blanker.text(self.target.url), body, headers, self.draw, context=self.context)

    def key_for(self, draw: int, context: Context = ()) -> str:
        """Its key as another draw, or in another context."""
        if draw == self.draw and context == self.context:
            return self.key
        if context and (self.draw, self.context) == (0, ()):
            return in_context(self.key, context, draw)
        return key(self.target.keyed, self.headers, draw, self.fields(), context)

    def rekeyed(self, **changes: Any) -> "ModelRequest":
        """A copy with other fields, and the key that those give it."""
        made = dataclasses.replace(self, **changes)
        return dataclasses.replace(
            made, key=key(made.target.keyed, made.headers, made.draw, made.fields(), made.context)
        )

    def tools_with_schema(self) -> set[str]:
        """The names of the tools whose arguments are JSON. A custom tool takes any text."""
        body = Node(self.fields())
        given = [*body["tools"], *body["functions"], *body["toolConfig"]["tools"]]
        tools = (tool["function"] or tool["toolSpec"] or tool for tool in given)
        return {
            tool["name"].text for tool in tools if tool["parameters"] or tool["input_schema"] or tool["inputSchema"]
        }

    def named_state(self) -> str | None:
        return state.named_state(self.api, Node(self.fields()))


@lru_cache(maxsize=256)
def target(url: str) -> Target:
    parts = urlsplit(url)
    path = unquote(parts.path, errors="surrogateescape")
    route = routes.route(path)
    pairs = parse_qsl(parts.query, keep_blank_values=True, errors="surrogateescape")
    unkeyed = secrets.KEY_PARAMETERS + (route.api.volatile_parameters if route else ())
    query = sorted((pair for pair in pairs if pair[0] not in unkeyed), key=lambda pair: pair[0])
    credentials = tuple(value for name, value in pairs if name in secrets.KEY_PARAMETERS + SIGNING_SECRETS)
    port = parts.port or _USUAL_PORTS.get(parts.scheme)
    return Target(route, parts.scheme, parts.hostname, port, path, query, credentials)


def read(
    where: Target, route: Route, headers: Mapping[str, str], body: bytes, draw: int, more_headers: Sequence[str] = ()
) -> ModelRequest | None:
    """Read a model call. None if the body is neither a JSON object nor a form. `headers` have lower-case names."""
    api, content_type = route.api, headers.get("content-type", "")
    form = multipart.parse(content_type, body)
    # JSON takes the form that the key covers while it is parsed, which saves a second pass.
    fields = Node(_json_object(_parse_for_key, body) if form is None else _with_property_order(form))
    if fields.value is None:
        return None
    stream = fields["stream"].value if form is None else fields["stream"].text.lower() == "true"
    keyed = keyed_headers(headers, api, more_headers)
    streams = route.streams or stream is True or (api.streams_by_default and stream is not False)
    background, is_call = state.is_background(api, fields), route.role is Role.CALL
    if not is_call and fields["purpose"].text == "batch" and fields["file"].mapping:
        # A batch's file often has a temporary name, which no model sees.
        fields["file"].value["filename"] = "batch"
        body, content_type = jsontext.dump(fields.value).encode(), ""
    return ModelRequest(
        api=api,
        key=_digest(where.keyed, keyed, draw, fields.value),
        target=where,
        headers=keyed,
        draw=draw,
        model=route.model or fields["model"].text or _reranking_model(fields) or None,
        streams=streams,
        expect_json=api.expects_json(fields),
        stateful=state.why_stateful(api, fields),
        body=body,
        content_type=content_type,
        background=background,
        role=Role.JOB if is_call and background and not streams else route.role,
        has_shape=routes.has_shape(api, fields.value) if is_call else companions.is_for_a_model(fields.value),
        is_sampled=route.role in (Role.CALL, Role.JOB) and sampling.is_sampled(api, fields),
        conversation=route.conversation or state.conversation_of(fields),
    )


def parse_body(content_type: str, body: bytes) -> dict[str, Any] | None:
    """The fields of a JSON object or a multipart form, or None for any other body.

    They can always be written as strict JSON: a NaN or an infinity reads as `{"$number": "-Infinity"}`.
    """
    form = multipart.parse(content_type, body)
    return _json_object(_parse_plain, body) if form is None else form


def keep(request: Request, seconds: float) -> KeptRequest | None:
    """A harnessr request as an entry keeps it. None if it holds what JSON cannot."""
    given = {each.name: getattr(request, each.name) for each in dataclasses.fields(request) if each.init}
    fields = {name: value for name, value in given.items() if value is not None and name not in _NOT_FIELDS}
    try:
        body = kept_body(jsontext.parse(jsontext.dump(fields)), Blanker())
        return KeptRequest(target(request.base_url).url, body, draw=request.draw_index, seconds=seconds)
    except (TypeError, ValueError):
        return None


def target_at(address: str) -> Target:
    """The host and the port of a recorded `Target.address`. It has neither if that is not one."""
    try:
        return target(f"//{address}")
    except ValueError:
        return target("")


def address_of(url: str) -> str | None:
    try:
        return target(url).address or None
    except ValueError:
        return None


def keyed_headers(headers: Mapping[str, str], api: Api, more: Sequence[str] = ()) -> dict[str, list[str]]:
    """The headers that a key covers: those that change any API's reply, and those that change this one's."""
    keyed = {name: sorted(map(str.strip, headers[name].split(","))) for name in VERSION_HEADERS if name in headers}
    keyed |= {name: [headers[name]] for name in _ROUTING_HEADERS if name in headers}
    for name in api.reply_headers:
        if name in headers and not (name.endswith("accept") and headers[name] in _USUAL_ACCEPT):
            keyed[name] = [headers[name]]
    for name in headers:
        # Some servers and proxies turn one of these marks into the other.
        if _chooses_a_model(plain := name.replace("_", "-")) or plain in more:
            keyed.setdefault(plain, [headers[name]])
    return keyed


def without_chosen_model(keyed: Mapping[str, list[str]], api: Api) -> dict[str, list[str]]:
    """The keyed headers, less those that records with the first version of keys did not cover."""
    covered = (*VERSION_HEADERS, *_ROUTING_HEADERS, *api.reply_headers)
    return {name: values for name, values in keyed.items() if name in covered}


@lru_cache(maxsize=1024)
def _chooses_a_model(name: str) -> bool:
    return _CHOOSES_A_MODEL(name) is not None


def key(
    target_keyed: Sequence[object],
    keyed_headers: Mapping[str, list[str]],
    draw: int,
    fields: Mapping[str, Any],
    context: Context = (),
) -> str:
    """The key of a request. `fields` are as `parse_body` gives them, and are left unchanged."""
    plain = _digest(target_keyed, dict(keyed_headers), 0 if context else draw, _with_property_order(dict(fields)))
    return in_context(plain, context, draw) if context else plain


def in_context(plain_key: str, context: Context, draw: int) -> str:
    """The key of a draw in a context. `plain_key` is that of draw 0 in none."""
    return _digest(plain_key, dict(context), draw)


def _digest(*covered: object) -> str:
    return hashlib.sha256(_canonical([KEY_VERSION, *covered]).encode()).hexdigest()


def _kept_header(name: str, value: str) -> str:
    """A gateway's routing header may hold a key, so only its hash is kept."""
    if not (name == "x-portkey-config" or secrets.is_secret_name(name) or any(mark in value for mark in "@?{")):
        return value
    return f"sha256:{hashlib.sha256(value.encode(errors='replace')).hexdigest()[:16]}"


def _reranking_model(fields: Node) -> str:
    return fields["rerankingConfiguration"]["bedrockRerankingConfiguration"]["modelConfiguration"]["modelArn"].text


def _json_object(parse: Callable[[bytes], Any], body: bytes) -> dict[str, Any] | None:
    try:
        value = parse(body)
    except ValueError:
        return None
    # A bare NaN reads as an object too.
    return value if isinstance(value, dict) and b"{" in body else None


def _plain_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    made = dict(pairs)
    if len(made) < len(pairs):
        raise ValueError("servers disagree on what a repeated field means")
    return made


def _keyed_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    made = _plain_object(pairs)
    # Fields are sorted for the key, but the order of a schema's properties sets the order of the reply.
    if isinstance(properties := made.get("properties"), dict):
        made["properties"] = [list(properties), properties]
    return made


def _with_property_order(value: Any) -> Any:
    if isinstance(value, dict):
        return _keyed_object([(name, _with_property_order(item)) for name, item in value.items()])
    return list(map(_with_property_order, value)) if isinstance(value, list) else value


def _not_finite(spelling: str) -> dict[str, str]:
    return {"$number": spelling}


_canonical = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode
_parse_plain = jsontext.object_parser(_plain_object, _not_finite)
_parse_for_key = jsontext.object_parser(_keyed_object, _not_finite)
