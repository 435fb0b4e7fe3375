"""Asks a plan's requests again, a few at a time and within a budget."""

import asyncio
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import httpx

from cacheapp import providers
from cacheapp.core import secrets
from cacheapp.core.errors import BadInput, OverBudget, Unavailable
from cacheapp.core.limits import MAX_BYTES
from cacheapp.core.progress import Progress
from cacheapp.core.reply import Raw, Reply
from cacheapp.gateway import budgets
from cacheapp.gateway.budgets import Bill, Budget
from cacheapp.gateway.forward.connection import Origin
from cacheapp.gateway.forward.outbound import Outbound
from cacheapp.gateway.upstream import AsyncUpstream, Headers, Outgoing, read_to_end
from cacheapp.providers import hosts
from cacheapp.providers.requests import ModelRequest
from cacheapp.system.backoff import RETRY_SECONDS
from cacheapp.verify.plan import REPEATS, Plan
from cacheapp.verify.questions import Question

_AT_ONCE, _BLOCK, _SHORTEST_KEY = 4, 10, 8
_TIMEOUT = httpx.Timeout(600, connect=15)
_LONGEST_WAIT, _PROGRESS_SECONDS = 120, 0.2
_RETRIED = (408, 409, 429, 500, 502, 503, 504, 529)
OnPaid = Callable[[ModelRequest, Reply], None]


@dataclass(slots=True)
class Answers:
    """What came of asking one question."""

    question: Question
    replies: list[Reply] = field(default_factory=list)
    skip: str | None = None
    error: str = ""


class _Failure(NamedTuple):
    status: int
    message: str
    wait: float = 0


class Asker:
    """Its `answers` are good also after `ask` has been interrupted."""

    def __init__(self, plan: Plan, budget: Budget, on_paid: OnPaid = lambda call, reply: None) -> None:
        self._destination, self._budget, self._on_paid = plan.destination, budget, on_paid
        self.answers = [Answers(question) for question in plan.questions]
        self.stopped: str | None = None
        """Why some requests were not asked."""
        self._done = 0
        self._has_connected = False
        self._outbound = Outbound(timeout=_TIMEOUT, direct_loopback=True)

    def ask(self, progress: Progress) -> None:
        """Raises `BadInput` for a wrong key, and `Unavailable` for a host that cannot be reached."""
        asyncio.run(self._ask_all(progress))

    async def _ask_all(self, progress: Progress) -> None:
        turns = self._turns()
        waiting = {asyncio.create_task(self._work(turns)) for _ in range(_AT_ONCE)}
        try:
            while waiting:
                ended, waiting = await asyncio.wait(
                    waiting, timeout=_PROGRESS_SECONDS, return_when=asyncio.FIRST_EXCEPTION
                )
                for error in filter(None, [task.exception() for task in ended]):
                    raise error
                progress(self._done, REPEATS * len(self.answers))
        finally:
            for task in waiting:
                task.cancel()
            await asyncio.gather(*waiting, return_exceptions=True)
            await self._outbound.close()

    def _turns(self) -> Iterator[Answers]:
        """A request's repeats are not sent together, since one batch on a server can make them alike.

        They come in blocks, so that a check which stops early has whole results.
        """
        for start in range(0, len(self.answers), _BLOCK):
            block = self.answers[start : start + _BLOCK]
            for _ in range(REPEATS):
                yield from random.sample(block, len(block))

    async def _work(self, turns: Iterator[Answers]) -> None:
        for answers in turns:
            if self.stopped:
                return
            try:
                if not answers.skip:
                    await self._ask_one(answers)
            except OverBudget as error:
                self.stopped = str(error)
            self._done += 1

    async def _ask_one(self, answers: Answers) -> None:
        address = answers.question.call.target.address
        for pause in (*RETRY_SECONDS, None):
            try:
                got = await self._send(answers.question)
            except (httpx.HTTPError, OSError) as error:
                if not self._has_connected and isinstance(
                    error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError
                ):
                    raise Unavailable(f"{address} could not be reached: {error!s:.200}") from None
                got = _Failure(504, type(error).__name__)
            self._has_connected = True
            if isinstance(got, Reply):
                answers.replies.append(got)
                return
            if got.status == 401:
                raise BadInput(f"{address} refused the key, which --key-env names. It said: {got.message}")
            if got.status not in _RETRIED or pause is None:
                answers.skip = "no-answer" if got.status in (200, *_RETRIED) else "refused"
                answers.error = f"HTTP {got.status}: {got.message}"
                return
            await asyncio.sleep(max(pause, got.wait))

    async def _send(self, question: Question) -> Reply | _Failure:
        call, url = question.call, httpx.URL(question.url)
        key = self._destination.key_for(call.target.address)
        outgoing = Outgoing("POST", url.raw_path.decode(), _headers(call, key)).with_body(call.body)
        upstream = AsyncUpstream(
            partial(self._outbound.send, Origin(url.scheme, url.host, call.target.port or 443)), outgoing
        )
        bill, reply = Bill(self._budget, call), None
        status, error = None, None
        try:
            await bill.open(upstream)
            status, headers = await upstream.send()
            body = await read_to_end(upstream, MAX_BYTES) or b""
            body = body.replace(key.encode(), b"****") if key and len(key) >= _SHORTEST_KEY else body
            raw = Raw.of(call.api.name, dict(headers).get("content-type", "application/json"), body)
            if status == 200 and providers.is_finished(raw):
                reply = providers.with_raw(Reply(model=call.model, raw=raw))
        except Exception as failure:
            error = failure
            raise
        finally:
            if status == 200:
                self._on_paid(call, reply or Reply(model=call.model))
            close = partial(bill.close, reply, is_billed=budgets.is_billed(status, error))
            await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, close))
            await upstream.close()
        return reply or _Failure(status, secrets.mask(" ".join(raw.body[:2000].split()))[:300], _retry_after(headers))


def _headers(call: ModelRequest, key: str | None) -> Headers:
    made = {"host": call.target.address, "content-type": "application/json", "accept-encoding": "gzip, deflate"}
    made |= {"anthropic-version": "2023-06-01"} if call.api.name == "anthropic" else {}
    made |= {name: ",".join(values) for name, values in call.headers.items()}
    # A cacheapp server's proxy, or a gateway that caches, must not answer with what it has stored.
    is_ours = hosts.is_proxy_path(call.target.path)
    made |= {"cacheapp-mode": "refresh, no-store"} if is_ours else {"cache-control": "no-cache"}
    if key:
        place = "api-key" if call.target.address.endswith(".azure.com") else call.api.key_header
        made |= hosts.key_header(place, key)
    return list(made.items())


def _retry_after(headers: Headers) -> float:
    with suppress(ValueError, OverflowError):
        return min(int(float(dict(headers).get("retry-after", 0))), _LONGEST_WAIT)
    return 0
