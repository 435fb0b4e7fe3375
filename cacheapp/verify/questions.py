"""Turns a kept request into one that is safe to send again, or says why it is skipped."""

import re
from dataclasses import dataclass
from typing import Any

from cacheapp.core import jsontext, secrets
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Entry, KeptRequest
from cacheapp.providers import companions, requests, sampling, state
from cacheapp.providers.requests import VERSION_HEADERS, ModelRequest
from cacheapp.verify.destinations import Destination

SKIPS = {
    "unusable": "the entry cannot be read, or its reply has gone",
    "no-request": "the request was not kept",
    "no-body": "the entry holds no HTTP reply",
    "other-route": "it is not a chat or an embedding on a route that verify covers",
    "scores": "it asks for the log-probabilities of its prompt, which are not compared",
    "repeat": "the sample already has the same reply to this request, which is not sampled",
    "blanked": "a secret was blanked in the kept request",
    "wrong-key": "the kept request does not give the entry's key",
    "state": "the request names something that the provider holds",
    "provider-tools": "the request has the provider run a tool",
    "names-a-url": "the request would have the server fetch or call a URL",
    "routing-header": "a header of the request chooses where it goes",
    "unknown-host": "its host is not a well-known provider. Give --base-url",
    "other-provider": "it is for another provider than the key or the URL that was given",
    "no-key": "its provider's key is not in the environment",
    "refused": "the provider refused the request, as it does for a retired model",
    "no-answer": "the provider failed or did not answer",
    "cut-off": "the new replies were cut off or blank, and this cache stores no such reply",
    "stopped": "the check stopped before it was asked",
}
_APIS = (
    *("chat", "completions", "responses", "anthropic", "gemini", "ollama"),
    *("embeddings", "gemini-embed", "ollama-embed"),
)
# These have a provider or a gateway search the web, or answer in a model's place.
_ACTS = frozenset(
    {"websearchoptions", "searchparameters", "enablesearch", "plugins", "connectors", "mockresponse", "mocktoolcalls"}
)
_NAMES_A_URL = re.compile("url|uri|apibase|endpoint|^(image|video|audio)s?$").search
_OWN_DATA = ("tools", "functions", "schema", "args", "arguments", "responseschema", "responsejsonschema", "format")
_OWN_TOOLS = ("function", "custom", "functiondeclarations")


class Skipped(Exception):
    """Its argument is one of `SKIPS`."""


@dataclass(frozen=True, slots=True)
class Question:
    """A stored entry, and its request as it will be sent."""

    entry: Entry
    call: ModelRequest
    url: str

    @property
    def is_repeatable(self) -> bool:
        """Whether only rounding should make its replies differ."""
        return not self.call.is_sampled or sampling.is_nearly_greedy(Node(self.call.fields()))


def question_for(entry: Entry, destination: Destination) -> Question:
    """Raises `Skipped`."""
    if not (kept := entry.request):
        raise Skipped("no-request")
    if not entry.reply.raw:
        raise Skipped("no-body")
    stored = _as_stored(kept)
    if entry.reply.raw.api == companions.REDIRECT.name:
        raise Skipped("other-route")
    if reason := _why_unsafe(stored, kept):
        raise Skipped(reason)
    if secrets.BLANK in kept.body + kept.url:
        raise Skipped("blanked")
    fields = stored.fields()
    if fields.get("prompt_logprobs") is not None or (fields.get("echo") and fields.get("logprobs") is not None):
        raise Skipped("scores")
    if requests.key(stored.target.keyed, stored.headers, stored.draw, fields, kept.context) != entry.key:
        raise Skipped("wrong-key")
    if reason := destination.why_not(stored):
        raise Skipped(reason)
    if not (url := destination.url_for(stored)) or not (route := (where := requests.target(url)).route):
        raise Skipped("other-route")
    if fields.get("store"):
        fields["store"] = False
    call = requests.read(where, route, dict(kept.headers), jsontext.dump(fields).encode(), 0)
    assert call is not None
    return Question(entry, call, url)


def _as_stored(kept: KeptRequest) -> ModelRequest:
    try:
        where = requests.target(kept.url)
        call = where.route and requests.read(where, where.route, dict(kept.headers), kept.body.encode(), kept.draw)
    except ValueError:
        raise Skipped("unusable") from None
    if not call or call.api.name not in _APIS:
        raise Skipped("other-route")
    return call


def _why_unsafe(call: ModelRequest, kept: KeptRequest) -> str | None:
    if any(name not in VERSION_HEADERS or not re.fullmatch("[ -~]*", value) for name, value in kept.headers):
        return "routing-header"
    if call.stateful == "tools" or (call.model or "").endswith(":online"):
        return "provider-tools"
    if call.stateful or call.background or call.conversation or call.named_state():
        return "state"
    waiting: list[tuple[str, Any]] = [("", call.fields())]
    for name, value in waiting:
        if (name in _ACTS and value not in (None, False)) or (name == "tools" and not _are_own_tools(Node(value))):
            return "provider-tools"
        if name in _OWN_DATA:
            continue
        if isinstance(value, str) and _NAMES_A_URL(name) and re.match(r"\s*[\w+.-]+:/", value):
            return "names-a-url"
        if isinstance(value, list):
            waiting += ((name, item) for item in value)
        elif isinstance(value, dict):
            arguments = "input" if name == "content" and value.get("type") == "tool_use" else None
            waiting += ((state.plain_name(inner), item) for inner, item in value.items() if inner != arguments)
    return None


def _are_own_tools(tools: Node) -> bool:
    """Whether the caller runs each tool. Any kind that is not known to be so counts as the provider's."""
    for tool in [tools] if tools.mapping else tools:
        is_untyped = not tool["type"] and tool["name"] and tool["input_schema"].value is not None
        kinds = [tool["type"].text] if tool["type"] else map(state.plain_name, tool.mapping)
        if not (is_untyped or all(kind in _OWN_TOOLS for kind in kinds)):
            return False
    return True
