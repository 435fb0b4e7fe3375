"""Lists the model APIs, and finds the one that a path belongs to."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any
from urllib.parse import unquote

from cacheapp.core import conversation
from cacheapp.providers import (
    anthropic,
    audio,
    bedrock,
    chat,
    cohere,
    companions,
    embeddings,
    gemini,
    hosted,
    images,
    interactions,
    mistral,
    native,
    ollama,
    responses,
    scoring,
)
from cacheapp.providers.base import Api, Route

# The first whose path matches is taken.
MODEL_APIS = (
    *(chat.CHAT, chat.COMPLETIONS, responses.RESPONSES, responses.COMPACT, embeddings.EMBEDDINGS),
    *(anthropic.MESSAGES, anthropic.COUNT, anthropic.COMPLETE, gemini.GENERATE, gemini.EMBED, gemini.COUNT),
    *(ollama.GENERATE, ollama.EMBED, cohere.CHAT, cohere.V1, cohere.EMBED, bedrock.CONVERSE, bedrock.COUNT),
    *(hosted.BEDROCK, hosted.VERTEX, hosted.SAGEMAKER, hosted.DATABRICKS),
    *(scoring.COUNT, scoring.RERANK, scoring.MODERATION, images.OCR, images.IMAGES, audio.SPEECH, audio.TRANSCRIPTION),
    *(interactions.INTERACTIONS, mistral.CONVERSATIONS),
    *(native.GENERATE, native.LLAMA, native.VALUES, native.TOKENIZE, native.ROOT),
)
APIS = {api.name: api for api in (*MODEL_APIS, *companions.APIS)}
_USUAL_PREFIX = (
    r"(?:/api|/openai|/anthropic|/compatibility)?(?:/v\d\w*)?"
    r"(?:/openai|/deployments/[\w.-]+|(?:/projects/[\w.:-]+(?:/locations/[\w-]+)?)?(?:/publishers/[\w-]+|/endpoints/openapi)?)"
)
_QUESTIONS = frozenset([*conversation.CONVERSATION, "text"])
_FIRST_SEGMENT = r"(?:^|(?<=\|))(?:v[12]|v\[12\]|api)/"


@cache
def _endings() -> list[tuple[Api, Callable[[str], re.Match[str] | None]]]:
    """A search for each API's ending, since Azure, gateways and compatible servers put all sorts of things in front."""
    return [(api, re.compile(rf"/(?:{api.path})/?\Z").search) for api in MODEL_APIS]


def route(path: str) -> Route | None:
    """The model API that a path belongs to, if any."""
    for api, ending in _endings():
        if match := ending(path):
            return Route.of(api, match)
    return None


def patterns() -> dict[str, str]:
    """By method, what finds the paths that a run may keep. Each means the same in Python and in JavaScript."""
    found = defaultdict(list, {"POST": [api.path for api in MODEL_APIS]})
    for method, path in companions.paths():
        found[method].append(path)
    return {method: re.sub(r"\?P<\w+>", "?:", f"/(?:{'|'.join(paths)})/?$") for method, paths in found.items()}


def has_shape(api: Api, fields: Mapping[str, Any]) -> bool:
    """Whether a body that was sent to this API's path is a model call."""
    return not api.shapes or asks_a_model(fields) or any(set(shape.split()) <= fields.keys() for shape in api.shapes)


def asks_a_model(fields: Mapping[str, Any]) -> bool:
    """Whether a body names a model and asks it something, on whatever path."""
    return isinstance(fields.get("model"), str) and not fields.keys().isdisjoint(_QUESTIONS)


@cache
def _whole_paths() -> re.Pattern[str]:
    # An upstream's own URL may end in a route's first segment.
    paths = "|".join(re.sub(_FIRST_SEGMENT, "", api.path) for api in MODEL_APIS if api is not native.ROOT)
    unnamed = re.sub(r"\?P<\w+>", "?:", paths)
    return re.compile(rf"{_USUAL_PREFIX}/(?:{unnamed})/?", re.ASCII)


def is_only_a_model_route(path: str) -> bool:
    """Whether the whole of a path is a model route. `/v1/files/embeddings` ends as one does, and is none.

    The slashes in an ARN may be escaped or not. Whatever an upstream could decode or resolve further is refused.
    """
    path = unquote(path)
    is_plain = {".", ".."}.isdisjoint(path.split("/")) and set("%?#\\").isdisjoint(path)
    return is_plain and _whole_paths().fullmatch(path) is not None
