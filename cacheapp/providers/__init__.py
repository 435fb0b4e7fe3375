"""The model APIs, one module each: which paths they answer, what a body says, and whether it is whole."""

import re
from dataclasses import replace

from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Raw, Reply
from cacheapp.providers import anthropic, base, chat, embeddings, gemini, ollama, responses, streams
from cacheapp.providers.base import Route, Stream

APIS = {
    api.name: api
    for api in (
        chat.CHAT,
        chat.COMPLETIONS,
        responses.RESPONSES,
        embeddings.EMBEDDINGS,
        anthropic.MESSAGES,
        gemini.GENERATE,
        ollama.GENERATE,
    )
}
# By their end, since Azure, gateways and compatible servers put all sorts of things in front.
_ENDINGS = [(api, re.compile(rf"/(?:{api.path})/?\Z").search) for api in APIS.values()]
_USUAL_PREFIX = r"(?:/api|/openai|/anthropic)?(?:/v\d\w*)?(?:/openai|/deployments/[\w.-]+)?"
# An upstream's own URL may end in a route's first segment.
_BARE_PATHS = [rf"{_USUAL_PREFIX}/(?:{re.sub('^(v1|api)/', '', api.path)})/?" for api in APIS.values()]


_TELLING_FIELDS = {
    "choices": "chat",
    "output": "responses",
    "data": "embeddings",
    "content": "anthropic",
    "candidates": "gemini",
}
_ANY_FINISH = {
    **anthropic.FINISH,
    **chat.FINISH,
    **gemini.FINISH,
    "tool_call": base.TOOL_CALLS,
    "model_length": base.LENGTH,
    "max_output_tokens": base.LENGTH,
    "incomplete": base.LENGTH,
    "completed": base.STOP,
    "failed": base.ERROR,
}


def route(path: str) -> Route | None:
    """The model API that a path belongs to, if any."""
    for api, ending in _ENDINGS:
        if match := ending(path):
            named = match.groupdict()
            return Route(api, named.get("model"), bool(named.get("stream")))
    return None


def is_only_a_model_route(path: str) -> bool:
    """For the part of a path that a caller chose. `/v1/files/embeddings` ends as a model route does, and is none."""
    return any(re.fullmatch(pattern, path, re.ASCII) for pattern in _BARE_PATHS)


def read(raw: Raw) -> Reply:
    """The reply in a plain or streamed body. One that is not known to be whole has `ok` false."""
    api = APIS.get(raw.api)
    if api is None:
        raise BadInput(f"`raw` names the API {raw.api!r:.40}; the known ones are {', '.join(APIS)}.")
    try:
        stream = streams.split(raw.content_type, raw.body)
        if stream is None:
            body = jsontext.parse(raw.body)
            if not isinstance(body, list):
                return api.read(Node(body))
            stream = Stream([Node(event) for event in body])
    except BadInput as error:
        raise BadInput(f"The body in `raw` is {error}.", error.code) from None
    if api.fold is None:
        raise BadInput(f"The body in `raw` is a stream, which the {raw.api} API never sends.")
    folded, ended = api.fold(stream)
    reply = api.read(Node(folded))
    whole = ended and not stream.cut_off and not any(event["error"] for event in stream.events)
    return reply if whole else replace(reply, ok=False)


def read_unlabelled(body: Node) -> Reply | None:
    """The reply in a plain body that another tool stored without saying which API it is from."""
    api = next((name for field, name in _TELLING_FIELDS.items() if isinstance(body[field].value, list)), None)
    if api is None and isinstance(body["done"].value, bool):
        api = "ollama"
    if api is None and (body["error"] or body["promptFeedback"]):
        api = "gemini" if body["promptFeedback"] else "chat"
    return APIS[api].read(body) if api else None


def finish_reason(reported: Node) -> str | None:
    """Our word for a finish value of any API, as tools pass them on or respell them."""
    return base.finish(reported, _ANY_FINISH)


def with_raw(reply: Reply) -> Reply:
    """`reply` as its `raw` tells it, because what is replayed must be what is shown."""
    if reply.raw is None:
        return reply
    told = read(reply.raw)
    return replace(
        reply,
        text=told.text,
        parts=told.parts,
        ok=reply.ok and told.ok,
        finish_reason=told.finish_reason or reply.finish_reason,
        usage=told.usage if reply.usage.total is None else reply.usage,
        model=reply.model or told.model,
        served_model=reply.served_model or told.model,
        response_id=reply.response_id or told.response_id,
        fingerprint=reply.fingerprint or told.fingerprint,
    )
