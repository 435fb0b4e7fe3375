"""OpenAI Embeddings."""

import array
import base64
import hashlib
from collections.abc import Iterable
from contextlib import suppress

from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Parts, Reply
from cacheapp.providers import base
from cacheapp.providers.base import ERROR, Api

_SHOWN = 4


def read(body: Node) -> Reply:
    return Reply(
        model=body["model"].text or None,
        finish_reason=ERROR if body["error"] else None,
        usage=base.reported(body["usage"]["prompt_tokens"].count, body["usage"]["completion_tokens"].count),
        ok=not body["error"],
        parts=parts(item["embedding"] for item in body["data"]),
    )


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


EMBEDDINGS = Api(name="embeddings", path="embeddings", read=read)
