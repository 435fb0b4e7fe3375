"""Puts the routes together, and turns errors into problem documents."""

from importlib.metadata import version

from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse
from ninja.errors import ValidationError

from cacheapp.core.errors import CacheappError
from cacheapp.core.schemes import keys_of
from cacheapp.server.api import caches, entries, problems, schemas
from cacheapp.server.api.description import DescribedApi, DocsPage, body
from cacheapp.server.api.exchange import ApiRequest, BearerToken, answer, read_json

api = DescribedApi(
    title="cacheapp",
    version=version("cacheapp"),
    description="Look up, store and manage cached model replies. Make a token with `cacheapp token create`.",
    urls_namespace="api",
    auth=BearerToken(),
    docs=DocsPage(settings={"validatorUrl": None}),
)
# Entries come first because Django tries routes in order, and a hit is the commonest request.
api.add_router("", entries.router, tags=["entries"])
api.add_router("", caches.router, tags=["caches"])


@api.post(
    "/keys",
    response=schemas.Keys,
    tags=["keys"],
    openapi_extra=body(schemas.HarnessrRequest, schemas.SkillBenchRequest),
)
def compute_keys(request: ApiRequest) -> HttpResponse:
    """A request's keys. Here `{"$vector": [...]}` is an R vector, 42 an R integer and 42.0 a double."""
    found = keys_of(read_json(request), request.GET.get("scheme", "harnessr"))
    return answer({"key": found.key, "legacy_key": found.legacy_key})


@api.exception_handler(CacheappError)
def _refused(request: HttpRequest, error: CacheappError) -> HttpResponse:
    return problems.from_error(error)


@api.exception_handler(DatabaseError)
def _database_failed(request: HttpRequest, error: DatabaseError) -> HttpResponse:
    return problems.from_error(problems.database_failure(error))


@api.exception_handler(ValidationError)
def _bad_parameter(request: HttpRequest, error: ValidationError) -> HttpResponse:
    first = error.errors[0]
    return problems.problem("invalid", f"`{first['loc'][-1]}`: {first['msg']}.")
