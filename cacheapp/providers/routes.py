"""Lists the model APIs, and finds the one that a path belongs to."""

import re
from collections.abc import Callable
from functools import cache
from urllib.parse import unquote

from cacheapp.providers import (
    anthropic,
    audio,
    bedrock,
    chat,
    cohere,
    embeddings,
    gemini,
    hosted,
    images,
    ocr,
    ollama,
    responses,
    scoring,
    tokens,
)
from cacheapp.providers.base import Api, Route

# The first whose path matches is taken.
APIS = {
    api.name: api
    for api in (
        *(chat.CHAT, chat.COMPLETIONS, responses.RESPONSES, responses.COMPACT, embeddings.EMBEDDINGS),
        *(anthropic.MESSAGES, anthropic.COUNT, anthropic.COMPLETE, gemini.GENERATE, gemini.EMBED, gemini.COUNT),
        *(ollama.GENERATE, ollama.EMBED, cohere.CHAT, cohere.V1, cohere.EMBED, bedrock.CONVERSE, bedrock.COUNT),
        *(hosted.BEDROCK, hosted.VERTEX, hosted.SAGEMAKER),
        *(tokens.COUNT, scoring.RERANK, scoring.MODERATION, ocr.OCR, images.IMAGES, audio.SPEECH, audio.TRANSCRIPTION),
    )
}
_USUAL_PREFIX = (
    r"(?:/api|/openai|/anthropic|/compatibility)?(?:/v\d\w*)?"
    r"(?:/openai|/deployments/[\w.-]+|(?:/projects/[\w.:-]+(?:/locations/[\w-]+)?)?(?:/publishers/[\w-]+|/endpoints/openapi)?)"
)
_FIRST_SEGMENT = r"(?:^|(?<=\|))(?:v[12]|v\[12\]|api)/"


@cache
def _endings() -> list[tuple[Api, Callable[[str], re.Match[str] | None]]]:
    """A search for each API's ending, since Azure, gateways and compatible servers put all sorts of things in front."""
    return [(api, re.compile(rf"/(?:{api.path})/?\Z").search) for api in APIS.values()]


def route(path: str) -> Route | None:
    """The model API that a path belongs to, if any."""
    for api, ending in _endings():
        if match := ending(path):
            named = match.groupdict()
            return Route(api, named.get("model"), bool(named.get("stream")))
    return None


def path_patterns() -> list[str]:
    """For the end of each API's path. They mean the same in Python and in JavaScript."""
    return [re.sub(r"\?P<\w+>", "?:", api.path) for api in APIS.values()]


@cache
def _whole_paths() -> re.Pattern[str]:
    # An upstream's own URL may end in a route's first segment.
    paths = "|".join(re.sub(_FIRST_SEGMENT, "", api.path) for api in APIS.values())
    unnamed = re.sub(r"\?P<\w+>", "?:", paths)
    return re.compile(rf"{_USUAL_PREFIX}/(?:{unnamed})/?", re.ASCII)


def is_only_a_model_route(path: str) -> bool:
    """Whether the whole of a path is a model route. `/v1/files/embeddings` ends as one does, and is none.

    The slashes in an ARN may be escaped or not. Whatever an upstream could decode or resolve further is refused.
    """
    path = unquote(path)
    is_plain = {".", ".."}.isdisjoint(path.split("/")) and set("%?#\\").isdisjoint(path)
    return is_plain and _whole_paths().fullmatch(path) is not None
