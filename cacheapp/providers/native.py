"""The own routes of the servers of open models: TGI and TEI, SGLang, vLLM and llama.cpp."""

import json
from dataclasses import replace
from typing import Any

from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply
from cacheapp.providers import base, embeddings, scoring
from cacheapp.providers.base import ERROR, LENGTH, STOP, Api, Choice, End, Stream

_FINISH = {"word": STOP, "limit": LENGTH, "abort": ERROR}


def read(body: Node) -> Reply:
    items = list(body["choices"]) or (list(body) if isinstance(body.value, list) else [body])
    if not any(name in item.mapping for item in items for name in ("generated_text", "content", "text")):
        return _read_values(body)
    counts = base.reported(
        base.total(*(item["tokens_evaluated"] or item["meta_info"]["prompt_tokens"] for item in items)),
        base.total(*(_generated(item) for item in items)),
    )
    choices = [Choice(text, _finish(item)) for item in items for text in _texts(item)]
    return base.reply(body, choices, counts)


def _texts(item: Node) -> list[str]:
    """vLLM gives a list, with a text for each sample."""
    return [each.text for each in item["text"]] or [(item["generated_text"] or item["content"] or item["text"]).text]


def _generated(item: Node) -> Node:
    return item["tokens_predicted"] or item["meta_info"]["completion_tokens"] or item["details"]["generated_tokens"]


def _finish(item: Node) -> str | None:
    """None where the server does not say whether the text was cut off."""
    said = item["details"]["finish_reason"] or item["meta_info"]["finish_reason"]["type"] or item["stop_type"]
    return base.finish(said, _FINISH)


def _was_aborted(body: Node) -> bool:
    return any(_finish(item) == ERROR for item in (body if isinstance(body.value, list) else [body]))


def _read_values(body: Node) -> Reply:
    """Vectors read as embeddings. Scores, labels and anything else read as their JSON."""
    items = list(body) if isinstance(body.value, list) else [body]
    vectors = [item["embedding"] or item for item in items]
    # llama.cpp wraps a pooled vector in a list.
    parts = embeddings.parts(inner if isinstance((inner := base.first(each)).value, list) else each for each in vectors)
    if parts.embedding_sizes:
        return Reply(parts=parts)
    said = body["answers"] or body["results"] or body["data"] or body["scores"] or body
    return base.result(body, Node(json.dumps(said.value, ensure_ascii=False)).text if said else None)


def fold(stream: Stream) -> tuple[Any, End]:
    """llama.cpp and TGI send pieces. SGLang and vLLM send all the text so far."""
    last = stream.events[-1] if stream.events else Node(None)
    if "content" in last.mapping:
        return {**last.mapping, **base.joined(stream.events, ("content",))}, End.PROPER if last["stop"] else End.MISSING
    if "token" in last.mapping:
        return last.mapping, End.MISSING if last["generated_text"].value is None else End.PROPER
    if "meta_info" in last.mapping:
        return last.mapping, End.PROPER if stream.done else End.MISSING
    return last.value, End.IRREGULAR if last else End.MISSING


_SETTINGS = ("max_tokens", "temperature", "top_p", "n", "stream", "sampling_params")
GENERATE = Api(
    name="generate",
    path=r"generate(?P<stream>_stream)?|hf-inference/models/(?P<model>[\w.-]+(?:/[\w.-]+)?)(?:/pipeline/[\w-]+)?",
    shapes=("inputs", "input_ids", "token_ids", "text sampling_params", *(f"prompt {name}" for name in _SETTINGS)),
    read=read,
    sends_lists=True,
    fold=fold,
    is_unfinished=_was_aborted,
    end_marker=base.DONE,
    expects_json=base.never,
    error=lambda status, code, message: {"error": message, "error_type": code},
)
# Hugging Face's client posts to an endpoint's root.
ROOT = replace(GENERATE, name="generate-root", path="(?<=^/)", shapes=("inputs parameters", "inputs stream"))
LLAMA = replace(GENERATE, name="llama-completion", path="completion|infill", shapes=("prompt", "input_prefix"))
VALUES = Api(
    name="scores",
    path="(?:chat/)?classifications|decisions|classify|score|pooling|reranking|embed|embedding|encode|predict",
    shapes=("inputs", "text_1 text_2", "query documents", "query items", "model questions"),
    read=_read_values,
    expects_json=base.never,
)
TOKENIZE = replace(
    scoring.COUNT,
    name="tokenize",
    path="tokenize|detokenize|apply-template",
    shapes=("inputs", "content", "tokens", "messages"),
    read=lambda body: told if (told := scoring.read_count(body)).ok else _read_values(body),
)
