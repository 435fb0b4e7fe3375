"""Keeps model calls within a budget, also with many in flight.

A call reserves a high estimate of its cost, and is charged its real cost when it ends. It starts only while
the charges and the other calls' reservations are under the limit, and waits if only reservations are in its way.
So a limit is passed by at most one call, unless calls in flight cost more than their estimates.
"""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping

from cacheapp.core.errors import OverBudget
from cacheapp.core.reply import Reply, Usage
from cacheapp.core.wording import counted, dollars, price
from cacheapp.gateway.upstream import UpstreamCall
from cacheapp.providers import estimates, prices
from cacheapp.providers.base import Role
from cacheapp.providers.prices import OwnPrice
from cacheapp.providers.requests import ModelRequest

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.3
_MOST_MODELS = 1_000
Excess = dict[tuple[str, str | None], float]
"""By host and model, how many dollars a recent call cost beyond its estimate. Later calls reserve so much more."""


def is_billed(status: int | None, error: BaseException | None) -> bool:
    """Whether a provider may bill a call. Before its answer begins, it may if we left or our patience ran out."""
    if status is not None:
        return status < 300
    return not isinstance(error, Exception) or type(error).__name__ == "ReadTimeout"


class Budget(ABC):
    """Its methods may block, and are called from any thread."""

    @property
    @abstractmethod
    def limits_dollars(self) -> bool:
        """Whether a call needs a known price."""

    @abstractmethod
    def own_prices(self) -> Mapping[str, OwnPrice]: ...

    @abstractmethod
    def excess(self) -> Excess: ...

    @abstractmethod
    def reserve(self, estimate: float) -> int | None:
        """Returns the reservation's number, or None if the call must wait. Raises `OverBudget`."""

    @abstractmethod
    def settle(self, reservation: int, cost: float, *, is_estimate: bool) -> None:
        """Replace a reservation with a charge."""

    def correct(self, more: float) -> None:  # noqa: B027
        """A job that was charged its estimate has cost so much more, or less. Only a run follows its jobs."""

    def note_refusal(self, error: OverBudget) -> None:  # noqa: B027
        """Told of each call that was refused."""


class LocalBudget(Budget):
    """The limits of one command, kept in memory. Every call that is sent counts toward `max_calls`."""

    def __init__(self, max_spend: float | None, max_calls: int | None, own: Mapping[str, OwnPrice]) -> None:
        self.max_spend, self._max_calls, self._own = max_spend, max_calls, own
        self.spent, self.calls, self.estimated = 0.0, 0, 0
        self.refusals: Counter[str] = Counter()
        self._reserved: dict[int, float] = {}
        self._excess: Excess = {}
        self._lock = threading.Lock()

    @property
    def limits_dollars(self) -> bool:
        return self.max_spend is not None

    def own_prices(self) -> Mapping[str, OwnPrice]:
        return self._own

    def excess(self) -> Excess:
        return self._excess

    def reserve(self, estimate: float) -> int | None:
        with self._lock:
            if self._max_calls is not None and self.calls >= self._max_calls:
                raise OverBudget(f"--max-calls allows {counted(self._max_calls, 'new call')}, and no more.")
            if self.max_spend is not None and self.spent >= self.max_spend:
                raise OverBudget(f"--max-spend allows {price(self.max_spend)}, and that has been spent.")
            if self.max_spend is not None and self.spent + sum(self._reserved.values()) >= self.max_spend:
                return None
            self.calls += 1
            self._reserved[self.calls] = estimate
            return self.calls

    def settle(self, reservation: int, cost: float, *, is_estimate: bool) -> None:
        with self._lock:
            del self._reserved[reservation]
            self.spent += cost
            self.estimated += is_estimate

    def correct(self, more: float) -> None:
        with self._lock:
            self.spent += more
            self.estimated -= 1

    def note_refusal(self, error: OverBudget) -> None:
        with self._lock:
            self.refusals[str(error)] += 1

    def describe(self) -> str:
        estimated = f" For {counted(self.estimated, 'call')} that gave no token counts, that is an estimate."
        return f"{dollars(self.spent)} counted toward --max-spend.{estimated * bool(self.estimated)}"


class Bill:
    """One call's share of a budget. After `open`, `close` must be called."""

    def __init__(self, budget: Budget, call: ModelRequest | None) -> None:
        self._budget, self._call = budget, call
        self._estimate: float | None = None
        self._reservation: int | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    async def open(self, upstream: UpstreamCall) -> None:
        """Wait until the budget has room. Raises `OverBudget`."""
        pause = _FIRST_PAUSE
        try:
            while not await upstream.run_blocking(self._reserve):
                await upstream.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
        except OverBudget as error:
            self._budget.note_refusal(error)
            raise

    def close(self, reply: Reply | None, *, is_billed: bool) -> None:
        """Charge the call. One that the provider may bill, and that gave no whole reply, is charged its estimate."""
        with self._lock:
            reservation, self._reservation, self._is_closed = self._reservation, None, True
        if reservation is None:
            return
        call, cost, is_estimate = self._call, 0.0, False
        if is_billed and call and not estimates.is_free(call):
            whole = reply if reply and call.role is Role.CALL and (reply.finish_reason or reply.ok) else None
            known = self._cost(estimates.likely(call, whole) if whole else estimates.at_most(call))
            cost, is_estimate = known or 0, known is None or not whole or whole.usage.total is None
            self._note_excess(call, cost)
        self._budget.settle(reservation, cost, is_estimate=is_estimate)

    def correct(self, result: Reply) -> None:
        """Charge a background job its real cost, once its result has come."""
        if self._call and self._estimate and result.usage.total and (cost := self._cost(result.usage)) is not None:
            self._note_excess(self._call, cost)
            self._budget.correct(cost - self._estimate)

    def _note_excess(self, call: ModelRequest, cost: float) -> None:
        excess, model = self._budget.excess(), (call.target.address, call.model)
        if self._estimate and (model in excess or len(excess) < _MOST_MODELS):
            excess[model] = max(cost - self._estimate, excess.get(model, 0) / 2)

    def _reserve(self) -> bool:
        """This runs on a thread, and may go on after its caller has left."""
        with self._lock:
            if not self._is_closed:
                self._estimate = self._first_estimate() if self._estimate is None else self._estimate
                more = self._budget.excess().get((call.target.address, call.model), 0) if (call := self._call) else 0
                self._reservation = self._budget.reserve(self._estimate + more)
            return self._is_closed or self._reservation is not None

    def _first_estimate(self) -> float:
        call = self._call
        if not self._budget.limits_dollars or (call and estimates.is_free(call)):
            return 0
        if not (call and call.model):
            raise OverBudget(
                "What a batch or a request with no model costs is not known ahead, so a budget refuses it."
            )
        if (cost := self._cost(estimates.at_most(call))) is None:
            raise OverBudget(
                f"The price of {call.model:.80} at {call.target.address} is not known, so a budget refuses it. "
                "Set one with `cacheapp price MODEL --input DOLLARS --output DOLLARS`."
            )
        return cost

    def _cost(self, usage: Usage) -> float | None:
        assert self._call is not None
        cost = prices.cost(self._call.target.address, self._call.model or "", usage, self._budget.own_prices())
        return None if cost is None else float(cost)
