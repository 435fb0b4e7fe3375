"""Asks a self-hosted server which weights it serves under a name, so that other weights are another model."""

import asyncio
import glob
import hashlib
import os
import re
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import PureWindowsPath
from typing import Any

from cacheapp.core.jsontext import Node
from cacheapp.core.limits import MIB
from cacheapp.providers import hosts
from cacheapp.providers.requests import Target, target_at
from cacheapp.runs.precedents import Precedents
from cacheapp.runs.volatile import KeyRules

Get = Callable[[str], Awaitable[tuple[int, Any]]]
"""Gives the status and the JSON of a path on the call's server. It raises `OSError` if that cannot be reached."""

_BASE = re.compile(r"(.*?)(?:/v\d+)?/(?:api/\w+|chat/completions|[\w-]+)/?").fullmatch
_SAMPLES, _SAMPLE_BYTES = 16, MIB // 16
_LOADING = 503


class Weights:
    """Threads may share it."""

    def __init__(self, precedents: Precedents, rules: KeyRules, on_known: Callable[[str, str], None]) -> None:
        self._precedents, self._rules, self._on_known = precedents, rules, on_known
        self._lock, self._asked = threading.Lock(), dict[str, Future[None]]()
        self._known: dict[str, str] = {}
        self.assumed: dict[str, str] = {}
        """Where a server was not asked or did not answer: the run whose word on its weights was taken."""

    def of(self, target: Target, model: str | None) -> str | None:
        if (name := self._name(target, model)) in self._known:
            return self._known[name]
        if hosts.is_hosted(target.host or "") or not (found := self._precedents.weights(name, self._with_alias)):
            return None
        if name not in self.assumed:
            self.assumed[name] = found[1].label
            self._on_known(name, found[0])
        return found[0]

    def must_ask(self, target: Target, model: str | None) -> bool:
        asked = self._asked.get(self._name(target, model))
        is_ours = hosts.is_proxy_path(target.path)
        return not (asked and asked.done()) and not (is_ours or hosts.is_hosted(target.host or ""))

    async def ask(self, target: Target, model: str | None, get: Get, *, blocking: bool = False) -> None:
        """Ask once for all calls. A server that is down or still loading is asked again by the next call."""
        name, own = self._name(target, model), Future[None]()
        with self._lock:
            asked = self._asked.setdefault(name, own)
        if asked is not own:
            asked.result() if blocking else await asyncio.shield(asyncio.wrap_future(asked))
            return
        is_answered = False
        try:
            with suppress(OSError):
                self._known[name] = await _ask(target, model or "", get)
                is_answered = self._known[name] != "loading"
            if is_answered and self._known[name]:
                self.assumed.pop(name, None)
                self._on_known(name, self._known[name])
        finally:
            if not is_answered:
                del self._asked[name]
            own.set_result(None)

    def _name(self, target: Target, model: str | None) -> str:
        return f"{self._rules.alias_of(target) or target.address} {model or ''}".strip()

    def _with_alias(self, name: str) -> str:
        address, space, model = name.partition(" ")
        return (self._rules.alias_of(target_at(address)) or address) + space + model


async def _ask(target: Target, model: str, get: Get) -> str:
    """A short name for the weights. It is blank if the server does not say."""
    base = found[1] if (found := _BASE(target.path)) else ""
    if target.path[len(base) :].startswith("/api/"):
        return await _ask_ollama(base, model, get)
    status, listing = await get(f"{base}/v1/models")
    if status == _LOADING:
        return "loading"
    listed = list(Node(listing)["data"])
    entry = next((each for each in listed if each["id"].text == model), listed[0] if len(listed) == 1 else Node(None))
    owner, name = entry["owned_by"].text, entry["id"].text
    if owner in ("library", "ollama") or (":" in name and not (entry["root"] or entry["meta"])):
        return await _ask_ollama(base, model, get)
    if owner == "llamacpp" or entry["meta"]:
        path = Node((await get(f"{base}/props"))[1])["model_path"].text or name
        return _describe(path, [entry["meta"][fact].value for fact in ("n_params", "size", "n_vocab", "n_embd")])
    if owner == "sglang":
        return _describe(Node((await get(f"{base}/get_model_info"))[1])["model_path"].text or name)
    if entry["root"].text:
        return _describe(entry["root"].text)
    # A server with one model answers with it, whatever name it is asked for.
    return _describe(name) if name and name != model else ""


async def _ask_ollama(base: str, model: str, get: Get) -> str:
    models = Node((await get(f"{base}/api/tags"))[1])["models"]
    named = (each for each in models if each["name"].text in (model, f"{model}:latest"))
    return next((f"{model} {each['digest'].text.removeprefix('sha256:')[:16]}" for each in named), "")


def _describe(path: str, facts: object = None) -> str:
    """Weights that lie on this machine go by their content, so that a file that is replaced or moved is seen."""
    running, paths = hashlib.sha256(), sorted(glob.glob(os.path.join(glob.escape(path), "*.safetensors"))) or [path]
    with suppress(OSError, ValueError):
        for each in paths[:64]:
            if not (each.endswith((".gguf", ".safetensors")) and os.path.isfile(each)):
                raise FileNotFoundError
            with open(each, "rb") as file:
                running.update(str(size := file.seek(0, os.SEEK_END)).encode())
                for number in range(_SAMPLES):
                    file.seek(size * number // _SAMPLES)
                    running.update(file.read(_SAMPLE_BYTES))
        return f"weights {running.hexdigest()[:16]}"
    # A path may name its owner, so only its end is spelt out.
    return f"{PureWindowsPath(path).name[:80]} {hashlib.sha256(repr((path, facts)).encode()).hexdigest()[:16]}"
