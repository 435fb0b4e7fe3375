"""What an HTTP request to a model asks for, and its key."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from cacheapp.core import jsontext
from cacheapp.core.jsontext import Node
from cacheapp.providers import multipart, routes, state
from cacheapp.providers.base import SIGNING_SECRETS, Api, Route
from cacheapp.providers.credentials import without_credentials as without_credentials
from cacheapp.providers.prompts import prompt as prompt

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
CREDENTIAL_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
CREDENTIAL_PARAMETERS = ("key", "api-key", "api_key", "access_token")

_USUAL_PORTS = {"http": 80, "https": 443}
_USUAL_ACCEPT = ("*/*", "application/json")


@dataclass(frozen=True, slots=True)
class Target:
    """A URL, split into what a key covers and what it must not."""

    route: Route | None
    keyed: tuple[object, ...]
    credentials: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class ModelRequest:
    api: Api
    key: str
    model: str | None
    streams: bool
    expect_json: bool
    stateful: str | None
    body: bytes
    content_type: str = ""
    background: bool = False
    """Whether it starts a job at the provider, so that not even a run keeps its reply."""

    def fields(self) -> dict[str, Any]:
        """The body, parsed anew."""
        return parse_body(self.content_type, self.body) or {}

    def prompt(self) -> Any:
        """The question alone, since a body's other fields can hold credentials."""
        return prompt(self.fields())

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
    unkeyed = CREDENTIAL_PARAMETERS + (route.api.volatile_parameters if route else ())
    query = sorted((pair for pair in pairs if pair[0] not in unkeyed), key=lambda pair: pair[0])
    keyed = parts.scheme, parts.hostname, parts.port or _USUAL_PORTS.get(parts.scheme), path, query
    return Target(
        route, keyed, tuple(value for name, value in pairs if name in CREDENTIAL_PARAMETERS + SIGNING_SECRETS)
    )


def read(where: Target, route: Route, headers: Mapping[str, str], body: bytes, draw: int) -> ModelRequest | None:
    """Read a model call. None if the body is neither a JSON object nor a form. `headers` have lower-case names."""
    api, content_type = route.api, headers.get("content-type", "")
    form = multipart.parse(content_type, body)
    # JSON takes the form that the key covers while it is parsed, which saves a second pass.
    fields = Node(_json_object(_parse_for_key, body) if form is None else _with_property_order(form))
    if fields.value is None:
        return None
    stream = fields["stream"].value if form is None else fields["stream"].text.lower() == "true"
    return ModelRequest(
        api=api,
        key=_digest(where.keyed, keyed_headers(headers, api), draw, fields.value),
        model=route.model or fields["model"].text or _reranking_model(fields) or None,
        streams=route.streams or stream is True or (api.streams_by_default and stream is not False),
        expect_json=api.expects_json(fields),
        stateful=state.why_stateful(api, fields),
        body=body,
        content_type=content_type,
        background=state.is_background(api, fields),
    )


def parse_body(content_type: str, body: bytes) -> dict[str, Any] | None:
    """The fields of a JSON object or a multipart form, or None for any other body.

    They can always be written as strict JSON: a NaN or an infinity reads as `{"$number": "-Infinity"}`.
    """
    form = multipart.parse(content_type, body)
    return _json_object(_parse_plain, body) if form is None else form


def keyed_headers(headers: Mapping[str, str], api: Api) -> dict[str, list[str]]:
    """The headers that a key covers: those that change any API's reply, and those that change this one's."""
    keyed = {name: sorted(map(str.strip, headers[name].split(","))) for name in VERSION_HEADERS if name in headers}
    keyed |= {name: [headers[name]] for name in _ROUTING_HEADERS if name in headers}
    for name in api.reply_headers:
        if name in headers and not (name.endswith("accept") and headers[name] in _USUAL_ACCEPT):
            keyed[name] = [headers[name]]
    return keyed


def key(
    target_keyed: Sequence[object], keyed_headers: Mapping[str, list[str]], draw: int, fields: Mapping[str, Any]
) -> str:
    """The key of a request. `fields` are as `parse_body` gives them, and are left unchanged."""
    return _digest(target_keyed, dict(keyed_headers), draw, _with_property_order(dict(fields)))


def _digest(*covered: object) -> str:
    return hashlib.sha256(_canonical([KEY_VERSION, *covered]).encode()).hexdigest()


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
    made = dict(pairs)
    if len(made) < len(pairs):
        raise ValueError("servers disagree on what a repeated field means")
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
