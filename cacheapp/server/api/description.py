"""The parts of the OpenAPI document that django-ninja cannot infer, and the page that shows it."""

import json
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from ninja import NinjaAPI, Schema, Swagger

from cacheapp.server.api import problems, schemas
from cacheapp.server.middleware import CONTENT_SECURITY_POLICY

_REFERENCE = "#/components/schemas/{model}"
_described: dict[str, Any] = {}


def body(*shapes: type[Schema], required: bool = True) -> dict[str, Any]:
    """For `openapi_extra`: a request body that the view reads itself."""
    references = [_reference(shape) for shape in shapes]
    schema = references[0] if len(references) == 1 else {"anyOf": references}
    return {"requestBody": {"required": required, "content": {"application/json": {"schema": schema}}}}


def _reference(shape: type[Schema]) -> dict[str, str]:
    schema = shape.model_json_schema(ref_template=_REFERENCE)
    _described.update(schema.pop("$defs", {}), **{shape.__name__: schema})
    return {"$ref": _REFERENCE.format(model=shape.__name__)}


class DescribedApi(NinjaAPI):
    def get_openapi_schema(self, **options: Any) -> Any:
        document = super().get_openapi_schema(**options)
        problem = {
            "description": "A problem document. Its `code` is one of: " + ", ".join(problems.STATUSES),
            "content": {problems.CONTENT_TYPE: {"schema": _reference(schemas.Problem)}},
        }
        document["components"]["schemas"] = _described | document["components"]["schemas"]
        for operations in document["paths"].values():
            for operation in operations.values():
                operation["responses"]["default"] = problem
        return document


class DocsPage(Swagger):
    def render_page(self, request: HttpRequest, api: NinjaAPI, **options: Any) -> HttpResponse:
        """Swagger UI draws with inline styles and images. This page shows no text from a cache as markup."""
        settings = json.dumps({**self.settings, "url": self.get_openapi_url(api, options)})
        response = render(request, self.template, {"swagger_settings": settings, "api": api})
        relaxed = CONTENT_SECURITY_POLICY.replace("style-src 'self'", "style-src 'self' 'unsafe-inline'")
        response["Content-Security-Policy"] = relaxed.replace("img-src 'self'", "img-src 'self' data:")
        return response
