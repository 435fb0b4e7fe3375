"""Routes on which a cloud passes a model's own body through: Bedrock, Vertex, SageMaker and Databricks.

The path does not say whose model it is, since it may be an ARN or an endpoint. So the body's shape does.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply
from cacheapp.providers import (
    anthropic,
    base,
    bedrock,
    chat,
    cohere,
    embeddings,
    gemini,
    images,
    responses,
    scoring,
    text_models,
)
from cacheapp.providers.base import FILTERED, Api, End, Stream

_METRICS, _GUARDRAIL = "amazon-bedrock-invocationMetrics", "amazon-bedrock-guardrailAction"


def read(body: Node) -> Reply:
    reply = _reader(body)(body)
    if reply.usage.total is None:
        metrics = body[_METRICS]
        reply = replace(reply, usage=base.reported(metrics["inputTokenCount"].count, metrics["outputTokenCount"].count))
    return replace(reply, ok=False, finish_reason=FILTERED) if body[_GUARDRAIL].text == "INTERVENED" else reply


def _reader(body: Node) -> Callable[[Node], Reply]:
    prediction = base.first(body["predictions"])
    readers: list[tuple[object, Callable[[Node], Reply]]] = [
        (body["choices"], lambda body: chat.read(Node(_as_chat(body)))),
        (isinstance(body["content"].value, list), anthropic.read),
        (body["output"]["message"], bedrock.read),
        (isinstance(body["output"].value, list), responses.read),
        (body["candidates"], gemini.read),
        (body["generations"] or "text" in body.mapping, cohere.read_v1),
        (any(embeddings.find(body)), embeddings.read),
        (body["images"] or body["artifacts"] or body["finish_reasons"], images.read),
        (any(prediction[name] for name in ("bytesBase64Encoded", "gcsUri", "raiFilteredReason")), images.read),
        (scoring.score(base.first(body["results"])) is not None, scoring.read_ranking),
        (body["pages"], images.read_ocr),
        (body["input_tokens"], scoring.read_count),
    ]
    return next((reader for matches, reader in readers if matches), text_models.read)


def _as_chat(body: Node) -> dict[str, Any]:
    """Mistral and DeepSeek on Bedrock say `stop_reason`, and Mistral streams `message` in place of `delta`."""
    choices = [
        {
            **each.mapping,
            "finish_reason": (each["finish_reason"] or each["stop_reason"]).value,
            "delta": each.mapping.get("delta", each["message"].value),
        }
        for each in body["choices"]
    ]
    return {**body.mapping, "choices": choices}


def fold(stream: Stream) -> tuple[Any, End]:
    names = {name for event in stream.events for name in event.mapping}
    kinds = {event["type"].text for event in stream.events}
    if "choices" in names:
        # Bedrock's metrics come with the last event, where others send [DONE].
        events = [Node(_as_chat(event)) for event in stream.events]
        body, end = chat.fold(replace(stream, events=events, done=stream.done or _METRICS in names))
    elif "message_start" in kinds:
        body, end = anthropic.fold(stream)
    elif "response.created" in kinds:
        body, end = responses.fold(stream)
    elif names & {"messageStart", "contentBlockDelta"}:
        body, end = bedrock.fold(stream)
    elif names & {"is_finished", "generations", "event_type"}:
        body, end = cohere.fold_v1(stream)
    else:
        body, end = text_models.fold(stream)
    for event in stream.events:
        if event[_METRICS]:
            body[_METRICS] = event[_METRICS].value
        if event[_GUARDRAIL].text == "INTERVENED":
            body[_GUARDRAIL] = "INTERVENED"
    last = stream.events[-1] if stream.events else Node(None)
    # A guardrail that blocks the prompt answers with one event, which has no finish value.
    was_blocked = len(stream.events) == 1 and _GUARDRAIL in body
    return body, End.IRREGULAR if end is End.MISSING and (last[_METRICS] or was_blocked) else end


def _read_media(media_type: str, data: bytes) -> Reply | None:
    return base.media_reply(media_type, data) if data and media_type.startswith(("image/", "audio/")) else None


BEDROCK = Api(
    name="bedrock-invoke",
    path=f"{bedrock.MODEL}/invoke(?P<stream>-with-response-stream)?",
    read=read,
    read_bytes=_read_media,
    fold=fold,
    is_unfinished=lambda body: cohere.V1.is_unfinished(body) or responses.RESPONSES.is_unfinished(body),
    side_effect=anthropic.MESSAGES.side_effect,
    reply_headers=(*bedrock.REPLY_HEADERS, "accept", "x-amzn-bedrock-accept"),
    volatile_parameters=base.SIGNING_PARAMETERS,
    error=base.plain_error,
)
SAGEMAKER = replace(
    BEDROCK,
    name="sagemaker",
    path=r"endpoints/(?P<model>[\w-]+)/invocations(?P<stream>-response-stream)?",
    reply_headers=(
        "accept",
        *(f"x-amzn-sagemaker-{name}" for name in ("custom-attributes", "inference-component", "session-id")),
        *(f"x-amzn-sagemaker-target-{name}" for name in ("model", "variant", "container-hostname")),
    ),
)
DATABRICKS = replace(
    BEDROCK,
    name="databricks",
    path=r"serving-endpoints/(?P<model>[\w.-]+)(?:/served-models/[\w.-]+)?/invocations",
    end_marker=base.DONE,
    reply_headers=(),
    error=chat.CHAT.error,
)
VERTEX = replace(
    BEDROCK,
    name="vertex",
    # A bare models/NAME:predict is also the route of TensorFlow Serving and KServe.
    path=(
        "(?:publishers/[^/]+/models/|locations/[^/]+/endpoints/|models/(?=imagen))"
        "(?P<model>[^/:]+):(?:predict|rawPredict|(?P<stream>streamRawPredict))"
    ),
    end_marker=re.compile(rb'"type": ?"message_stop"|event: ?message_stop|' + base.DONE.pattern),
    reply_headers=(),
    error=gemini.GENERATE.error,
    error_event=anthropic.MESSAGES.error_event,
)
