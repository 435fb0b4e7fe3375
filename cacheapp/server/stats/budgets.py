"""Charges a token for what it costs the server's keys, and keeps that within its monthly budget.

Reservations and charges are in the database, so all workers and nodes share one budget.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from django.db import DatabaseError, connection
from django.db.models import F, Q, QuerySet, Sum

from cacheapp.core.errors import OverBudget
from cacheapp.core.wording import price
from cacheapp.gateway.budgets import Budget, Excess
from cacheapp.providers.prices import OwnPrice
from cacheapp.server import database, own_prices
from cacheapp.server.auth.access import Actor
from cacheapp.server.models import MonthlyCharge, Reservation, Token
from cacheapp.server.query_memo import QueryMemo
from cacheapp.system import processes

T = TypeVar("T")
_NO_RESERVATION = 0
_LONGEST_CALL_SECONDS = 60 * 60
_FULL_SECONDS = 0.02
logger = logging.getLogger(__name__)
# One thread makes all of a worker's queries, so that a flood of calls takes one connection.
_queries = ThreadPoolExecutor(1, "budgets")
_prices = QueryMemo(lambda _: own_prices.listed())
# By token, until when its calls wait without asking the database again.
_full_until: dict[str, float] = {}
_excesses: defaultdict[str, Excess] = defaultdict(dict)


@dataclass(frozen=True)
class TokenBudget(Budget):
    """A token with no budget reserves nothing, and is only charged."""

    actor: Actor

    @property
    def limits_dollars(self) -> bool:
        return self.actor.has_budget

    def own_prices(self) -> Mapping[str, OwnPrice]:
        with suppress(DatabaseError):
            return _prices.get("") or {}
        return {}

    def excess(self) -> Excess:
        return _excesses[self.actor.digest]

    def reserve(self, estimate: float) -> int | None:
        if not self.actor.has_budget:
            return _NO_RESERVATION
        if time.monotonic() < _full_until.get(self.actor.digest, 0):
            return None
        try:
            return _queries.submit(_query, lambda: self._reserve(estimate)).result()
        except DatabaseError:
            raise OverBudget(
                "The server's database does not answer, so the token's budget cannot be checked."
            ) from None

    def settle(self, reservation: int, cost: float, *, is_estimate: bool) -> None:
        """A charge that cannot be saved leaves its reservation, which is charged in the end."""

        def save() -> None:
            is_open = reservation == _NO_RESERVATION or Reservation.objects.filter(pk=reservation).delete()[0]
            if is_open and (cost or is_estimate):
                _charge(Token.objects.get(digest=self.actor.digest), cost, is_estimate)
            _full_until.pop(self.actor.digest, None)

        _queries.submit(_query, save).add_done_callback(_log_failure)

    def _reserve(self, estimate: float) -> int | None:
        token = Token.objects.get(digest=self.actor.digest)
        if token.budget is None:
            return _NO_RESERVATION
        _charge_abandoned(token.reservations.all())
        if (spent := _spent(token)) < token.budget <= spent + _reserved(token):
            _full_until[token.digest] = time.monotonic() + _FULL_SECONDS
            return None
        if spent >= token.budget:
            raise OverBudget(
                f"The token {token.shown_name} has used its budget of {price(token.budget)} for {_month()}. "
                "Cached replies are still served. An admin can raise the budget."
            )
        return token.reservations.create(dollars=estimate, process=processes.own_name(), made=time.time()).pk


def this_month() -> Mapping[int, MonthlyCharge]:
    """By a token's id. One with no charge gets a blank one."""
    if Reservation.objects.exists():
        with database.write_transaction():
            _charge_abandoned(Reservation.objects.all())
    return defaultdict(MonthlyCharge, {each.token_id: each for each in MonthlyCharge.objects.filter(month=_month())})


def _query(work: Callable[[], T]) -> T:
    try:
        with database.write_transaction():
            return work()
    except DatabaseError:
        connection.close()
        raise
    finally:
        database.release_connection()


def _log_failure(saving: Future[None]) -> None:
    if error := saving.exception():
        logger.warning("A call's cost was not saved: %s", error)


def _spent(token: Token) -> float:
    return float(token.charges.filter(month=_month()).aggregate(total=Sum("dollars", default=0.0))["total"])


def _reserved(token: Token) -> float:
    return float(token.reservations.aggregate(total=Sum("dollars", default=0.0))["total"])


def _charge_abandoned(reservations: QuerySet[Reservation]) -> None:
    """Charge the estimates of calls whose worker was killed. The provider has probably billed them."""
    ended = set(filter(processes.has_ended, reservations.values_list("process", flat=True).distinct()))
    for each in reservations.filter(Q(process__in=ended) | Q(made__lt=time.time() - _LONGEST_CALL_SECONDS)):
        _charge(each.token, each.dollars, is_estimate=True, when=each.made)
        each.delete()


def _charge(token: Token, dollars: float, is_estimate: bool, when: float | None = None) -> None:
    row = token.charges.get_or_create(month=_month(when))[0]
    token.charges.filter(pk=row.pk).update(dollars=F("dollars") + dollars, estimated=F("estimated") + int(is_estimate))


def _month(when: float | None = None) -> str:
    return time.strftime("%Y-%m", time.gmtime(when))
