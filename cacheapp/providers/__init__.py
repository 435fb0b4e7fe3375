"""What a provider's HTTP body says, and whether it is whole. One module per model API."""

from dataclasses import replace

from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput
from cacheapp.core.reply import Raw, Reply
from cacheapp.providers import anthropic, chat, embeddings, gemini, ollama, reading, responses, streams
from cacheapp.providers.reading import Api, Node, Stream

APIS: dict[str, Api] = {
    "chat": Api(chat.read, chat.fold),
    "completions": Api(chat.read, chat.fold),
    "responses": Api(responses.read, responses.fold),
    "embeddings": Api(embeddings.read),
    "anthropic": Api(anthropic.read, anthropic.fold),
    "gemini": Api(gemini.read, gemini.fold),
    "ollama": Api(ollama.read, ollama.fold),
}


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
    "tool_call": reading.TOOL_CALLS,
    "model_length": reading.LENGTH,
    "max_output_tokens": reading.LENGTH,
    "incomplete": reading.LENGTH,
    "completed": reading.STOP,
    "failed": reading.ERROR,
}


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
    return reading.finish(reported, _ANY_FINISH)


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
