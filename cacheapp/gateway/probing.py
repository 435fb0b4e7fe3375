"""Before a run's first call to a self-hosted model, asks its server which weights it serves."""

import asyncio
import glob
import hashlib
import os
import re
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from pathlib import PureWindowsPath

from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node
from cacheapp.core.limits import MIB
from cacheapp.gateway.messages import CacheRequest
from cacheapp.gateway.upstream import UpstreamCall, fetch
from cacheapp.providers.base import Role
from cacheapp.providers.requests import Target
from cacheapp.runs.weights import NoAnswer, StillLoading

SECONDS = 5.0
"""How long a server has for each answer."""

_Get = Callable[[str], Awaitable[Node]]
"""Gives the JSON of a path on the call's server. It is empty if the server has no such path."""

_BASE = re.compile(r"(.*?)(?:/v\d+)?/(?:api/\w+|chat/completions|[\w-]+)/?").fullmatch
# Enough that an edit of one matrix shows.
_SAMPLES, _SAMPLE_BYTES = 4096, 256
_LOADING, _PASSING_FAILURES = 503, (429, 500, 502, 504)
_PAUSES = (0, 0.3, 1)


def is_due(request: CacheRequest) -> bool:
    run, call = request.run, request.call
    if not (run and call and call.role is Role.CALL) or request.offline:
        return False
    return run.weights.must_ask(call.target, call.model)


async def ask_server(request: CacheRequest, upstream: UpstreamCall, *, blocking: bool = False) -> None:
    """A `blocking` upstream has no event loop, and so must have a timeout of its own."""
    run, call = request.run, request.call
    assert run is not None
    assert call is not None

    async def get(path: str) -> Node:
        for pause in _PAUSES:
            await upstream.sleep(pause)
            async with nullcontext() if blocking else asyncio.timeout(SECONDS):
                status, _, body = await fetch(upstream.beside(upstream.outgoing.beside("GET", path)), 4 * MIB)
            if status == _LOADING:
                raise StillLoading
            if status not in _PASSING_FAILURES:
                with suppress(BadInput):
                    return Node(jsontext.parse(body or b"") if status == 200 else None)
                return Node(None)
        raise NoAnswer

    async def probe() -> str:
        try:
            return await _ask(call.target, call.model or "", get)
        except StillLoading:
            raise
        except Exception as error:  # Each HTTP library has errors of its own.
            is_down = "Connect" in type(error).__name__ or "Proxy" in type(error).__name__
            raise (ConnectionError if is_down else NoAnswer) from error

    await run.weights.ask(call.target, call.model, probe, blocking=blocking)


async def _ask(target: Target, model: str, get: _Get) -> str:
    """A short name for the weights. It is blank if the server does not say."""
    base = found[1] if (found := _BASE(target.path)) else ""
    if target.path[len(base) :].startswith("/api/"):
        return await _ask_ollama(base, model, get)
    listed = list((await get(f"{base}/v1/models"))["data"])
    may_be_hugging_faces = not listed and (not model or target.path.endswith("/embeddings"))
    if may_be_hugging_faces and (info := await get(f"{base}/info"))["model_id"].text:
        return _describe(info["model_id"].text, info["model_sha"].value)
    named = (each for each in listed if each["id"].text in (model, f"{model}:latest"))
    entry = next(named, listed[0] if len(listed) == 1 else Node(None))
    owner, name = entry["owned_by"].text, entry["id"].text
    if owner in ("library", "ollama") or (":" in name and not (entry["root"] or entry["meta"])):
        return await _ask_ollama(base, model, get)
    if owner == "llamacpp" or entry["meta"]:
        path = (await get(f"{base}/props"))["model_path"].text or name
        weights = _describe(path, [entry["meta"][fact].value for fact in ("n_params", "size", "n_vocab", "n_embd")])
        adapters = (each for each in await get(f"{base}/lora-adapters") if each["scale"])
        return " + ".join([weights, *(f"{each['scale'].value} x {_describe(each['path'].text)}" for each in adapters)])
    if owner == "sglang":
        return _describe((await get(f"{base}/get_model_info"))["model_path"].text or name)
    if entry["root"].text:
        return _describe(entry["root"].text)
    # A server with one model answers with it, whatever name it is asked for.
    return _describe(name) if name and name != model else ""


async def _ask_ollama(base: str, model: str, get: _Get) -> str:
    models = (await get(f"{base}/api/tags"))["models"]
    named = (each for each in models if each["name"].text in (model, f"{model}:latest"))
    return next((f"{model} {each['digest'].text.removeprefix('sha256:')[:16]}" for each in named), "")


def _describe(path: str, facts: object = None) -> str:
    """Weights that lie on this machine go by their content, so that a file that is replaced or moved is seen."""
    running, paths = hashlib.sha256(), sorted(glob.glob(os.path.join(glob.escape(path), "*.safetensors"))) or [path]
    with suppress(OSError, ValueError):
        samples = _SAMPLES // len(paths) + 1
        for each in paths:
            if not (each.endswith((".gguf", ".safetensors")) and os.path.isfile(each)):
                raise FileNotFoundError
            with open(each, "rb", buffering=0) as file:
                running.update(str(size := file.seek(0, os.SEEK_END)).encode())
                for number in range(samples):
                    file.seek(size * number // samples)
                    running.update(file.read(_SAMPLE_BYTES))
        return f"weights {running.hexdigest()[:16]}"
    # A path may name its owner, so only its end is spelt out.
    return f"{PureWindowsPath(path).name[:80]} {hashlib.sha256(repr((path, facts)).encode()).hexdigest()[:16]}"
