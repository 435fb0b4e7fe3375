"""Which paths are model calls, and of which API."""

import re
from typing import NamedTuple

_OPENAI = "chat/completions|completions|responses|embeddings"
_GEMINI = r"(?:models|tunedModels)/(?P<model>[^/:]+):(?P<method>generateContent|streamGenerateContent)"
# By their end, since Azure, gateways and compatible servers put all sorts of things in front.
_ENDING = re.compile(
    rf"/(?:(?P<openai>{_OPENAI})|(?P<anthropic>v1/messages)|{_GEMINI}|api/(?:chat|generate))/?\Z"
).search
_EXACT = re.compile(
    rf"(?:/api|/openai|/anthropic)?(?:/v\d\w*)?(?:/openai|/deployments/[\w.-]+)?"
    rf"/(?:{_OPENAI}|messages|{_GEMINI}|chat|generate)/?",
    re.ASCII,
).fullmatch


class Route(NamedTuple):
    """Only Gemini names the model, and asks for a stream, in the path."""

    api: str
    model: str | None = None
    streams: bool = False


def route(path: str) -> Route | None:
    match = _ENDING(path)
    if match is None:
        return None
    if match["openai"]:
        return Route(match["openai"].partition("/")[0])
    if match["model"]:
        return Route("gemini", match["model"], match["method"].startswith("stream"))
    return Route("anthropic" if match["anthropic"] else "ollama")


def is_only_a_model_route(path: str) -> bool:
    """For the part of a path that a caller chose. `/v1/files/embeddings` ends as a model route does, and is none."""
    return _EXACT(path) is not None
