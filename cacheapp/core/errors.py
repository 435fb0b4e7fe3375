"""The errors that cacheapp raises. Each carries the `code` that REST reports for it."""


class CacheappError(Exception):
    """A failure whose message names the thing, the cause and the way out."""

    code = "error"

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        if code:
            self.code = code


class BadInput(CacheappError, ValueError):
    """An argument, a path or a body cannot be used."""

    code = "invalid"


class NotStorable(BadInput):
    """The reply is one that is never stored: `failed`, `empty`, `truncated` or `broken-json`."""


class NotFound(CacheappError, LookupError):
    """There is no such cache, entry, token or batch."""

    code = "not-found"


class CacheMiss(NotFound):
    """The cache does not hold the reply."""

    code = "miss"


class AccessDenied(CacheappError):
    """The token is wrong, its role is too low, or the cache is not trusted."""

    code = "forbidden"


class Frozen(CacheappError):
    """The cache is frozen, so nothing in it may change."""

    code = "frozen"


class Pinned(CacheappError):
    """The removal would take a reply of a pinned run, and that has not been confirmed."""

    code = "pinned"
    warning: str | None = None
    """What the removal would take, if a confirmation lets it go on."""


class OverBudget(CacheappError):
    """A budget does not allow the call: it is used up, or the call's price is not known."""

    code = "budget"


class ReadOnly(CacheappError):
    """This kind of cache, such as another tool's or an archive, does not allow the operation."""

    code = "read-only"


class Unavailable(CacheappError):
    """The disk or the server failed. The call itself was sound and may work later."""

    code = "unavailable"


class Unusable(CacheappError):
    """A file holds no entry that we can read. `code` is the audit's finding for it."""

    code = "unreadable"


class Cancelled(CacheappError):
    """Someone asked for a job to stop. Its progress callback raises this."""

    code = "cancelled"


def is_fatal(error: CacheappError) -> bool:
    """Whether waiting cannot cure it: a wrong token, or an unknown cache."""
    return isinstance(error, NotFound) or (isinstance(error, AccessDenied) and error.code != "forbidden")
