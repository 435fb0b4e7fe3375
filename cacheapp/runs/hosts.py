"""What a run knows of hosts: which serve models, which it leaves alone, and which it reached or refused."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property

from cacheapp.core.errors import BadInput
from cacheapp.providers import hosts
from cacheapp.runs.flags import RunFlags
from cacheapp.runs.volatile import parse_host

Address = tuple[str, int | None]
"""A host and its port. None stands for any port."""

_BASE_URL_VARIABLE = re.compile(
    r"AWS_ENDPOINT_URL(?:_BEDROCK\w*|_SAGEMAKER_RUNTIME)?|AZURE_(?:API_BASE|(?:OPENAI|AI|INFERENCE)_\w*(?:BASE|URL|ENDPOINT))"
    r"|(?:OPENAI|ANTHROPIC|GEMINI|GOOGLE_(?:GEMINI|VERTEX)|GOOGLE(?=_BASE_URL)|VERTEX(?:AI)?|BEDROCK|OLLAMA|CO|COHERE|GROQ"
    r"|MISTRAL|TOGETHER|FIREWORKS|OPENROUTER|DEEPSEEK|XAI|GROK|PERPLEXITY|CEREBRAS|SAMBANOVA|DEEPINFRA|NVIDIA|VOYAGE"
    r"|LITELLM|PORTKEY|HELICONE|(?:HOSTED_)?VLLM|SGLANG|LM_STUDIO|LLAMA|INSPECT_EVAL_MODEL|LLM|MODEL)"
    r"(?:_\w+)?_(?:BASE_URL|API_BASE|API_URL|BASE_PATH|ENDPOINT|HOST)"
).fullmatch


class RunHosts:
    """The model hosts are the well-known ones, those that a flag or a variable names, and those that runs called."""

    def __init__(self, flags: RunFlags, environ: Mapping[str, str], called_before: Callable[[], Iterable[str]]) -> None:
        self._named = set(map(parse_host, [*flags.host, *flags.alias]))
        self.passed = set(map(parse_host, flags.passed))
        self._called_before = called_before
        for name, value in environ.items():
            if _BASE_URL_VARIABLE(name):
                with suppress(BadInput):
                    host, port = parse_host(value)
                    self._named.add((host, port or (443 if value.startswith("https:") else None)))
        self.called: set[str] = set()
        """Those that this run sent a model call to. These, like the rest, are as `Target.address` has them."""
        self.reached: Counter[str] = Counter()
        """Those that were sent something that is not cached."""
        self.may_have_cost: set[str] = set()
        """Those among them where that may have been a model call."""
        self.refused: Counter[str] = Counter()
        self._polled: set[tuple[str, str]] = set()

    def serves_models(self, host: str, port: int | None) -> bool:
        is_listed = hosts.is_hosted(host) or (host, port) in self._named or (host, None) in self._named
        return is_listed or (host, port) in self._earlier

    def is_passed(self, host: str, port: int | None) -> bool:
        return not self.passed.isdisjoint([(host, port), (host, None)])

    def note_called(self, host: str, port: int | None, address: str) -> None:
        self._named.add((host, port))
        self.called.add(address)

    def note_reached(self, address: str, *, may_cost: bool = False) -> None:
        self.reached[address] += 1
        if may_cost:
            self.may_have_cost.add(address)

    def note_poll(self, address: str, path: str, *, has_ended: bool) -> None:
        (self._polled.discard if has_ended else self._polled.add)((address, path))

    def note_unfinished_jobs(self) -> None:
        """At the run's end, the looks at a job that has no last state count as not cached."""
        while self._polled:
            self.note_reached(self._polled.pop()[0])

    def patterns(self) -> dict[str, str]:
        """What matches the `HOST[:PORT]` of the model `hosts`, and of the `passed` ones, in Python and JavaScript."""
        listed = _pattern_of(self._named | self._earlier)
        return {"hosts": f"(?:{hosts.PATTERN})(?::\\d+)?|{listed}", "passed": _pattern_of(self.passed)}

    @cached_property
    def _earlier(self) -> set[Address]:
        found = set[Address]()
        for address in self._called_before():
            with suppress(BadInput):
                host, port = parse_host(address)
                found |= {(host, port or 80), (host, port or 443)}
        return found


def _pattern_of(addresses: Iterable[Address]) -> str:
    def one(host: str, port: int | None) -> str:
        name = re.sub(r"[^\w-]", lambda mark: "\\" + mark[0], f"[{host}]" if ":" in host else host)
        return name + (r"(?::\d+)?" if port is None else f"(?::{port})?" if port in (80, 443) else f":{port}")

    return "|".join(one(*address) for address in addresses) or "(?!)"
