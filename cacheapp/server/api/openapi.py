"""Describes routes in the OpenAPI document by the types that the rest of cacheapp reads and writes."""

import json
from typing import Any

import msgspec

Schema = dict[str, Any]
_REFERENCE = "#/components/schemas/{name}"
_types: dict[type, None] = {}


def schema(*kinds: type, **fields: Schema) -> Schema:
    """An object that has the fields of all these types, and further ones."""
    _types.update(dict.fromkeys(kinds))
    parts: list[Schema] = [{"$ref": _REFERENCE.format(name=kind.__name__)} for kind in kinds]
    parts += [{"type": "object", "properties": fields}] * bool(fields)
    return {"allOf": parts} if parts[1:] else parts[0]


def listed(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def page_of(item: Schema) -> Schema:
    return schema(items=listed(item), next={"type": ["string", "null"]})


def route(*, takes: Schema | None = None, gives: Schema | None = None, statuses: tuple[int, ...] = (200,)) -> Schema:
    """For a route's `openapi_extra`."""
    made: Schema = {"requestBody": {"required": True, "content": _json(takes)}} if takes else {}
    return made | {
        "responses": {status: {"description": "OK", "content": _json(gives)} for status in statuses if gives}
    }


def components() -> dict[str, Schema]:
    """The schemas of the types that routes have named, and of those that they hold."""
    found = msgspec.json.schema_components(_types, ref_template=_REFERENCE)[1]
    for each in found.values():
        each["properties"] = {name: field for name, field in each["properties"].items() if "x-apart" not in field}
        each["required"] = [name for name in each["required"] if name in each["properties"]]
    text, named = json.dumps(found), {kind.__name__ for kind in _types}
    return {name: each for name, each in json.loads(text).items() if name in named or f'/{name}"' in text}


def _json(described: Schema | None) -> Schema:
    return {"application/json": {"schema": described}}
