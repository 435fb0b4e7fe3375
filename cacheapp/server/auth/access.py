"""Who is asking, and what their role and list of caches allow."""

import getpass
from contextlib import suppress
from dataclasses import dataclass

from cacheapp.core.errors import AccessDenied

READ, WRITE, ADMIN = ROLES = ("read", "write", "admin")
OWNER = "owner"
"""Not a role of its own: an admin with no list of caches."""


@dataclass(frozen=True, slots=True)
class Actor:
    name: str
    role: str
    cache_ids: frozenset[int] | None = None
    digest: str = ""
    has_budget: bool = False

    def may(self, need: str) -> bool:
        if need == OWNER:
            return self.role == ADMIN and self.cache_ids is None
        return ROLES.index(self.role) >= ROLES.index(need)

    def require(self, need: str) -> None:
        if not self.may(need):
            wanted = "an admin token with no list of caches" if need == OWNER else f"the {need} role"
            held = f"the {self.role} role" + (" for some caches" if self.cache_ids is not None else "")
            raise AccessDenied(f"This needs {wanted}, and the token {self.name} has {held}.")

    def sees(self, cache_id: int) -> bool:
        return self.cache_ids is None or cache_id in self.cache_ids

    @property
    def can_write(self) -> bool:
        return self.may(WRITE)

    @property
    def is_admin(self) -> bool:
        return self.may(ADMIN)

    @property
    def is_owner(self) -> bool:
        return self.may(OWNER)


def command_line() -> Actor:
    """Whoever can open the data directory can do anything."""
    with suppress(KeyError, OSError):
        return Actor(f"{getpass.getuser()} (command line)", ADMIN)
    return Actor("command line", ADMIN)
