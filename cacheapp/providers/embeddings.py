"""Embeddings, in the shapes of OpenAI, Voyage, Cohere, Google, Ollama and Bedrock."""

import array
import base64
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Parts, Reply
from cacheapp.providers import base
from cacheapp.providers.base import ERROR, Api

_SHOWN = 4


def read(body: Node) -> Reply:
    found = list(find(body))
    usage = body["usage"]
    counts = (
        usage["prompt_tokens"].count,
        usage["total_tokens"].count,
        body["meta"]["billed_units"]["input_tokens"].count,
        body["usageMetadata"]["promptTokenCount"].count,
        base.total(body["prompt_eval_count"], body["inputTextTokenCount"]),
        base.total(*(item["embeddings"]["statistics"]["token_count"] for item in body["predictions"])),
    )
    # A NaN reads as None.
    has_nan = any(isinstance(vector.value, list) and None in vector.value for vector in found)
    return Reply(
        model=body["model"].text or None,
        finish_reason=ERROR if body["error"] else None,
        usage=base.reported(
            next((count for count in counts if count is not None), None), usage["completion_tokens"].count
        ),
        ok=not body["error"] and not has_nan,
        parts=parts(found),
    )


def find(body: Node) -> Iterator[Node]:
    """Each embedding in a body."""
    for item in body["data"]:
        yield from [inner["embedding"] for inner in item["data"]] or [item["embedding"]]
    # Cohere and Titan give one set for each number type that was asked for.
    for item in (body["embeddings"], *map(Node, body["embeddings"].mapping.values())):
        yield from (each["values"] or each["embedding"] or each for each in item)
    if one := body["embedding"]:
        yield one["values"] or one
    else:
        yield from map(Node, body["embeddingsByType"].mapping.values())
    for item in body["predictions"]:
        yield from filter(None, (item["embeddings"]["values"], item["textEmbedding"], item["imageEmbedding"]))
        yield from (segment["embedding"] for segment in item["videoEmbeddings"])


def vectors(body: Node) -> Iterator[Sequence[float]]:
    return filter(None, map(_numbers, find(body)))


def parts(embeddings: Iterable[Node]) -> Parts:
    """A summary of embeddings. One that holds anything but numbers counts as none."""
    vectors = [vector for vector in map(_numbers, embeddings) if vector]
    if not vectors:
        return Parts()
    start = ", ".join(f"{number:.4g}" for number in vectors[0][:_SHOWN]) + (", …" if vectors[0][_SHOWN:] else "")
    digest = hashlib.sha256(b"".join(vectors)).hexdigest()
    return Parts(embedding_sizes=tuple(map(len, vectors)), embedding_summary=f"[{start}], hash {digest[:16]}")


def _numbers(embedding: Node) -> "array.array[float] | None":
    """An embedding comes as a list, or as base64 of 32-bit floats."""
    with suppress(TypeError, ValueError, OverflowError):
        if isinstance(embedding.value, list):
            return array.array("d", embedding.value)
        return array.array("d", array.array("f", base64.b64decode(embedding.text)))
    return None


EMBEDDINGS = Api(
    name="embeddings",
    path="embeddings|(?:multimodal|contextualized)embeddings",
    shapes=("input", "inputs", "texts", "content", "requests"),
    read=read,
    expects_json=base.never,
)
