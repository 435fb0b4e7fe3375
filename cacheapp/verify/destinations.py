"""Where a stranger's request is sent, and with which key. The cache never chooses where a key goes."""

import os
import re
from dataclasses import dataclass
from urllib.parse import quote, urlencode, urlsplit

from cacheapp.core.errors import BadInput
from cacheapp.providers import hosts, routes
from cacheapp.providers.requests import ModelRequest

# Anyone can get a host under Azure's or another wildcard, so those need a base URL.
_KEY_VARIABLES = {
    "api.openai.com": ("OPENAI_API_KEY",),
    "api.anthropic.com": ("ANTHROPIC_API_KEY",),
    "generativelanguage.googleapis.com": ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    "api.mistral.ai": ("MISTRAL_API_KEY",),
    "api.groq.com": ("GROQ_API_KEY",),
    "api.x.ai": ("XAI_API_KEY",),
    "api.deepseek.com": ("DEEPSEEK_API_KEY",),
    "api.together.xyz": ("TOGETHER_API_KEY",),
    "api.together.ai": ("TOGETHER_API_KEY",),
    "api.cerebras.ai": ("CEREBRAS_API_KEY",),
    "api.deepinfra.com": ("DEEPINFRA_API_KEY",),
    "api.voyageai.com": ("VOYAGE_API_KEY",),
    "openrouter.ai": ("OPENROUTER_API_KEY",),
    "router.huggingface.co": ("HF_TOKEN",),
    "ollama.com": ("OLLAMA_API_KEY",),
}
_VERSION = re.compile(r"/v\d\w*$").search
_PASSED_PARAMETERS = ("api-version", "alt")


@dataclass(frozen=True, slots=True)
class Destination:
    """With no `base_url`, each request goes to its own provider, if that is a well-known one."""

    base_url: str | None = None
    key_env: str | None = None

    def __post_init__(self) -> None:
        hosts.check_key_variable(self.key_env)
        if self.key_env and not self.base_url and not any(self.key_env in each for each in _KEY_VARIABLES.values()):
            raise BadInput(f"{self.key_env} is no well-known provider's variable. Say where it goes with --base-url.")
        if self.key_env:
            self.key_for("")

    def why_not(self, call: ModelRequest) -> str | None:
        """The reason to skip a request, if this destination cannot answer it."""
        host = call.target.address
        if self.base_url:
            ours = urlsplit(self.base_url).netloc
            return "other-provider" if host in _KEY_VARIABLES and ours in _KEY_VARIABLES and host != ours else None
        if host not in _KEY_VARIABLES or call.target.scheme != "https":
            return "unknown-host"
        if self.key_env and self.key_env not in _KEY_VARIABLES[host]:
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
        names = [self.key_env] if self.key_env else _KEY_VARIABLES.get(address, ()) if is_secure else ()
        key = next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)
        if (self.key_env and not key) or (key and not (key.isascii() and key.isprintable())):
            raise BadInput(f"There is no usable key in {' or '.join(names)}.")
        return key


def _joined(prefix: str, ending: str, *, is_gemini: bool) -> str:
    """SDKs differ on whether a base URL ends in its version, so either form is taken."""
    if (first := "/" + ending.split("/")[1]) in ("/v1", "/api"):
        return prefix.removesuffix(first) + ending
    if is_gemini and not (_VERSION(prefix) or "/publishers/" in prefix):
        return f"{prefix}/v1beta{ending}"
    return (prefix or "/v1") + ending
