"""The routes for tokens and their budgets."""

from typing import Annotated, Literal

from ninja import Router, Status
from pydantic import BaseModel, Field

from cacheapp.server import names
from cacheapp.server.api.base import ApiRequest, BearerToken
from cacheapp.server.api.schemas import Options
from cacheapp.server.auth import tokens
from cacheapp.server.auth.access import OWNER
from cacheapp.server.caches import registry
from cacheapp.server.models import MonthlyCharge, Token
from cacheapp.server.stats import budgets

router = Router(auth=BearerToken(OWNER))
_Budget = Annotated[
    float | None,
    Field(ge=0, le=1e9, description="Dollars of the server's keys in a calendar month. Null for no limit."),
]


class TokenIn(Options):
    name: str = Field(pattern=f"^{names.PATTERN}$")
    role: Literal["read", "write", "admin"] = "read"
    caches: list[str] = Field([], description="None of them means all.")
    budget: _Budget = None


class TokenPatch(Options):
    budget: _Budget


class TokenOut(BaseModel):
    name: str
    role: str
    caches: list[str] | None = Field(description="Null for all.")
    budget: float | None
    spent: float = Field(description="What it has cost the server's keys this month.")
    estimated: int = Field(description="The calls in `spent` that gave no token counts, or have no known price.")


class NewToken(TokenOut):
    token: str = Field(description="The secret, which cannot be shown again.")


class TokenList(BaseModel):
    items: list[TokenOut]


@router.get("/tokens", response=TokenList)
def list_tokens(request: ApiRequest) -> TokenList:
    charges = budgets.this_month()
    return TokenList(
        items=[_described(each, charges[each.pk]) for each in tokens.listed(request.auth).filter(revoked=None)]
    )


@router.post("/tokens", response={201: NewToken})
def create_token(request: ApiRequest, body: TokenIn) -> Status[NewToken]:
    scope = [registry.get(request.auth, name) for name in body.caches]
    secret = tokens.create(request.auth, body.name, body.role, scope, body.budget)
    described = _described(tokens.in_use(request.auth, body.name), MonthlyCharge())
    return Status(201, NewToken(**dict(described), token=secret))


@router.patch("/tokens/{token}", response=TokenOut)
def change_budget(request: ApiRequest, token: str, body: TokenPatch) -> TokenOut:
    tokens.set_budget(request.auth, found := tokens.in_use(request.auth, token), body.budget)
    return _described(found, budgets.this_month()[found.pk])


@router.delete("/tokens/{token}", response={204: None})
def revoke_token(request: ApiRequest, token: str) -> Status[None]:
    tokens.revoke(request.auth, tokens.in_use(request.auth, token))
    return Status(204, None)


def _described(token: Token, charge: MonthlyCharge) -> TokenOut:
    caches = None if token.all_caches else [cache.name for cache in token.caches.all()]
    spent = round(charge.dollars, 10)
    return TokenOut(
        name=token.name, role=token.role, caches=caches, budget=token.budget, spent=spent, estimated=charge.estimated
    )
