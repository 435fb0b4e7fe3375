"""The few lines that end a run."""

import math
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from cacheapp.cli import terminal
from cacheapp.client.session import Session
from cacheapp.core.errors import CacheappError
from cacheapp.core.lookup import describe
from cacheapp.core.secrets import blank_command
from cacheapp.core.wording import counted, dollars
from cacheapp.gateway.budgets import LocalBudget
from cacheapp.gateway.forward.handler import Handler
from cacheapp.gateway.forward.listener import ForwardProxy
from cacheapp.runs.active import ActiveRun
from cacheapp.runs.explanation import NEW, Explanation, causes
from cacheapp.runs.record import MISS, NO_HASHES, UNCACHED, RunRecord, Totals
from cacheapp.runs.replies import replay_gaps
from cacheapp.stores.base import Store

_SECONDS = 2.0
_SHOWN_CAUSES, _SHOWN_HOSTS = 3, 10


def explain(session: Session, active: ActiveRun, record: RunRecord, *, completely: bool) -> list[Explanation]:
    """Explain the misses: all of them, or as many as take no noticeable time."""
    found: list[Explanation] = []
    session.requests.skip(call.key for call in record.calls if call.outcome == MISS and call.has_entry)
    try:
        if completely:
            session.requests.read_in_parallel(terminal.plain_progress("cacheapp: Reading requests"))
        found = session.explain_within(math.inf if completely else _SECONDS, active, record)
    except CacheappError as error:
        terminal.note(f"cacheapp: The misses cannot all be explained. {error}")
    return found


def lines(
    reference: str,
    store: Store,
    active: ActiveRun,
    record: RunRecord,
    explanations: Sequence[Explanation],
    proxy: ForwardProxy,
    handler: Handler,
) -> Iterator[str]:
    totals, cache = record.header.totals, shlex.quote(reference)
    new = sum(call.outcome == MISS and call.has_entry for call in record.calls)
    if totals.calls:
        is_all = not (active.hosts.may_have_cost or proxy.tunnelled or active.lost_hooks)
        yield f"{_counts(totals, new)}. {money(totals, is_all=is_all)}"
    elif not active.replay:
        yield _no_calls(active, record)
    for outcome, words in ((UNCACHED, "could not be cached"), (MISS, "not stored")):
        reasons = Counter(call.reason for call in record.calls if call.outcome == outcome)
        for reason, count in reasons.most_common():
            if reason not in (None, "offline", "budget"):
                failed = (call for call in record.calls if call.reason == reason == "error-status")
                statuses = sorted({str(call.status) for call in failed if call.status})
                told = f"error-status: HTTP {', '.join(statuses)}" if statuses else describe(reason or "")
                yield f"{counted(count, 'call')} {words} ({told})."
    yield from _budget(handler.budget, active, proxy) if handler.budget else ()
    yield from (f"{message}." for message, _ in handler.failures.most_common(_SHOWN_CAUSES))
    yield from _other_requests(active, record, proxy)
    if replay := active.replay:
        yield from replay.differences()
        if not replay.record.has_hashes:
            yield NO_HASHES
        elif not (totals.misses or replay.differences() or replay.record.header.totals.uncached):
            yield f"Replayed exactly what the run {replay.record.header.label} got."
            if replay.has_concurrent_repeats:
                yield "Identical requests ran at once. Their replies swap if the program starts them in another order."
        yield from replay_gaps(replay.record) if totals.misses or replay.record.header.totals.uncached else ()
    yield from _causes(record, explanations, f"cacheapp why {cache}" if active.is_recorded else "--report FILE")
    if totals.calls:
        unused = blank_command(sorted(active.rules.unused))
        yield from (f"No call matched {rule}, which you gave as a rule." for rule in unused)
    if new and active.keep_prompts:
        yield "Requests are kept with the replies, without credentials. --no-prompts keeps none."
    elif new and not store.takes_prompts:
        yield f"Requests are not kept, because {store.name} is set to keep no prompts. Its Manage page changes that."
    if totals.calls:
        server, _, name = store.location.rpartition("/")
        yield f"To browse: {f'{server}/caches/{name}/runs' if store.rest else f'cacheapp serve {cache}'}"


