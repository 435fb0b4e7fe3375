"""An exchange within a run, which also takes up jobs, and makes again what was served from the cache."""

from functools import partial

from cacheapp import providers
from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node
from cacheapp.gateway import intake, stand_ins
from cacheapp.gateway.claims import NO_CLAIM, Claim
from cacheapp.gateway.exchange import Piece, UpstreamExchange
from cacheapp.gateway.lookup import CacheLookup
from cacheapp.gateway.messages import Head
from cacheapp.gateway.upstream import UpstreamCall
from cacheapp.providers import companions, requests
from cacheapp.providers.base import Role


class RunExchange(UpstreamExchange):
    _reads_past_finish = True

    def __init__(self, lookup: CacheLookup, upstream: UpstreamCall, claim: Claim) -> None:
        super().__init__(lookup, upstream, claim)
        assert lookup.request.run is not None
        assert lookup.request.call is not None
        self._run, self._call, self._asked = lookup.request.run, lookup.request.call, upstream.outgoing
        self._stand_ins = stand_ins.of(self._run)
        self._is_noted = False

    async def advance(self) -> list[Piece]:
        pieces = await super().advance()
        if (entry := self.lookup.held) and not self._is_noted:
            self._is_noted = True
            if not self.request.offline:
                self._stand_ins.note(self._call, self._asked, entry, hit=self.lookup.was_hit)
            if self._call.role is Role.JOB:
                self._run.jobs[self._state_path()] = self.lookup.give_back
                if self._bill and not self.lookup.was_hit:
                    self._run.job_charges[self._state_path()] = self._bill.correct
            elif correct := self._run.job_charges.pop(self._call.target.path, None):
                await self.upstream.run_blocking(partial(correct, entry.reply))
        if self._call.role is Role.RESULT and _has_failed(pieces):
            # A program that submits the job again then replaces the one that failed.
            self._run.jobs.pop(self._call.target.path, lambda: None)()
        return pieces

    async def _look_up(self) -> list[Piece] | None:
        pieces, entry = await super()._look_up(), self.lookup.held
        if not (pieces and entry and entry.reply.raw and self._call.role is Role.JOB):
            return pieces
        if not companions.is_running(providers.plain_body(entry.reply.raw)):
            return pieces
        state = await self._last_state()
        if not _has_failed(state):
            return state if state and isinstance(state[0], Head) and state[0].status == 200 else pieces
        self.lookup.start_over()
        self.start_over()
        return None

    async def _forward(self) -> list[Piece]:
        try:
            self.upstream.outgoing = await self._stand_ins.with_live_ids(self.upstream, self._call)
        except stand_ins.NotMade as refusal:
            self._decline("error-status")
            return self._answer(refusal.answer)
        return await super()._forward()

    def _state_path(self) -> str:
        job = self.lookup.held.reply.response_id if self.lookup.held else None
        return companions.state_path(self._call.target.path, job or "")

    async def _last_state(self) -> list[Piece]:
        """The state of the job that the cache holds, so that the program need not wait for one that has ended."""
        query, where = self._asked.target.partition("?")[2], self._call.target
        asking = self._asked.beside("GET", self._state_path() + "?" * bool(query) + query)
        headers = {name.lower(): value for name, value in asking.headers}
        target = requests.target(f"{where.scheme}://{where.address}{asking.target}")
        request = intake.recognise("GET", target, headers, b"", self._run)
        if not request.call:
            return []
        lookup = CacheLookup(
            request.under(True, self.request.write, self.request.offline, self._run), self.lookup.store
        )
        exchange = UpstreamExchange(lookup, self.upstream.beside(asking), NO_CLAIM)
        if self.request.offline and not (await self.upstream.run_blocking(lookup.peek)).entry:
            return []
        try:
            pieces = await exchange.advance()
        except Exception:  # Each HTTP library has errors of its own. The program meets this one when it asks.
            pieces = []
        await exchange.upstream.close()
        if lookup.held:
            await self.upstream.run_blocking(partial(lookup.end, delivered=True))
        return pieces if pieces[-1:] == [None] else []


def _has_failed(pieces: list[Piece]) -> bool:
    """Whether an answer says that a job has failed, or that the provider does not know it."""
    match pieces:
        case [Head(status=404), *_]:
            return True
        case [Head(status=200, cache_status=status), bytes(body), None] if (
            "stored" not in status and "hit" not in status
        ):
            try:
                return companions.has_failed(Node(jsontext.parse(body)))
            except BadInput:
                return False
    return False
