"""What an HTTP request to a model asks for, and its key."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from cacheapp import providers
from cacheapp.core import jsontext
from cacheapp.core.jsontext import Node
from cacheapp.providers import state
from cacheapp.providers.base import Api, Route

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
_INSTRUCTIONS = ("system", "instructions", "systemInstruction", "system_instruction")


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

    def prompt(self) -> Any:
        """The messages alone, since a body's other fields can hold credentials."""
        body = Node(jsontext.parse(self.body))
        asked = (body["messages"] or body["input"] or body["contents"] or body["prompt"]).value
        system = [{"role": "system", "content": body[name].value} for name in _INSTRUCTIONS if body[name]]
        if not system:
            return asked
        return system + (asked if isinstance(asked, list) else [{"role": "user", "content": asked}])

    def tools_with_schema(self) -> set[str]:
        """Their arguments are JSON. A custom tool takes any text."""
        body = Node(jsontext.parse(self.body))
        tools = (tool["function"] or tool for tool in [*body["tools"], *body["functions"]])
        return {tool["name"].text for tool in tools if tool["parameters"] or tool["input_schema"]}

    def named_state(self) -> str | None:
        return state.named_state(self.api, Node(jsontext.parse(self.body)))


@lru_cache(maxsize=256)
def target(url: str) -> Target:
    parts = urlsplit(url)
    path = unquote(parts.path, errors="surrogateescape")
    route = providers.route(path)
    pairs = parse_qsl(parts.query, keep_blank_values=True, errors="surrogateescape")
    unkeyed = CREDENTIAL_PARAMETERS + (route.api.volatile_parameters if route else ())
    query = sorted((pair for pair in pairs if pair[0] not in unkeyed), key=lambda pair: pair[0])
    keyed = parts.scheme, parts.hostname, parts.port or _USUAL_PORTS.get(parts.scheme), path, query
    return Target(route, keyed, tuple(value for name, value in pairs if name in CREDENTIAL_PARAMETERS))


def read(where: Target, route: Route, headers: Mapping[str, str], body: bytes, draw: int) -> ModelRequest | None:
    """None if the body is not a JSON object. `headers` are looked up by lower-case name."""
    try:
        fields = Node(jsontext.parse_objects(body, _keyed_object))
    except ValueError:
        return None
    if not isinstance(fields.value, dict):
        return None
    keyed = {name: sorted(map(str.strip, headers[name].split(","))) for name in VERSION_HEADERS if name in headers}
    keyed |= {name: [headers[name]] for name in _ROUTING_HEADERS if name in headers}
    covered = json.dumps([KEY_VERSION, where.keyed, keyed, draw, fields.value], separators=(",", ":"), sort_keys=True)
    stream = fields["stream"].value
    return ModelRequest(
        api=route.api,
        key=hashlib.sha256(covered.encode()).hexdigest(),
        model=route.model or fields["model"].text or None,
        streams=route.streams or stream is True or (route.api.streams_by_default and stream is not False),
        expect_json=route.api.expects_json(fields),
        stateful=state.why_stateful(route.api, fields),
        body=body,
    )


def _keyed_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    made = dict(pairs)
    if len(made) < len(pairs):
        raise ValueError("servers disagree on what a repeated field means")
    # Fields are sorted for the key, but the order of a schema's properties sets the order of the reply.
    if isinstance(properties := made.get("properties"), dict):
        made["properties"] = [list(properties), properties]
    return made
