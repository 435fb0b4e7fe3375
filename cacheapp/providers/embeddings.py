"""OpenAI Embeddings."""

from cacheapp.core.reply import Parts, Reply
from cacheapp.providers import reading
from cacheapp.providers.reading import ERROR, Node


def read(body: Node) -> Reply:
    return Reply(
        model=body["model"].text or None,
        finish_reason=ERROR if body["error"] else None,
        usage=reading.reported(body["usage"]["prompt_tokens"].count, None),
        ok=not body["error"],
        parts=Parts(embedding_sizes=tuple(filter(None, (size(item["embedding"]) for item in body["data"])))),
    )


def size(embedding: Node) -> int:
    """How many numbers an embedding has, given as a list or as base64 of 32-bit floats."""
    if isinstance(embedding.value, list):
        return len(embedding.value)
    return len(embedding.text.rstrip("=")) * 3 // 16
