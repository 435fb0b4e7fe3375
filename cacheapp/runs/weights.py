"""Which weights a self-hosted server serves under a name, so that other weights are another model."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future

from cacheapp.providers import hosts
from cacheapp.providers.requests import Target, target_at
from cacheapp.runs.precedents import Precedents
from cacheapp.runs.record import RunHeader
from cacheapp.runs.volatile import KeyRules


class StillLoading(Exception):
    """The server is loading its weights, so those of an earlier run must not be assumed."""


class NoAnswer(Exception):
    """The server is up, but fails to say what it serves."""


class Weights:
    """Threads may share it."""

    def __init__(self, precedents: Precedents, rules: KeyRules, on_known: Callable[[str, str], None]) -> None:
        self._precedents, self._rules, self._on_known = precedents, rules, on_known
        self._lock, self._asked = threading.Lock(), dict[str, Future[None]]()
        self._known: dict[str, str] = {}
        self.assumed: dict[str, tuple[str, RunHeader]] = {}
        """Where a server was not asked or did not answer: the weights that were assumed, and from which run."""
        self.unanswered: set[str] = set()

    def of(self, target: Target, model: str | None) -> str | None:
        if (name := self._name(target, model)) in self._known:
            return self._known[name]
        if hosts.is_hosted(target.host or "") or not (found := self._precedents.weights(name, self._with_alias)):
            return None
        if name not in self.assumed:
            self.assumed[name] = found
            self._on_known(name, found[0])
        return found[0]

    def must_ask(self, target: Target, model: str | None) -> bool:
        asked = self._asked.get(self._name(target, model))
        is_ours = hosts.is_proxy_path(target.path)
        return not (asked and asked.done()) and not (is_ours or hosts.is_hosted(target.host or ""))

    async def ask(
        self, target: Target, model: str | None, probe: Callable[[], Awaitable[str]], *, blocking: bool
    ) -> None:
        """Ask once for all calls. A server that is down or still loading is asked again by the next call."""
        name, own = self._name(target, model), Future[None]()
        with self._lock:
            asked = self._asked.setdefault(name, own)
        if asked is not own:
            asked.result() if blocking else await asyncio.shield(asyncio.wrap_future(asked))
            return
        asks_again = True
        try:
            self._known[name], asks_again = await probe(), False
            if weights := self._known[name]:
                self._on_known(name, weights)
                if name in self.assumed and self.assumed[name][0] == weights:
                    del self.assumed[name]
            elif not model:
                self.unanswered.add(name)
        except StillLoading:
            self._known[name] = f"loading {os.urandom(4).hex()}"
        except NoAnswer:
            asks_again = False
            self._known.pop(name, None)
            self.unanswered.add(name)
        except ConnectionError:
            pass
        finally:
            if asks_again:
                del self._asked[name]
            own.set_result(None)

    def _name(self, target: Target, model: str | None) -> str:
        """By the real address, since an alias may cover two servers with other weights."""
        return f"{target.address} {model or ''}".strip()

    def _with_alias(self, name: str) -> str:
        address, space, model = name.partition(" ")
        return (self._rules.alias_of(target_at(address)) or address) + space + model
