"""The handle on a cache of another cacheapp server, which does the work."""

from typing import Any
from urllib.parse import quote

from cacheapp.core import jsontypes
from cacheapp.core.errors import ReadOnly
from cacheapp.core.jsontext import Node
from cacheapp.core.progress import Progress, no_progress
from cacheapp.providers.spending import Spend
from cacheapp.runs.explanation import Explanation
from cacheapp.runs.record import RunHeader, RunRecord
from cacheapp.server.caches.handle import CacheFacts, CacheHandle
from cacheapp.stores.base import RestClient, Store
from cacheapp.stores.retention import PrunePlan, PruneRule
from cacheapp.stores.trash import Restored


class RemoteHandle(CacheHandle):
    def __init__(self, store: Store, server: RestClient) -> None:
        super().__init__(store)
        self._ask = server.ask

    def describe(self) -> CacheFacts:
        return jsontypes.load(CacheFacts, self._ask("GET", ""))

    def spending(self) -> list[Spend]:
        return [jsontypes.load(Spend, each) for each in self._ask("GET", "/spend")["items"]]

    def explain(self, record: RunRecord, progress: Progress = no_progress) -> list[Explanation]:
        told = Node(self._ask("GET", f"/runs/{record.header.id}/why"))
        return [jsontypes.load(Explanation, each.value) for each in told["explanations"]]

    def delete_run(self, header: RunHeader) -> int:
        return int(self._ask("DELETE", f"/runs/{header.id}", slow=True)["versions"])

    def pin(self, reference: str) -> None:
        self._ask("PUT", f"/runs/{self.runs.find_complete(reference).id}/pin")

    def unpin(self, reference: str) -> None:
        for run_id in [pin.id for pin in self.pinned() if reference in pin] or [quote(reference, safe="")]:
            self._ask("DELETE", f"/runs/{run_id}/pin")

    def plan_prune(self, rule: PruneRule, padding: float = 0) -> PrunePlan:
        """Only the server knows when each entry was last used, and which runs are going."""
        raise ReadOnly(
            f"{self.name} is on a server. Prune it there, or give it a standing limit with `cacheapp limit`."
        )

    def restore(self, batch: str | None = None, progress: Progress = no_progress, *, replace: bool = False) -> Restored:
        done = self._ask("POST", "/restore", {"batch": batch, "replace": replace}, slow=True)
        return Restored(done["restored"], [], done["skipped"], done.get("lifted", 0))

    def limit(self) -> dict[str, Any]:
        return self._ask("GET", "/limit")

    def preview_limit(self, rule: PruneRule) -> dict[str, Any]:
        return dict(self._ask("PUT", "/limit", rule.as_typed() | {"dry_run": True}, slow=True)["preview"])

    def set_limit(self, rule: PruneRule | None) -> None:
        self._ask("PUT" if rule else "DELETE", "/limit", rule and rule.as_typed(), slow=True)

    def freeze(self, progress: Progress = no_progress) -> str:
        return str(self._ask("PATCH", "", {"frozen": True}, slow=True)["digest"])

    def unfreeze(self) -> None:
        self._ask("PATCH", "", {"frozen": False})
