"""Keeps secrets out of what is stored of a request."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cacheapp.core import jsontext, secrets
from cacheapp.core.reply import Entry, KeptRequest
from cacheapp.core.secrets import Blanker
from cacheapp.providers.state import plain_name

_CONVERSATION = frozenset(
    {"messages", "input", "inputs", "contents", "content", "prompt", "system", "systeminstruction", "instructions"}
    | {"documents", "instances", "requests", "chathistory", "toolresults", "promptvariables", "logitbias"}
)
_SCHEMAS = frozenset({"properties", "parameterdefinitions", "inputexamples", "format", "guidedjson"})


def kept_body(fields: Mapping[str, Any], blanker: Blanker) -> str:
    """A request's fields as JSON, with each secret blanked. Only in its settings does a field's name tell one."""
    return blanker.text(jsontext.dump(_request(fields, blanker)))


def with_blanked_prompt(entry: Entry, blanker: Blanker) -> Entry:
    """The same object if neither its prompt nor its request holds a secret."""
    prompt = entry.prompt and blanker.json(entry.prompt)
    request = entry.request and blanked_request(entry.request, blanker)
    is_same = prompt is entry.prompt and request == entry.request
    return entry if is_same else replace(entry, prompt=prompt, request=request)


def blanked_request(request: KeptRequest, blanker: Blanker) -> KeptRequest:
    body = blanker.text(request.body)
    if secrets.may_name_one(body) and (fields := replace(request, body=body).fields()):
        by_name = kept_body(fields, blanker)
        body = by_name if by_name.count(secrets.BLANK) != body.count(secrets.BLANK) else body
    return replace(request, url=blanker.text(request.url), body=body)


def _request(fields: Mapping[str, Any], blanker: Blanker) -> dict[str, Any]:
    return {
        name: _conversation(value, blanker) if plain_name(name) in _CONVERSATION else _field(name, value, blanker)
        for name, value in fields.items()
    }


def _conversation(value: Any, blanker: Blanker) -> Any:
    return [_item(item, blanker) for item in value] if isinstance(value, list) else value


def _item(item: Any, blanker: Blanker) -> Any:
    """An item may declare tools, as one in Responses does, or be a whole request, as one in Anthropic's batches is."""
    if isinstance(item, dict) and isinstance(item.get("params"), dict):
        return {**item, "params": _request(item["params"], blanker)}
    return {**item, "tools": _settings(item["tools"], blanker)} if isinstance(item, dict) and "tools" in item else item


def _field(name: str, value: Any, blanker: Blanker) -> Any:
    plain = plain_name(name).replace("-", "")
    if isinstance(value, str):
        is_secret = secrets.is_secret(name, value) or name == "key"
        return blanker.value(name, value) if is_secret else value
    if plain.endswith("headers") or secrets.is_secret_name(name):
        return _all_blanked(name, value, blanker)
    if plain in _SCHEMAS or plain in ("messages", "contents") or plain.endswith("schema"):
        return value
    return _settings(value, blanker)


def _settings(value: Any, blanker: Blanker) -> Any:
    if isinstance(value, list):
        return [_settings(item, blanker) for item in value]
    if not isinstance(value, dict):
        return value
    # A function's `parameters` are its schema, and a data source's are settings.
    schema = "parameters" if "name" in value else None
    return {name: item if name == schema else _field(name, item, blanker) for name, item in value.items()}


def _all_blanked(name: str, value: Any, blanker: Blanker) -> Any:
    if isinstance(value, dict):
        return {name: _all_blanked(name, item, blanker) for name, item in value.items()}
    if isinstance(value, list):
        return [_all_blanked(name, item, blanker) for item in value]
    if not (value and isinstance(value, str)):
        return value
    return blanker.value(name, value) if secrets.is_secret_name(name) else secrets.BLANK
