"""Where a stranger's request is sent, and with which key. The cache never chooses where a key goes."""

import re
from dataclasses import dataclass
from urllib.parse import quote, urlencode, urlsplit

from cacheapp.core.errors import BadInput
from cacheapp.providers import hosts, routes
from cacheapp.providers.hosts import KEY_VARIABLES
from cacheapp.providers.requests import ModelRequest

_VERSION = re.compile(r"/v\d\w*$").search
_PASSED_PARAMETERS = ("api-version", "alt")


@dataclass(frozen=True, slots=True)
class Destination:
    """With no `base_url`, each request goes to its own provider, if that is a well-known one."""

    base_url: str | None = None
    key_env: str | None = None
    takes_usual_keys: bool = True
    """Whether a well-known provider gets the key in its usual variable. A server sends only an upstream's own."""

    def __post_init__(self) -> None:
        hosts.check_key_variable(self.key_env)
        if self.key_env and not self.base_url and not any(self.key_env in each for each in KEY_VARIABLES.values()):
            raise BadInput(f"{self.key_env} is no well-known provider's variable. Say where it goes with --base-url.")
        if self.key_env:
            self.key_for("")

    def why_not(self, call: ModelRequest) -> str | None:
        """The reason to skip a request, if this destination cannot answer it."""
        host = call.target.address
        if self.base_url:
            ours = urlsplit(self.base_url).netloc
            return "other-provider" if host in KEY_VARIABLES and ours in KEY_VARIABLES and host != ours else None
        if host not in KEY_VARIABLES or call.target.scheme != "https":
            return "unknown-host"
        if self.key_env and self.key_env not in KEY_VARIABLES[host]:
            return "other-provider"
        return None if self.key_for(host) else "no-key"

    def url_for(self, call: ModelRequest) -> str | None:
        """None unless what it takes from the stored path is a model route and nothing more."""
        base, path = urlsplit(self.base_url or f"https://{call.target.address}"), call.target.path
        ending = re.search(rf"/(?:{call.api.path})(?=/?\Z)", path)
        if not (ending and routes.is_only_a_model_route(ending[0])):
            return None
        if (prefix := base.path.rstrip("/")) or not routes.is_only_a_model_route(path):
            path = _joined(prefix, ending[0], is_gemini=call.api.name.startswith("gemini"))
        query = urlencode([pair for pair in call.target.query if pair[0] in _PASSED_PARAMETERS], errors="replace")
        return f"{base.scheme}://{base.netloc}{quote(path, '/:@%', errors='replace')}{'?' * bool(query)}{query}"

    def key_for(self, address: str) -> str | None:
        """The key for a host that `url_for` gave. A host that is not well known gets only the one that was named."""
        is_secure = not self.base_url or self.base_url.startswith("https:")
        usual = KEY_VARIABLES.get(address, ()) if is_secure and self.takes_usual_keys else ()
        key = next(filter(None, map(hosts.key_in, [self.key_env] if self.key_env else usual)), None)
        if self.key_env and not key:
            raise BadInput(f"There is no usable key in {self.key_env}.")
        return key


def _joined(prefix: str, ending: str, *, is_gemini: bool) -> str:
    """SDKs differ on whether a base URL ends in its version, so either form is taken."""
    if (first := "/" + ending.split("/")[1]) in ("/v1", "/api"):
        return prefix.removesuffix(first) + ending
    if is_gemini and not (_VERSION(prefix) or "/publishers/" in prefix):
        return f"{prefix}/v1beta{ending}"
    return (prefix or "/v1") + ending
