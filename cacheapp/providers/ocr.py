"""Mistral's OCR."""

from cacheapp.core import media
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply
from cacheapp.providers import base
from cacheapp.providers.base import Api


def read(body: Node) -> Reply:
    pages = list(body["pages"])
    texts = [*(page["markdown"].text for page in pages), body["document_annotation"].text]
    pictures = [image["image_base64"].text for page in pages for image in page["images"] if image["image_base64"].text]
    return base.result(
        body,
        "\n\n".join(filter(None, texts)) if pages else None,
        media=[(media.linked if each.startswith("data:") else media.encoded)("image", each) for each in pictures],
    )


OCR = Api(
    name="ocr", path="v1/ocr|providers/mistral/azure/ocr", shapes=base.NAMES_A_MODEL, read=read, expects_json=base.never
)
