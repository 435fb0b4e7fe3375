"""An exact replay: a program is served the replies of one recorded run, and nothing else."""

from collections import Counter, defaultdict
from dataclasses import replace

from cacheapp.core.errors import BadInput
from cacheapp.core.lookup import OnDamage
from cacheapp.core.reply import Entry
from cacheapp.core.wording import counted
from cacheapp.providers import requests
from cacheapp.providers.requests import ModelRequest
from cacheapp.runs.flags import RunFlags
from cacheapp.runs.record import COMPANION, HIT, MISS, RunCall, RunRecord
from cacheapp.runs.replies import reply_of, require_replies, unanswered
from cacheapp.stores.base import Capabilities, Store
from cacheapp.system.network import is_loopback


class Replay(Store):
    """Stands in for the cache in the look-ups of a run."""

    can = Capabilities(look_up=True)
    refusal = "being replayed"

    def __init__(self, store: Store, record: RunRecord) -> None:
        """Raises `BadInput` if the cache lacks any of the run's replies."""
        super().__init__(store.location)
        if record.header.state == "running" and record.header.source != "proxy":
            raise BadInput(f"The run {record.header.label} is still going. Replay it when it has ended.", "changed")
        self.record, self.is_on_disk, self._store = record, store.is_on_disk, store
        self._calls: dict[str, list[RunCall]] = defaultdict(list)
        for call in require_replies(store, record).calls:
            self._calls[call.key].append(call)
        self._served, self._missed = Counter[str](), 0
        self._hosts = {call.host for call in record.calls if call.host}
        self._local = [each for each in map(requests.target_at, self._hosts) if is_loopback(each.host or "")]

    @property
    def flags(self) -> RunFlags:
        """Those that give the program's calls the keys that the run gave them."""
        # A record may be a stranger's, so it does not choose which hosts an offline run reaches.
        recorded = replace(self.record.header.flags, passed=[], continues=None)
        return replace(recorded, offline=True, refresh=False, replay=self.record.header.id)

    @property
    def has_concurrent_repeats(self) -> bool:
        """Whether identical requests were in flight at once. Which caller gets which reply then rests on its name."""
        last_end: dict[str, float] = {}
        for call in self.record.model_calls:
            if call.draw and call.time < last_end.get(call.group, 0):
                return True
            last_end[call.group] = max(call.ended, last_end.get(call.group, 0))
        return False

    def lookup(
        self,
        key: str,
        legacy_key: str | None = None,
        *,
        expect_json: bool = False,
        as_seen: bool = False,
        on_damage: OnDamage | None = None,
    ) -> Entry | None:
        """A run that asked under one key twice may have got two replies, which come again in their order."""
        name = key if key in self._calls else legacy_key or key
        calls = self._calls.get(name)
        held = calls and reply_of(self._store, calls[min(self._served[name], len(calls) - 1)])
        return held.entry if held else None

    def as_recorded(self, call: ModelRequest) -> ModelRequest:
        """The call at the run's address, if both went to this machine. A local server's port is often not the same."""
        if call.target.address in self._hosts or len(self._local) != 1 or not is_loopback(call.target.host or ""):
            return call
        return call.rekeyed(target=replace(call.target, host=self._local[0].host, port=self._local[0].port))

    def count(self, call: RunCall) -> None:
        self._served[call.key] += call.outcome == HIT
        self._missed += call.outcome == MISS

    def differences(self) -> list[str]:
        """How the calls that were served differ from the run's. A call that missed is not among these."""
        made = Counter(call.key for calls in self._calls.values() for call in calls if call.outcome != COMPANION)
        # A call that got no reply cannot be replayed, so a program that is the same misses it.
        unasked = max(0, len(unanswered(self.record)) - self._missed)
        less, more, label = (
            (made - self._served).total() + unasked,
            (self._served - made).total(),
            self.record.header.label,
        )
        told = [f"The program did not ask for {counted(less, 'call')} that the run {label} made."] * bool(less)
        return told + [f"The program repeated {counted(more, 'call')} more often than the run {label}."] * bool(more)
