"""The hosts of the well-known providers, and how a user names any other."""

import os
import re
from contextlib import suppress
from functools import lru_cache
from urllib.parse import urlsplit

from cacheapp.core.errors import BadInput

# A star stands for one or more labels, or a part of one.
_WELL_KNOWN = """
api.openai.com *.api.openai.com api.anthropic.com aws-external-anthropic.*.api.aws claude.googleapis.com
*.openai.azure.com *.cognitiveservices.azure.com *.api.cognitive.microsoft.com *.ai.azure.com *.inference.ml.azure.com
generativelanguage.googleapis.com aiplatform.googleapis.com *-aiplatform.googleapis.com aiplatform.*.rep.googleapis.com
aiplatform.mtls.googleapis.com *.prediction.vertexai.goog discoveryengine.googleapis.com
bedrock-runtime.*.amazonaws.com bedrock-runtime-fips.*.amazonaws.com bedrock-agent-runtime.*.amazonaws.com
bedrock-mantle.*.api.aws runtime.sagemaker.*.amazonaws.com
api.cohere.com api.cohere.ai api.mistral.ai api.*.mistral.ai codestral.mistral.ai api.groq.com api.x.ai api.deepseek.com
api.together.xyz api.together.ai api.fireworks.ai openrouter.ai api.perplexity.ai api.cerebras.ai api.sambanova.ai
api.deepinfra.com api.novita.ai api.hyperbolic.xyz api.studio.nebius.com api.studio.nebius.ai
api.tokenfactory.nebius.com integrate.api.nvidia.com ai.api.nvidia.com inference.baseten.co
router.huggingface.co api-inference.huggingface.co *.endpoints.huggingface.cloud *.endpoints.kepler.ai.cloud.ovh.net
api.voyageai.com api.jina.ai api.ai21.com api.writer.com api.llama.com api.meta.ai ollama.com
api.moonshot.ai api.moonshot.cn api.z.ai open.bigmodel.cn api.minimax.io api.siliconflow.cn api.siliconflow.com
dashscope.aliyuncs.com dashscope-intl.aliyuncs.com
models.github.ai api.githubcopilot.com ai-gateway.vercel.sh gateway.ai.cloudflare.com api.portkey.ai
oai.helicone.ai anthropic.helicone.ai gateway.helicone.ai ai-gateway.helicone.ai
"""
PATTERN = "|".join(re.escape(host).replace(r"\-", "-").replace(r"\*", ".+") for host in _WELL_KNOWN.split())
KEY_VARIABLES = {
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
"""The providers with a fixed address, and the usual variables for their keys. Anyone can get a host under Azure."""
is_proxy_path = re.compile(r"/proxy/[^/]+/[^/]+/").match
"""Whether a request goes to a cacheapp server's proxy."""


@lru_cache(maxsize=1024)
def is_hosted(host: str) -> bool:
    return re.fullmatch(PATTERN, host) is not None


is_an_sdk = re.compile(
    r"(?i)(?:Async)?(?:(?:Azure)?OpenAI|Anthropic\w*|Groq|Together|Cerebras)/|google-genai-sdk/|mistral-client|cohere/|ollama-"
).match
"""Whether a `User-Agent` is that of a provider's SDK, which speaks to nothing else."""


def checked_base_url(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url := url.strip())
        plain = url.isascii() and url.isprintable() and not re.search(r"[ ?#\\]", url) and "@" not in parts.netloc
        if plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/")
    raise BadInput("A provider's URL is like https://api.openai.com/v1, with no user name, password or query.")


def check_key_variable(name: str | None) -> None:
    if name is not None and not re.fullmatch("[A-Z_][A-Z0-9_]{0,99}|[a-z_][a-z0-9_]{0,30}", name):
        # Not quoted, because the likely mistake is to give the key itself.
        raise BadInput("--key-env takes the name of an environment variable, such as OPENAI_API_KEY, not its value.")


def key_in(variable: str) -> str | None:
    """None if it is not set, or cannot go into a header."""
    key = os.environ.get(variable, "").strip()
    return key if key and key.isascii() and key.isprintable() else None


def key_header(name: str, key: str) -> dict[str, str]:
    return {name: f"Bearer {key}" if name == "authorization" else key}
