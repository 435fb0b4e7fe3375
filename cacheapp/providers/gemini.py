"""Google Gemini: generateContent, embeddings and token counts."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from cacheapp.core import media
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply
from cacheapp.providers import base, embeddings, scoring
from cacheapp.providers.base import ERROR, FILTERED, LENGTH, STOP, Api, Choice, End, Stream

_FILTERS = (
    "SAFETY RECITATION LANGUAGE BLOCKLIST PROHIBITED_CONTENT SPII IMAGE_SAFETY IMAGE_PROHIBITED_CONTENT "
    "IMAGE_RECITATION ESCALATION MODEL_ARMOR PUP_LIMITED_DISABLED"
)
_FAILURES = (
    "MALFORMED_FUNCTION_CALL MALFORMED_RESPONSE UNEXPECTED_TOOL_CALL TOO_MANY_TOOL_CALLS "
    "MISSING_THOUGHT_SIGNATURE NO_IMAGE IMAGE_OTHER OTHER FINISH_REASON_UNSPECIFIED"
)
FINISH = {
    "STOP": STOP,
    "MAX_TOKENS": LENGTH,
    **dict.fromkeys(_FILTERS.split(), FILTERED),
    **dict.fromkeys(_FAILURES.split(), ERROR),
}


def read(body: Node) -> Reply:
    choices = [_choice(candidate) for candidate in body["candidates"]]
    if body["promptFeedback"]["blockReason"]:
        choices.append(Choice("", FILTERED))
    usage = body["usageMetadata"]
    counts = base.reported(
        base.total(usage["promptTokenCount"], usage["toolUsePromptTokenCount"]),
        base.total(usage["candidatesTokenCount"], usage["thoughtsTokenCount"]),
        usage["thoughtsTokenCount"].count,
        usage["cachedContentTokenCount"].count,
        input_audio=tokens_of("audio", usage["promptTokensDetails"]),
        output_audio=tokens_of("audio", usage["candidatesTokensDetails"]),
        output_image=tokens_of("image", usage["candidatesTokensDetails"]),
        web_searches=_web_searches(body),
        tier=base.tier(usage["serviceTier"], usage["trafficType"]),
    )
    return base.reply(body, choices, counts, model="modelVersion", id="responseId")


def tokens_of(modality: str, details: Node) -> int | None:
    return base.total(
        *(each["tokenCount"] or each["tokens"] for each in details if each["modality"].text.lower() == modality)
    )


def _web_searches(body: Node) -> int | None:
    """Before Gemini 3, a grounded prompt is billed as one search however many it made."""
    count = sum(len(list(each["groundingMetadata"]["webSearchQueries"])) for each in body["candidates"])
    return (min(count, 1) if body["modelVersion"].text.startswith(("gemini-1", "gemini-2")) else count) or None


def _choice(candidate: Node) -> Choice:
    parts = list(candidate["content"]["parts"])
    calls = [part["functionCall"] for part in parts if part["functionCall"]]
    blobs = [part["inlineData"] or part["inline_data"] for part in parts]
    return Choice(
        text="".join(part["text"].text for part in parts if not part["thought"]),
        finish=base.finish(candidate["finishReason"], FINISH),
        tool_calls=[base.tool_call(call["name"], call["args"]) for call in calls],
        reasoning="".join(part["text"].text for part in parts if part["thought"]),
        media=[
            media.encoded((blob["mimeType"] or blob["mime_type"]).text, blob["data"].text)
            for blob in blobs
            if blob["data"]
        ],
    )


def fold(stream: Stream) -> tuple[Any, End]:
    """There is no end marker: a stream is whole when every candidate has its finish reason."""
    body: dict[str, Any] = {}
    parts: dict[int, list[Any]] = defaultdict(list)
    reasons: dict[int, Any] = {}
    grounding: dict[int, Any] = {}
    for event in stream.events:
        body.update(event.mapping)
        for candidate in event["candidates"]:
            index = candidate["index"].count or 0
            parts[index] += [part.value for part in candidate["content"]["parts"]]
            reasons[index] = candidate["finishReason"].value or reasons.get(index)
            grounding[index] = candidate["groundingMetadata"].value or grounding.get(index)
    body["candidates"] = [
        {"content": {"parts": parts[index]}, "finishReason": reasons[index], "groundingMetadata": grounding[index]}
        for index in sorted(parts)
    ]
    blocked = Node(body)["promptFeedback"]["blockReason"]
    return body, End.PROPER if blocked or (reasons and all(reasons.values())) else End.MISSING


_ERROR_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    412: "FAILED_PRECONDITION",
    429: "RESOURCE_EXHAUSTED",
    504: "DEADLINE_EXCEEDED",
}


def _error(status: int, code: str, message: str) -> object:
    name = _ERROR_STATUSES.get(status, "UNAVAILABLE" if status >= 500 else "INVALID_ARGUMENT")
    return {"error": {"code": status, "message": message, "status": name}}


def _expects_json(body: Node) -> bool:
    config = body["generationConfig"] or body["generation_config"]
    wanted = config["responseMimeType"] or config["response_mime_type"] or config["responseFormat"]["text"]["mimeType"]
    return wanted.text.lower().endswith("json")


MODEL = "(?:models|tunedModels|locations/[^/]+/endpoints)/(?P<model>[^/:]+)"

GENERATE = Api(
    name="gemini",
    path=f"{MODEL}:(?:generateContent|(?P<stream>streamGenerateContent))",
    read=read,
    fold=fold,
    end_marker=re.compile(rb'"finishReason": ?"'),
    ends_at_close=True,
    expects_json=_expects_json,
    state_fields=("cachedcontent", "continuationtoken"),
    key_header="x-goog-api-key",
    error=_error,
)


def sibling(api: Api, name: str, path: str) -> Api:
    """`api` under one of Google's routes, with Google's key header and errors."""
    return replace(api, name=name, path=path, shapes=(), key_header=GENERATE.key_header, error=_error)


EMBED = sibling(embeddings.EMBEDDINGS, "gemini-embed", f"{MODEL}:(?:embedContent|batchEmbedContents)")
COUNT = sibling(scoring.COUNT, "gemini-tokens", f"{MODEL}:(?:countTokens|computeTokens)")
