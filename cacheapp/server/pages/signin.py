"""Signing in, by a link or by pasting a token, and signing out."""

import secrets
from datetime import timedelta

from django.conf import settings
from django.http import HttpResponse
from django.shortcuts import redirect, render

from cacheapp.core.errors import AccessDenied
from cacheapp.server.auth import tokens
from cacheapp.server.pages.base import (
    FORM,
    POST,
    SIGN_IN_SECONDS,
    PageRequest,
    go_back,
    next_page,
    page,
    sign_in_cookie,
    signed_in,
)


@page(None, FORM)
def sign_in(request: PageRequest) -> HttpResponse:
    context = {"next": next_page(request, "")}
    try:
        if request.method == "POST":
            actor = tokens.authenticate(request.POST.get("token", ""))
        elif "code" in request.GET:
            actor = tokens.redeem(request.GET["code"])
        else:
            return render(request, "signin.html", context)
    except AccessDenied as error:
        if request.method == "GET" and signed_in(request):
            return go_back(request, "overview")
        return render(request, "signin.html", {**context, "error": error}, status=401)
    response = go_back(request, "overview")
    response.set_signed_cookie(
        settings.SESSION_COOKIE_NAME,
        f"{actor.digest}.{secrets.token_hex(8)}",
        max_age=SIGN_IN_SECONDS,
        secure=settings.SESSION_COOKIE_SECURE,
        httponly=True,
        samesite="Lax",
    )
    return response


@page(None, POST)
def sign_out(request: PageRequest) -> HttpResponse:
    if signed_in(request):
        tokens.end_sign_in(sign_in_cookie(request), timedelta(seconds=SIGN_IN_SECONDS))
    response = redirect("signin")
    response.delete_cookie(settings.SESSION_COOKIE_NAME, samesite="Lax")
    return response
