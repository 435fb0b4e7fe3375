"""Puts the routes together, turns errors into problem documents, and serves the OpenAPI document."""

import json
from importlib.metadata import version
from typing import Any

from django.core.exceptions import RequestDataTooBig
from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from ninja import NinjaAPI, Swagger
from ninja.errors import HttpError, ValidationErrorContext
from ninja.parser import Parser

from cacheapp.core.errors import CacheappError
from cacheapp.server import problems
from cacheapp.server.api import caches, entries, files, keys, openapi, retention, runs, schemas, tokens
from cacheapp.server.api.base import BearerToken, parse_body
from cacheapp.server.middleware import CONTENT_SECURITY_POLICY, body_too_large


class _BoundedParser(Parser):
    def parse_body(self, request: HttpRequest) -> Any:
        return parse_body(request.body)


class _Rest(NinjaAPI):
    def get_content_type(self) -> str:
        return "application/json"

    def validation_error_from_error_contexts(self, error_contexts: list[ValidationErrorContext[Any]]) -> Any:
        return problems.bad_input(error_contexts[0].pydantic_validation_error)

    def get_openapi_schema(self, **options: Any) -> Any:
        """Add the problem document that any route may answer with."""
        document = super().get_openapi_schema(**options)
        document["components"]["schemas"]["Problem"] = schemas.ProblemDocument.model_json_schema()
        document["components"]["schemas"] |= openapi.components()
        problem = {
            "description": "A problem document. Its `code` is one of: " + ", ".join(problems.STATUSES),
            "content": {problems.CONTENT_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}},
        }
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


api = _Rest(
    title="cacheapp",
    version=version("cacheapp"),
    description="Look up, store and manage cached model replies. Make a token with `cacheapp token create`.",
    urls_namespace="api",
    auth=BearerToken(),
    parser=_BoundedParser(),
    docs=DocsPage(settings={"validatorUrl": None}),
)
# Entries come first because Django tries routes in order, and a hit is the commonest request.
api.add_router("", entries.router, tags=["entries"])
api.add_router("", caches.router, tags=["caches"])
api.add_router("", files.router, tags=["files"])
api.add_router("", retention.router, tags=["limits"])
api.add_router("", runs.router, tags=["runs"])
api.add_router("", keys.router, tags=["keys"])
api.add_router("", tokens.router, tags=["tokens"])


@api.exception_handler(CacheappError)
@api.exception_handler(DatabaseError)
def _refused(request: HttpRequest, error: CacheappError | DatabaseError) -> HttpResponse:
    return problems.from_error(error)


@api.exception_handler(RequestDataTooBig)
def _too_large(request: HttpRequest, error: RequestDataTooBig) -> HttpResponse:
    return problems.from_error(body_too_large())


@api.exception_handler(HttpError)
def _unreadable_body(request: HttpRequest, error: HttpError) -> HttpResponse:
    """django-ninja wraps the parser's error in one of its own."""
    cause = error.__cause__
    return (
        problems.from_error(cause) if isinstance(cause, CacheappError) else problems.problem("bad-request", str(error))
    )