def money(totals: Totals, *, is_all: bool = True) -> str:
    """Without `is_all`, the program may also have made calls that the run could not see."""
    spent, saved = totals.spent, totals.saved
    if not (spent or saved) and totals.unpriced:
        return "Their price is not known."
    rest = f", without {counted(totals.unpriced, 'call')} of unknown price" if totals.unpriced else ""
    if is_all and (spent or not totals.uncached):
        return f"Spent {dollars(spent)}, saved {dollars(saved)}{rest}."
    known = f"Spent at least {dollars(spent)}, saved" if spent else "Saved"
    return f"{known} {dollars(saved)}{rest}. What was not cached may have cost more."


def _budget(budget: LocalBudget, active: ActiveRun, proxy: ForwardProxy) -> Iterator[str]:
    for message, count in budget.refusals.most_common(_SHOWN_CAUSES):
        yield f"Refused {counted(count, 'call')}. {message}"
    if budget.refusals:
        yield "The run is not complete. The replies that it got are stored, so the next run pays only for the rest."
    if budget.limits_dollars and budget.estimated:
        yield budget.describe()
    if unseen := {*active.hosts.may_have_cost, *proxy.tunnelled}:
        yield f"The budget does not cover what was sent to {_named(unseen)}."


def _counts(totals: Totals, new: int) -> str:
    parts = [counted(totals.hits, "hit"), counted(new, "new reply", "new replies")]
    other = "other " * bool(new)
    parts += [counted(totals.misses - new, f"{other}miss", f"{other}misses")] * (totals.misses > new)
    parts += [f"{totals.uncached:,} uncached"] * bool(totals.uncached)
    return f"{counted(totals.calls, 'call')}: {', '.join(parts)}"


def _no_calls(active: ActiveRun, record: RunRecord) -> str:
    header = record.header
    if header.totals.kept or active.hosts.reached or active.hosts.refused or active.lost_hooks:
        return "No model call was cached."
    if header.exit_status:
        return f"The command ended with exit status {header.exit_status} before it made a model call."
    return (
        "No model call was seen. The program may have answered from its own cache, or its client may ignore "
        "HTTPS_PROXY and HTTP_PROXY, as Java does."
    )


def _named(addresses: Iterable[str]) -> str:
    names = sorted(addresses)
    more = f" and {len(names) - _SHOWN_HOSTS:,} more, as in --report" * (len(names) > _SHOWN_HOSTS)
    return ", ".join(names[:_SHOWN_HOSTS]) + more


def _other_requests(active: ActiveRun, record: RunRecord, proxy: ForwardProxy) -> Iterator[str]:
    hosts = active.hosts
    if kept := record.header.totals.kept:
        yield f"Kept with the calls: {counted(kept, 'request')} for uploads, jobs, lists or redirects."
    if hosts.reached:
        yield f"The program reached {_named(hosts.reached)}. That was not cached, and a rerun does it again."
    if hosts.may_have_cost:
        yield f"What it sent to {_named(hosts.may_have_cost)} may have been model calls on a route that is not cached."
    if proxy.tunnelled:
        yield f"The run did not see into {_named(proxy.tunnelled)}. If a model is served there, name it with --host."
    if hosts.refused:
        yield f"Refused, since the run is offline: {_named(hosts.refused)}. --pass HOST lets a host through."
    if active.header.flags.offline and (
        missed := {call.host for call in record.calls if call.outcome == MISS and call.host} - active.precedents.hosts()
    ):
        yield f"No recorded run called {_named(missed)}. If curl or R calls it over HTTPS, record with --host."
    if count := active.notes["request-too-large"]:
        yield f"{counted(count, 'request')} too large to keep. The replies are stored."
    if distrusted := _named(+proxy.distrusted):
        yield (
            f"The program broke off its handshake with {distrusted}. It may trust only the system's roots, or its own. "
            "To cache its calls, have it use $CACHEAPP_RUN_URL/HOST in place of https://HOST. "
            "--pass HOST leaves a host alone."
        )


def _causes(record: RunRecord, explanations: Sequence[Explanation], more: str) -> Iterator[str]:
    header = record.header
    # In a first run every request is new, which is no news.
    found = [each for each in causes(explanations) if header.flags.offline or each.first.reason != NEW]
    yield from (each.describe() for each in found[:_SHOWN_CAUSES])
    if any(each.first.flag for each in found) and more.startswith("cacheapp why"):
        yield f"`{more} --save` finds such rules, checks them, and keeps them for later runs."
    if len(found) > _SHOWN_CAUSES or len(explanations) < header.totals.misses:
        yield f"`{more}` explains every miss."
