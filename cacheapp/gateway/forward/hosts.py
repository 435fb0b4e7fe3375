"""The model hosts, whose TLS a run opens. Every other connection is tunnelled untouched."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from cacheapp.core.errors import BadInput
from cacheapp.providers import hosts
from cacheapp.runs.volatile import parse_host

_BASE_URL_VARIABLE = re.compile(
    r"AWS_ENDPOINT_URL(?:_BEDROCK\w*|_SAGEMAKER_RUNTIME)?|AZURE_(?:API_BASE|(?:OPENAI|AI|INFERENCE)_\w*(?:BASE|URL|ENDPOINT))"
    r"|(?:OPENAI|ANTHROPIC|GEMINI|GOOGLE_(?:GEMINI|VERTEX)|GOOGLE(?=_BASE_URL)|VERTEX(?:AI)?|BEDROCK|OLLAMA|CO|COHERE|GROQ"
    r"|MISTRAL|TOGETHER|FIREWORKS|OPENROUTER|DEEPSEEK|XAI|GROK|PERPLEXITY|CEREBRAS|SAMBANOVA|DEEPINFRA|NVIDIA|VOYAGE"
    r"|LITELLM|PORTKEY|HELICONE|(?:HOSTED_)?VLLM|SGLANG|LM_STUDIO|LLAMA|INSPECT_EVAL_MODEL|LLM|MODEL)"
    r"(?:_\w+)?_(?:BASE_URL|API_BASE|API_URL|BASE_PATH|ENDPOINT|HOST)"
).fullmatch


class ModelHosts:
    """The well-known hosts, those in the SDKs' base-URL variables, and those that the user names."""

    def __init__(self, named: Iterable[str], environ: Mapping[str, str]) -> None:
        self._hosts = set(map(parse_host, named))
        for name, value in environ.items():
            if _BASE_URL_VARIABLE(name):
                with suppress(BadInput):
                    host, port = parse_host(value)
                    self._hosts.add((host, port or (443 if value.startswith("https:") else None)))

    def has(self, host: str, port: int) -> bool:
        return not self._hosts.isdisjoint([(host, port), (host, None)]) or hosts.is_hosted(host)

    def pattern(self) -> str:
        """Matches `HOST[:PORT]` for each of them, in Python and in JavaScript."""
        return "|".join([f"(?:{hosts.PATTERN})(?::\\d+)?", pattern_of(self._hosts)])

    def add(self, host: str, port: int) -> None:
        """Note a host that was sent a model call in plain HTTP."""
        self._hosts.add((host, port))


def pattern_of(addresses: Iterable[tuple[str, int | None]]) -> str:
    def one(host: str, port: int | None) -> str:
        name = re.sub(r"[^\w-]", lambda mark: "\\" + mark[0], f"[{host}]" if ":" in host else host)
        return name + (r"(?::\d+)?" if port is None else f"(?::{port})?" if port in (80, 443) else f":{port}")

    return "|".join(one(*address) for address in addresses) or "(?!)"
