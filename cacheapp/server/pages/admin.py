"""The Tokens, Prices and Log pages."""

from django.core.paginator import Paginator
from django.db.models import Sum
from django.http import HttpResponse
from django.shortcuts import redirect, render

from cacheapp.core.errors import BadInput, NotFound
from cacheapp.core.wording import parse_dollars
from cacheapp.server import own_prices
from cacheapp.server.auth import log, tokens
from cacheapp.server.auth.access import ADMIN, OWNER
from cacheapp.server.caches import registry
from cacheapp.server.models import Group, Token
from cacheapp.server.pages.base import FORM, PageRequest, page, tell
from cacheapp.server.pages.errors import status_of
from cacheapp.server.stats import budgets


@page(OWNER, FORM)
def token_list(request: PageRequest) -> HttpResponse:
    actor, form, status = request.actor, request.POST, 200
    context: dict[str, object] = {}
    if request.method == "POST":
        try:
            scope = [registry.get(actor, name) for name in form.getlist("cache")]
            name = form.get("name", "").strip()
            secret = tokens.create(actor, name, form.get("role", ""), scope, _budget_in(request))
            context = {"secret": secret, "created": name}
        except BadInput as error:
            context, status = ({"error": error, "sent": form, "ticked": form.getlist("cache")}, status_of(error))
    written: dict[str, list[tuple[str, int]]] = {}
    totals = Group.objects.exclude(stored_by="").values_list("stored_by", "cache__name").annotate(count=Sum("entries"))
    for writer, cache_name, count in totals:
        written.setdefault(writer, []).append((cache_name, count))
    listed = sorted(tokens.listed(actor), key=lambda token: token.revoked is not None)
    charges = budgets.this_month()
    context |= {"tokens": [(token, written.get(token.shown_name), charges[token.pk]) for token in listed]}
    return render(request, "tokens.html", context | {"caches": registry.visible(actor)}, status=status)


@page(OWNER, FORM)
def revoke(request: PageRequest, token: int) -> HttpResponse:
    """The address has the token's id, since its name may have gone to a newer token while the page was open."""
    found = _with_id(request, token)
    if request.method != "POST":
        return render(request, "confirm/revoke.html", {"token": found, "is_own": request.actor.digest == found.digest})
    tokens.revoke(request.actor, found)
    tell(request, f"Revoked {found.shown_name}. Its requests and browser sign-ins stop within 2 seconds.")
    return redirect("tokens")


@page(OWNER, FORM)
def budget(request: PageRequest, token: int) -> HttpResponse:
    found = _with_id(request, token)
    if request.method != "POST":
        return render(request, "budget.html", {"token": found, "charge": budgets.this_month()[found.pk]})
    tokens.set_budget(request.actor, found, _budget_in(request))
    tell(request, f"{'Lifted' if found.budget is None else 'Set'} the budget of {found.shown_name}.")
    return redirect("tokens")


def _with_id(request: PageRequest, token: int) -> Token:
    if not (found := tokens.listed(request.actor).filter(pk=token).first()):
        raise NotFound("There is no such token.")
    return found


def _budget_in(request: PageRequest) -> float | None:
    return parse_dollars(text) if (text := request.POST.get("budget", "").strip()) else None


@page(OWNER, FORM)
def prices(request: PageRequest) -> HttpResponse:
    form = request.POST
    if request.method != "POST":
        listed = [(model, price, own_prices.why_unused(model)) for model, price in own_prices.listed().items()]
        return render(request, "prices.html", {"prices": listed, "sent": form or request.GET})
    if model := form.get("remove"):
        own_prices.remove(request.actor, model)
        tell(request, f"Removed the price of {model}.")
    else:
        model = form.get("model", "").strip()
        own_prices.set_price(
            request.actor, model, *(form.get(name, "") for name in ("input", "output", "cached_input"))
        )
        tell(request, f"Set the price of {model}. {own_prices.why_unused(model)}".strip())
    return redirect("prices")


@page(ADMIN)
def event_log(request: PageRequest) -> HttpResponse:
    events = log.events(request.actor).select_related("cache")
    if name := request.GET.get("cache"):
        events = events.filter(cache=registry.get(request.actor, name))
    return render(request, "log.html", {"page": Paginator(events, 50).get_page(request.GET.get("page")), "name": name})
