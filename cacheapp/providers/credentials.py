"""Blanks the credentials that a request's body carries, for MCP servers, data sources and gateways."""

import re
from collections.abc import Mapping
from typing import Any

from cacheapp.core.secrets import is_secret_name
from cacheapp.providers.state import plain_name

BLANK = "[redacted]"

_SECRET_ENDINGS = (
    *("authorization", "apikey", "apikeystring", "accesskey", "accesskeyid", "privatekey", "secretkey", "headers"),
    *("accesstoken", "authtoken", "authorizationtoken", "sessiontoken", "bearertoken", "refreshtoken", "apitoken"),
    *("secret", "secrets", "password", "credentials", "connectionstring", "embeddingkey"),
)
# Secrets only below the top, as in the `authentication` of a data source.
_SHORT_NAMES = ("key", "token")
_CONVERSATION = frozenset(
    {"messages", "input", "inputs", "contents", "content", "prompt", "system", "systeminstruction", "instructions"}
    | {"documents", "instances", "requests", "chathistory", "toolresults", "promptvariables", "logitbias"}
)
_SCHEMAS = frozenset({"properties", "parameterdefinitions", "inputexamples", "format", "guidedjson"})
_PARAMETER = r"[\w.-]{0,40}(?:key|token|secret|sig|signature|password|auth)"
_URL_SECRETS = rf"(?i)(?<=://)[^/?#@]+(?=@)|([?&]{_PARAMETER}=)[^&#]+"
is_secret_parameter = re.compile(_PARAMETER, re.IGNORECASE).fullmatch


def without_credentials(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a request's fields with each credential blanked. Messages and schemas are as they were."""
    return {
        name: _conversation(value) if plain_name(name) in _CONVERSATION else _field(name, value)
        for name, value in fields.items()
    }


def _conversation(value: Any) -> Any:
    """Leaves a conversation alone, but for an item that declares tools, as one in Responses may."""
    if not isinstance(value, list):
        return value
    return [
        {**item, "tools": _settings(item["tools"])} if isinstance(item, dict) and "tools" in item else item
        for item in value
    ]


def _field(name: str, value: Any) -> Any:
    plain = plain_name(name).replace("-", "")
    if plain.endswith(_SECRET_ENDINGS) or is_secret_name(name):
        return _blanked(value)
    if plain in _SCHEMAS or plain in ("messages", "contents") or plain.endswith("schema"):
        return value
    if isinstance(value, str) and plain.endswith(("url", "endpoint", "apibase")):
        return re.sub(_URL_SECRETS, lambda match: (match[1] or "") + BLANK, value)
    return _settings(value)


def _settings(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_settings, value))
    if not isinstance(value, dict):
        return value
    made = {name: _blanked(item) if name in _SHORT_NAMES else _field(name, item) for name, item in value.items()}
    # A function's `parameters` are its schema, and a data source's are settings.
    return {**made, "parameters": value["parameters"]} if "name" in value and "parameters" in value else made


def _blanked(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _blanked(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_blanked, value))
    return BLANK if value and isinstance(value, str) else value
