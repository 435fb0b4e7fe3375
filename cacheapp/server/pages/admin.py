"""The Tokens, Prices and Log pages."""

from django.core.paginator import Paginator
from django.db.models import Sum
from django.http import HttpResponse
from django.shortcuts import redirect, render

from cacheapp.core.errors import BadInput
from cacheapp.server.auth import log, tokens
from cacheapp.server.auth.access import ADMIN, OWNER
from cacheapp.server.caches import registry
from cacheapp.server.models import Group
from cacheapp.server.pages.base import FORM, PageRequest, page, tell
from cacheapp.server.pages.errors import status_of
from cacheapp.server.stats import own_prices


@page(OWNER, FORM)
def token_list(request: PageRequest) -> HttpResponse:
    actor, form, status = request.actor, request.POST, 200
    context: dict[str, object] = {}
    if request.method == "POST":
        try:
            scope = [registry.get(actor, name) for name in form.getlist("cache")]
            name = form.get("name", "").strip()
            context = {"secret": tokens.create(actor, name, form.get("role", ""), scope), "created": name}
        except BadInput as error:
            context, status = ({"error": error, "sent": form, "ticked": form.getlist("cache")}, status_of(error))
    written: dict[str, list[tuple[str, int]]] = {}
    totals = Group.objects.exclude(stored_by="").values_list("stored_by", "cache__name").annotate(count=Sum("entries"))
    for writer, cache_name, count in totals:
        written.setdefault(writer, []).append((cache_name, count))
    listed = sorted(tokens.listed(actor), key=lambda token: token.revoked is not None)
    context |= {"tokens": [(token, written.get(token.label or token.name)) for token in listed]}
    return render(request, "tokens.html", context | {"caches": registry.visible(actor)}, status=status)


@page(OWNER, FORM)
def revoke(request: PageRequest) -> HttpResponse:
    if request.method != "POST":
        name = request.GET.get("token", "")
        return render(
            request, "confirm/revoke.html", {"name": name, "is_own": request.actor.name.partition("#")[0] == name}
        )
    name = request.POST.get("token", "")
    tokens.revoke(request.actor, name)
    tell(request, f"Revoked {name}. Its requests and browser sign-ins stop within 2 seconds.")
    return redirect("tokens")


@page(OWNER, FORM)
def prices(request: PageRequest) -> HttpResponse:
    form = request.POST
    if request.method != "POST":
        return render(request, "prices.html", {"prices": own_prices.listed(), "sent": form or request.GET})
    if model := form.get("remove"):
        own_prices.remove(request.actor, model)
        tell(request, f"Removed the price of {model}.")
    else:
        model = form.get("model", "").strip()
        own_prices.set_price(
            request.actor, model, *(form.get(name, "") for name in ("input", "output", "cached_input"))
        )
        tell(request, f"Set the price of {model}.")
    return redirect("prices")


@page(ADMIN)
def event_log(request: PageRequest) -> HttpResponse:
    events = log.events(request.actor).select_related("cache")
    if name := request.GET.get("cache"):
        events = events.filter(cache=registry.get(request.actor, name))
    return render(request, "log.html", {"page": Paginator(events, 50).get_page(request.GET.get("page")), "name": name})
