"""LiteLLM: one diskcache, whose values are a time and the reply in the shape of OpenAI's."""

from cacheapp import providers
from cacheapp.core.errors import Unusable
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply
from cacheapp.formats import diskcache, interface
from cacheapp.formats.interface import DecodedEntry, EntryBytes, Format
from cacheapp.formats.pickles import Expected
from cacheapp.providers import base, embeddings

EXPECTED = Expected(packages=("litellm.types", "openai.types"))


def _recognise(path: str) -> bool:
    """A key is a SHA-256, perhaps after a namespace."""
    keys = diskcache.first_keys(path)
    if not keys:
        return keys is not None and not diskcache.empty_is_ag2s(path)
    hashes = sum(not pickled and interface.short_key(key[-64:]).encode() == key[-64:] for key, pickled in keys)
    return hashes > 0 and hashes >= sum(pickled for _, pickled in keys)


def _decode(stored: EntryBytes) -> DecodedEntry:
    key, value = diskcache.read(stored, EXPECTED)
    item = Node(value.value)
    if "response" not in item.mapping:
        raise Unusable("It is plain data, but not a dict with `timestamp` and `response`.", "wrong-shape")
    body = interface.parsed(item["response"].value) if isinstance(item["response"].value, str) else item["response"]
    if body["embedding"]:
        # An asynchronous call stores each input's embedding by itself.
        usage = base.reported(body["prompt_tokens"].count, None)
        reply = Reply(model=body["model"].text or None, usage=usage, parts=embeddings.parts([body["embedding"]]))
    elif isinstance(body["text"].value, str) and "choices" not in body.mapping:
        reply = providers.APIS["transcription"].read(body)
    else:
        reply = interface.provider_reply(body)
    return DecodedEntry(
        interface.entry_of(stored, reply, created=item["timestamp"].value),
        contents=[key.texts, value.texts, body.value],
        settings=[body[name].value for name in ("_hidden_params", "_response_headers")],
        classes=key.classes | value.classes,
    )


FORMAT = Format(
    "litellm",
    "LiteLLM",
    recognise=_recognise,
    open=lambda root: diskcache.DiskCache("litellm", root),
    decode=_decode,
    usual_places=lambda: [".litellm_cache"],
    editor=diskcache.DiskcacheEditor(),
)
