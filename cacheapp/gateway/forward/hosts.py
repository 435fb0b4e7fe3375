"""The model hosts, whose TLS a run opens. Every other connection is tunnelled untouched."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from cacheapp.core.errors import BadInput
from cacheapp.runs.volatile import parse_host

# A star stands for one or more labels, or a part of one.
_WELL_KNOWN = """
api.openai.com *.api.openai.com api.anthropic.com
*.openai.azure.com *.cognitiveservices.azure.com *.api.cognitive.microsoft.com *.ai.azure.com *.inference.ml.azure.com
generativelanguage.googleapis.com aiplatform.googleapis.com *-aiplatform.googleapis.com aiplatform.*.rep.googleapis.com
discoveryengine.googleapis.com
bedrock-runtime.*.amazonaws.com bedrock-runtime-fips.*.amazonaws.com bedrock-agent-runtime.*.amazonaws.com
bedrock-mantle.*.api.aws runtime.sagemaker.*.amazonaws.com
api.cohere.com api.cohere.ai api.mistral.ai codestral.mistral.ai api.groq.com api.x.ai api.deepseek.com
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
_IS_WELL_KNOWN = re.compile("|".join(re.escape(host).replace(r"\*", ".+") for host in _WELL_KNOWN.split())).fullmatch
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
        return not self._hosts.isdisjoint([(host, port), (host, None)]) or bool(_IS_WELL_KNOWN(host))

    def add(self, host: str, port: int) -> None:
        """Note a host that was sent a model call in plain HTTP."""
        self._hosts.add((host, port))
