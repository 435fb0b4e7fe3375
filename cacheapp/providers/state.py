"""Requests that depend on, or change, something that the provider holds."""

from typing import Any

from cacheapp.core.jsontext import Node
from cacheapp.providers.base import Api
from cacheapp.providers.routes import APIS

# Gateways pass one API's fields through another, so every request is checked for all of them.
_HANDLES = frozenset(name for api in APIS.values() for name in api.state_fields)
_ACTING_TOOLS = ("mcp", "codeinterpreter", "codeexecution", "shell", "programmatictoolcalling")
_STORED_THINGS = frozenset(
    {"fileid", "fileids", "vectorstoreids", "containerid", "connectorid", "filesearchstorenames", "skillid"}
    | {"container", "datastore", "ragresources", "ragcorpora", "datasources", "s3location", "gcsuri"}
)
# Below these lies the caller's own data, which may use any name.
_OWN_DATA = frozenset(
    {"parameters", "parametersjsonschema", "schema", "inputschema", "responseschema", "responsejsonschema"}
    | {"format", "args", "arguments", "response", "metadata", "labels"}
)


def why_stateful(api: Api, body: Node) -> str | None:
    """The field for which a stored reply would be wrong, or would skip a side effect."""
    if handle := _handle(api, body):
        return handle
    if body["mcp_servers"] or any(map(_acts, [*body["tools"]] or [body["tools"]])):
        return "tools"
    return "prompt cache" if body["prompt_cache_options"]["prewarm"] else api.side_effect(body)


def is_background(api: Api, body: Node) -> bool:
    """Whether a request starts a job, to be polled later. Every such request is also stateful."""
    return body["background"].value is True and "background" not in api.ordinary_fields


def conversation_of(body: Node) -> str | None:
    """The id of the conversation, held by the provider, to which a request adds a turn."""
    fields = body.mapping
    if "conversation" not in fields and "conversation_id" not in fields:
        return None
    return body["conversation"].text or body["conversation"]["id"].text or body["conversation_id"].text or None


def named_state(api: Api, body: Node) -> str | None:
    """The field that names something in the provider's account: a conversation, a response, a file, a container."""
    if handle := _handle(api, body):
        return handle
    if any(item["id"] and item["type"].text == "reasoning" and not item["encrypted_content"] for item in body["input"]):
        return "input"
    waiting: list[Any] = [body.value]
    for value in waiting:
        if isinstance(value, list):
            waiting += value
        elif isinstance(value, dict):
            for name, item in value.items():
                plain = plain_name(name)
                if _is_stored(plain, item):
                    return str(name)
                if plain not in _OWN_DATA and not (plain == "input" and _is_tool_use(value)):
                    waiting.append(item)
    return None


def _handle(api: Api, body: Node) -> str | None:
    named = (
        name
        for name, value in body.mapping.items()
        if value and plain_name(name) in _HANDLES and name not in api.ordinary_fields
    )
    return next(named, None) or api.names_state(body)


def _acts(tool: Node) -> bool:
    """Whether the provider itself runs it. A shell on the caller's own machine is an ordinary tool."""
    if tool["environment"]["type"].text == "local":
        return False
    names = [tool["type"].text] if tool["type"] else list(tool.mapping)
    return any(plain_name(name).startswith(_ACTING_TOOLS) for name in names)


def _is_tool_use(block: dict[str, Any]) -> bool:
    return block.get("type") == "tool_use" or "toolUseId" in block


def _is_stored(name: str, value: object) -> bool:
    if name == "fileuri":
        return not str(value).startswith(("http://", "https://")) or "googleapis" in str(value).lower()
    # A container that is described, and not named, is a new one.
    return bool(value) and name in _STORED_THINGS and not (name == "container" and isinstance(value, dict))


def plain_name(name: str) -> str:
    """Without case or underscores, since Gemini takes both spellings."""
    return name.replace("_", "").lower()
