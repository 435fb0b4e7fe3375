"""Estimates the tokens of a call: before it is made, and where its reply does not say."""

import re

from cacheapp.core import media
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Entry, Reply, Usage, reply_as_text
from cacheapp.providers import sampling
from cacheapp.providers.requests import ModelRequest

UNCAPPED_OUTPUT = 16_384
"""The tokens that a reply is taken to have at most, where its request sets no cap."""
_CAPS = (
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens"),
    *("maxTokens", "max_new_tokens", "num_predict", "n_predict"),
)
_CHOICES = ("n", "best_of", "candidateCount", "candidate_count")
_FREE = re.compile("tokens|tokenize|moderation").search
_ENCODED_FILE = re.compile(rb'(?:(;base64,)|(?<="))[A-Za-z0-9+/_-]{2000,}')
# English has about four bytes to a token, and few texts have under two.
_FEWEST_BYTES, _USUAL_BYTES, _FILE_BYTES, _FILE_TOKENS = 2, 4, 200, 1_600


def is_free(call: ModelRequest) -> bool:
    return bool(_FREE(call.api.name))


def at_most(call: ModelRequest) -> Usage:
    """A high estimate, from the request's length and its cap on output."""
    body = Node(call.fields())
    settings = [Node(each) for each in sampling.settings_in(body)]
    cap, choices = (max(each[name].count or 0 for each in settings for name in names) for names in (_CAPS, _CHOICES))
    # A list of numbers is one prompt, in tokens.
    prompts = sum(not isinstance(each.value, int) for each in body["prompt"])
    output = (cap or UNCAPPED_OUTPUT) * max(1, choices) * max(1, prompts) if sampling.generates(call.api) else 0
    tier = "priority" if body["service_tier"].text == "priority" else None
    return Usage(_input_tokens(call, _FEWEST_BYTES), output, tier=tier)


def likely(call: ModelRequest, reply: Reply) -> Usage:
    """What a reply says, or else an estimate from the lengths of the two texts."""
    if reply.usage.total is not None:
        return reply.usage
    text = reply_as_text(Entry(call.key, reply)) + reply.parts.reasoning
    return Usage(_input_tokens(call, _USUAL_BYTES), len(text.encode(errors="replace")) // _USUAL_BYTES + 1)


def _input_tokens(call: ModelRequest, bytes_each: int) -> int:
    found = _ENCODED_FILE.finditer(call.body)
    files = [len(each[0]) for each in found if each[1] or media.type_of(each[0][:60].decode())]
    return (len(call.body) - sum(files)) // bytes_each + len(files) * _FILE_TOKENS + sum(files) // _FILE_BYTES
