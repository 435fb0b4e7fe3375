"""The model APIs, one module each: which paths they answer, what a body says, and whether it is whole."""

from cacheapp.providers.reading import (
    body_text,
    finish_reason,
    gives_signed_urls,
    is_finished,
    may_keep_as_seen,
    plain_body,
    read,
    read_unlabelled,
    repeats_prompt,
    secret_in,
    whole_text,
    with_raw,
)
from cacheapp.providers.routes import APIS, is_only_a_model_route, route

__all__ = [
    "APIS",
    "body_text",
    "finish_reason",
    "gives_signed_urls",
    "is_finished",
    "is_only_a_model_route",
    "may_keep_as_seen",
    "plain_body",
    "read",
    "read_unlabelled",
    "repeats_prompt",
    "route",
    "secret_in",
    "whole_text",
    "with_raw",
]
