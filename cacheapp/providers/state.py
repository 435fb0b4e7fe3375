"""Requests that depend on, or change, something that the provider holds."""

from typing import Any

from cacheapp.providers.reading import Node

# Names are compared without case or underscores, since Gemini takes both spellings.
_HANDLES = frozenset(
    {
        *("background", "conversation", "previousresponseid"),
        *("container", "thread", "resumption", "fallbackcredittoken"),
        *("cachedcontent", "continuationtoken"),
    }
)
_ACTING_TOOLS = ("mcp", "codeinterpreter", "codeexecution", "shell")
_STORED_THINGS = frozenset(
    {"fileid", "fileids", "vectorstoreids", "containerid", "connectorid", "filesearchstorenames", "skillid"}
    | {"container", "datastore", "ragresources", "ragcorpora", "datasources"}
)
# Below these lies the caller's own data, which may use any name.
_OWN_DATA = frozenset(
    {"parameters", "parametersjsonschema", "schema", "inputschema", "responseschema", "responsejsonschema"}
    | {"format", "args", "arguments", "response", "metadata", "labels"}
)


def why_stateful(api: str, body: Node) -> str | None:
    """The field for which a stored reply would be wrong, or would skip a side effect."""
    if handle := _handle(api, body):
        return handle
    if body["mcp_servers"] or any(map(_acts, [*body["tools"]] or [body["tools"]])):
        return "tools"
    if body["prompt_cache_options"]["prewarm"] or (api == "anthropic" and body["max_tokens"].value == 0):
        return "prompt cache"
    if api == "ollama" and not (body["messages"] or body["prompt"] or body["images"]):
        return "keep_alive"
    return None


def named_state(api: str, body: Node) -> str | None:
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
                plain = _plain(name)
                if _is_stored(plain, item):
                    return str(name)
                if plain not in _OWN_DATA and not (plain == "input" and value.get("type") == "tool_use"):
                    waiting.append(item)
    return None


def _handle(api: str, body: Node) -> str | None:
    for name, value in body.mapping.items():
        if value and _plain(name) in _HANDLES:
            return name
    if any(message["audio"]["id"] for message in body["messages"]):
        return "audio"
    if api != "responses":
        return None
    if body["prompt"]:
        return "prompt"
    # A reference may leave out its type.
    kinds = (item["type"].text or item["role"].text or "item_reference" for item in body["input"] if item["id"])
    return "input" if "item_reference" in kinds else None


def _acts(tool: Node) -> bool:
    """Whether the provider itself runs it. A shell on the caller's own machine is an ordinary tool."""
    if tool["environment"]["type"].text == "local":
        return False
    names = [tool["type"].text] if tool["type"] else list(tool.mapping)
    return any(_plain(name).startswith(_ACTING_TOOLS) for name in names)


def _is_stored(name: str, value: object) -> bool:
    if name == "fileuri":
        return not str(value).startswith(("http://", "https://")) or "googleapis" in str(value).lower()
    # A container that is described, and not named, is a new one.
    return bool(value) and name in _STORED_THINGS and not (name == "container" and isinstance(value, dict))


def _plain(name: str) -> str:
    return name.replace("_", "").lower()
