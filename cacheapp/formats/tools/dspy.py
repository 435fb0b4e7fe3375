"""DSPy: a diskcache in 16 shards. Newer releases pickle plain data, and older ones LiteLLM's objects."""

import os
import re
from collections.abc import Iterator

from cacheapp import providers
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply
from cacheapp.formats import diskcache, interface
from cacheapp.formats.interface import DecodedEntry, EntryBytes, Format
from cacheapp.formats.pickles import Expected, recipes
from cacheapp.formats.pickles.classes import PRIVATE
from cacheapp.providers import base, embeddings
from cacheapp.providers.base import Choice
from cacheapp.system import files

EXPECTED = Expected(packages=("litellm.types", "openai.types"), arrays=True, recipes=recipes.NUMPY)

_is_shard = re.compile("0(0[0-9]|1[0-5])").fullmatch


def _shards(root: str) -> list[str]:
    named = (child for child in files.children(root) if _is_shard(child.name) and files.is_folder(child.path))
    return sorted(child.name for child in named if files.status(os.path.join(child.path, diskcache.DATABASE)))


def _decode(stored: EntryBytes) -> DecodedEntry:
    key, value = diskcache.read(stored, EXPECTED)
    body = Node(value.value)
    if body["_dspy_format"]:
        reply = _result(body)
    elif isinstance(body.value, list) and (parts := embeddings.parts([*body, body])).embedding_sizes:
        reply = Reply(parts=parts)
    elif isinstance(body.value, list) and all(isinstance(passage["text"].value, str) for passage in body):
        # What ColBERTv2 retrieved.
        reply = Reply("\n\n".join(f"passage {rank}: {each['text'].text}" for rank, each in enumerate(body, 1)))
    else:
        reply = interface.provider_reply(body)
    settings = [body[name].value for name in (PRIVATE, "_hidden_params", "_response_headers")]
    return DecodedEntry(
        interface.entry_of(stored, reply), [key.texts, value.texts], settings, key.classes | value.classes
    )


def _result(body: Node) -> Reply:
    """There is one response for each choice, and each has its own token counts."""
    responses = list(body["responses"])
    first = responses[0] if responses else Node(None)
    names = ("input_tokens", "output_tokens", "reasoning_tokens", "cache_read_tokens")
    usage = base.reported(*(first["usage"][name].count for name in names))
    return base.reply(first, [_choice(response) for response in responses], usage)


def _choice(response: Node) -> Choice:
    def parts(*kinds: str) -> list[Node]:
        return [part for part in response["message"]["parts"] if part["type"].text in kinds]

    return Choice(
        text="".join(part["text"].text for part in parts("text")),
        finish=base.FILTERED if parts("refusal") else providers.finish_reason(response["finish_reason"]),
        tool_calls=[base.tool_call(part["name"], part["input"]) for part in parts("tool_call")],
        reasoning="".join(part["text"].text for part in parts("thinking", "reasoning")),
    )


def _usual_places() -> Iterator[str]:
    yield os.environ.get("DSPY_CACHEDIR") or "~/.dspy_cache"


FORMAT = Format(
    "dspy",
    "DSPy",
    recognise=lambda path: bool(_shards(path)),
    open=lambda root: diskcache.DiskCache("dspy", root, _shards(root)),
    decode=_decode,
    usual_places=_usual_places,
    owns=lambda root, name: _is_shard(name),
    parts_look_like=("litellm", "ag2"),
    editor=diskcache.DiskcacheEditor(_shards, "A running DSPy program keeps its own copy in memory until it ends."),
)
