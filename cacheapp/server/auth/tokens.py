"""Named tokens and sign-in links. Only a secret's hash is stored."""

import hashlib
import re
import secrets
from collections.abc import Sequence
from datetime import timedelta
from urllib.parse import unquote

from django.db import IntegrityError
from django.db.models import QuerySet
from django.utils import timezone

from cacheapp.core import wording
from cacheapp.core.errors import AccessDenied, BadInput, NotFound
from cacheapp.server import database, names
from cacheapp.server.auth import log
from cacheapp.server.auth.access import ADMIN, OWNER, ROLES, Actor
from cacheapp.server.models import EndedSignIn, RegisteredCache, SignInLink, Token
from cacheapp.server.query_memo import QueryMemo

LINK_TOKEN = "sign-in-link"
"""The admin token that links sign in as. Nobody holds its secret, and revoking it ends those sign-ins."""

LINK_LIFE = timedelta(minutes=15)
_SECRET = re.compile("cacheapp_[0-9a-f]{48}")


def create(
    actor: Actor, name: str, role: str, caches: Sequence[RegisteredCache] = (), budget: float | None = None
) -> str:
    """Returns the secret, which cannot be shown again. No caches means all of them."""
    actor.require(OWNER)
    if names.check(name, "token") == LINK_TOKEN:
        raise BadInput(f"The name {LINK_TOKEN} is kept for sign-in links.")
    if role not in ROLES:
        raise BadInput(f"The role must be read, write or admin, not {role!r:.40}.")
    secret = _new_secret()
    try:
        with database.write_transaction():
            token = Token.objects.create(
                label=_label_for(name),
                name=name,
                role=role,
                digest=_digest(secret),
                all_caches=not caches,
                budget=budget,
            )
            token.caches.set(caches)
            scope = ", ".join(cache.name for cache in caches) or "all caches"
            log.record(actor, "created token", detail=f"{token.shown_name}: {role}, {scope}, {_told(budget)}")
    except IntegrityError:
        raise BadInput(f"There is already a token named {name}. Revoke it, or choose another name.", "exists") from None
    return secret


def revoke(actor: Actor, token: Token) -> None:
    actor.require(OWNER)
    if not Token.objects.filter(pk=token.pk, revoked=None).update(revoked=timezone.now()):
        raise NotFound(f"The token {token.shown_name} has been revoked already.")
    log.record(actor, "revoked token", detail=token.shown_name)
    _actors.forget()


def set_budget(actor: Actor, token: Token, budget: float | None) -> None:
    actor.require(OWNER)
    token.budget = budget
    token.save(update_fields=["budget"])
    log.record(actor, "set a budget", detail=f"{token.shown_name}: {_told(budget)}")
    _actors.forget()


def _told(budget: float | None) -> str:
    return "no budget" if budget is None else f"{wording.price(budget)} a month"


def in_use(actor: Actor, name: str) -> Token:
    if not (token := listed(actor).filter(name=name, revoked=None).first()):
        raise NotFound(f"There is no token named {name!r:.80} in use.")
    return token


def listed(actor: Actor) -> QuerySet[Token]:
    actor.require(OWNER)
    return Token.objects.order_by("name", "-created").prefetch_related("caches")


def authenticate(secret: str) -> Actor:
    actor = by_digest(_digest(secret.strip()))
    if actor is None:
        raise AccessDenied("The token is wrong or has been revoked.", "unauthorized")
    return actor


def occurs_in(text: str) -> bool:
    return _SECRET.search(unquote(text)) is not None


def by_digest(digest: str) -> Actor | None:
    return _actors.get(digest)


def new_link(address: str, *, single_use: bool = False) -> str:
    """Make a sign-in link. One that is handed to a browser shows in the process list, so that one works only once."""
    code = secrets.token_urlsafe(32)
    with database.write_transaction():
        SignInLink.objects.filter(expires__lt=timezone.now()).delete()
        token, _ = Token.objects.get_or_create(
            name=LINK_TOKEN, revoked=None, defaults={"role": ADMIN, "digest": _digest(_new_secret())}
        )
        expires = timezone.now() + LINK_LIFE
        SignInLink.objects.create(token=token, digest=_digest(code), expires=expires, single_use=single_use)
    return f"{address}/signin?code={code}"


def redeem(code: str) -> Actor:
    link = SignInLink.objects.filter(digest=_digest(code), expires__gt=timezone.now()).first()
    actor = by_digest(link.token.digest) if link else None
    if link and actor and (not link.single_use or link.delete()[0]):
        return actor
    raise AccessDenied("This link has expired. Run `cacheapp link` for a new one.", "unauthorized")


def end_sign_in(cookie: str, lifetime: timedelta) -> None:
    """Refuse a cookie from now on, whoever has kept a copy."""
    with database.write_transaction():
        EndedSignIn.objects.filter(expires__lt=timezone.now()).delete()
        EndedSignIn.objects.get_or_create(digest=_digest(cookie), defaults={"expires": timezone.now() + lifetime})


def has_ended(cookie: str) -> bool:
    return EndedSignIn.objects.filter(digest=_digest(cookie)).exists()


def _label_for(name: str) -> str:
    """A label that keeps a new token's entries and log lines apart from those of revoked tokens of its name."""
    earlier = Token.objects.filter(name=name).count()
    return f"{name}#{earlier + 1}" if earlier else ""


def _load(digest: str) -> Actor | None:
    token = Token.objects.filter(digest=digest, revoked=None).first()
    if token is None:
        return None
    cache_ids = None if token.all_caches else frozenset(token.caches.values_list("pk", flat=True))
    return Actor(token.shown_name, token.role, cache_ids, digest, token.budget is not None)


def _new_secret() -> str:
    return f"cacheapp_{secrets.token_hex(24)}"


def _digest(secret: str) -> str:
    """A fast hash is enough: the secret is 192 random bits, not a password."""
    return hashlib.sha256(secret.encode("utf-8", "replace")).hexdigest()


_actors = QueryMemo(_load)
