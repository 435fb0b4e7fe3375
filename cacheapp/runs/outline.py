"""A request laid out for comparison: its host, path and headers as fields beside those of its body."""

from collections.abc import Iterator
from typing import Any

from cacheapp.core import conversation
from cacheapp.core.conversation import CONVERSATION
from cacheapp.core.reply import KeptRequest
from cacheapp.runs.volatile import NO_RULES, KeyRules

Outline = dict[str, Any]

_NOT_TEXT = frozenset({"role", "type", "cache_control", "toolResult", "functionResponse", "function_response"})


def outline(request: KeptRequest, rules: KeyRules = NO_RULES, fields: dict[str, Any] | None = None) -> Outline:
    """What the request's key covers under these rules, but for the draw. `fields` spares parsing the body again."""
    target, headers, fields, _ = rules.apply_to_kept(request, fields)
    made: Outline = {"host": target.address, "path": target.path}
    if target.scheme == "http" and target.port == 80:
        made["host"] += ":80"
    if model := target.route and target.route.model:
        made |= {"model": model, "path": target.path.replace(model, "{model}")}
    made |= {f"query.{name}": value for name, value in target.query}
    return made | {f"headers.{name}": ",".join(values) for name, values in headers.items()} | fields


def turns(request: Outline) -> list[Any]:
    """The messages of a conversation, or its one prompt."""
    value: Any = next((request[name] for name in CONVERSATION if request.get(name)), [])
    return value if isinstance(value, list) else [value]


def question(request: Outline) -> str:
    return conversation.question(conversation.read(conversation.prompt(request)))


def texts(value: Any, *, own_words: bool = False) -> Iterator[str]:
    """Every string in a value. With `own_words`, not its labels nor the results of tools."""
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, list):
            waiting += reversed(item)
        elif isinstance(item, dict) and not (own_words and item.get("type") == "tool_result"):
            waiting += (inner for name, inner in reversed(item.items()) if not (own_words and name in _NOT_TEXT))
