"""The route that gives a request's keys, under either scheme. The Keys page takes the same bodies."""

from typing import Annotated, Any, Literal

from ninja import Router
from pydantic import BaseModel, Field, RootModel, ValidationInfo, model_validator

from cacheapp.core.errors import BadInput
from cacheapp.core.keys.skill_bench import canonical_key
from cacheapp.core.request import Request
from cacheapp.server.api import schemas
from cacheapp.server.api.base import ApiRequest

SCHEMES = ("harnessr", "skill-bench")
router = Router()


class HarnessrRequest(BaseModel, strict=True):
    scheme: Literal["harnessr"] = "harnessr"
    api: Literal["responses", "chat", "backend"]
    base_url: str
    model: str
    max_output: schemas.Tokens
    messages: list[dict[str, Any]] = Field(description="Each has `role` and `content`, both strings, and no more.")
    temperature: float | None = None
    client_id: str | None = None
    reply_schema: Any = Field(None, alias="schema")
    schema_name: str | None = "result"
    extra_body: Any = None
    extra: Any = None
    effort: str | None = None
    draw_index: schemas.Tokens = 0

    def request(self) -> Request:
        return Request(**self.model_dump(by_alias=True, exclude={"scheme"}))

    def compute(self) -> schemas.Keys:
        request = self.request()
        return schemas.Keys(key=request.key, legacy_key=request.legacy_key)


class SkillBenchRequest(BaseModel):
    """The key covers each field as the JSON value that it is."""

    scheme: Literal["skill-bench"]
    provider: Any
    model: Any
    system_prompt: Any
    messages: Any
    tools: Any = None
    temperature: Any = None
    provider_config: Any = None

    def compute(self) -> schemas.Keys:
        return schemas.Keys(key=canonical_key(**self.model_dump(exclude={"scheme"})), legacy_key=None)


class KeyRequest(RootModel[Annotated[HarnessrRequest | SkillBenchRequest, Field(discriminator="scheme")]]):
    @model_validator(mode="before")
    @classmethod
    def _choose_scheme(cls, body: object, info: ValidationInfo) -> object:
        """The body's `scheme` overrides the query's. An unknown field would give two requests one key."""
        if not isinstance(body, dict):
            raise BadInput("A request must be a JSON object.")
        scheme = body.get("scheme") or (info.context and info.context["request"].GET.get("scheme")) or SCHEMES[0]
        if scheme not in SCHEMES:
            raise BadInput(f"`scheme` must be {' or '.join(SCHEMES)}, not {scheme!r:.40}.")
        fields = (HarnessrRequest if scheme == SCHEMES[0] else SkillBenchRequest).model_fields
        known = [field.alias or name for name, field in fields.items()]
        if unknown := [name for name in body if name not in known]:
            raise BadInput(f"The key does not cover {unknown[0]!r:.40}. Its fields are {', '.join(known[1:])}.")
        return {**body, "scheme": scheme}


@router.post("/keys", response=schemas.Keys)
def compute_keys(request: ApiRequest, body: KeyRequest) -> schemas.Keys:
    """A request's keys. Here `{"$vector": [...]}` is an R vector, 42 an R integer and 42.0 a double."""
    return body.root.compute()
