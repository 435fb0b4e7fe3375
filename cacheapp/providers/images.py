"""Image generation and edits, in the shapes of OpenAI, Imagen and the models on Bedrock, and OCR."""

from dataclasses import replace
from typing import Any

from cacheapp.core import media
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply
from cacheapp.providers import base, responses
from cacheapp.providers.base import FILTERED, Api, End, Stream


def read(body: Node) -> Reply:
    items = [*body["data"], *body["predictions"], *body["artifacts"], *body["images"]]
    found = list(filter(None, map(_describe, items)))
    text = "\n".join(filter(None, ((item["revised_prompt"] or item["raiFilteredReason"]).text for item in items)))
    reply = base.result(body, text if found or text else None, responses.read_usage(body["usage"]), found)
    filtered = any(item["raiFilteredReason"] or item["finishReason"].text == "CONTENT_FILTERED" for item in items)
    return replace(reply, ok=False, finish_reason=FILTERED) if filtered or any(body["finish_reasons"]) else reply


def _describe(item: Node) -> str | None:
    kind = (item["mimeType"] or item["mime_type"]).text or "image"
    if data := (item["b64_json"] or item["bytesBase64Encoded"] or item["base64"] or item).text:
        return media.encoded(kind, data)
    return media.linked(kind, url) if (url := (item["url"] or item["gcsUri"]).text) else None


def fold(stream: Stream) -> tuple[Any, End]:
    """Keeps the final images, and not the previews before them."""
    final = [event.value for event in stream.events if event["type"].text.endswith(".completed")]
    if not final or not stream.events[-1]["type"].text.endswith(".completed"):
        return {"data": final}, End.MISSING
    return {"data": final, "usage": final[-1].get("usage")}, End.PROPER


IMAGES = Api(
    name="images",
    path="images/(?:generations|edits|variations)",
    shapes=("prompt", "image n", "image size"),
    read=read,
    fold=fold,
    end_marker=base.DONE,
    expects_json=base.never,
    ordinary_fields=("background",),
)


def read_ocr(body: Node) -> Reply:
    pages = list(body["pages"])
    texts = [*(page["markdown"].text for page in pages), body["document_annotation"].text]
    pictures = [image["image_base64"].text for page in pages for image in page["images"] if image["image_base64"].text]
    return base.result(
        body,
        "\n\n".join(filter(None, texts)) if pages else None,
        media=[(media.linked if each.startswith("data:") else media.encoded)("image", each) for each in pictures],
    )


OCR = Api(
    name="ocr",
    path="v1/ocr|providers/mistral/azure/ocr",
    shapes=base.NAMES_A_MODEL,
    read=read_ocr,
    expects_json=base.never,
)
