"""The environment that sends a program's calls to the run's proxy."""

import os
import shutil
from collections.abc import Mapping

PLACEHOLDER_KEY = "cacheapp-offline"

# An SDK refuses to start with no key, though a replay needs none.
_KEY_VARIABLES = """
OPENAI_API_KEY ANTHROPIC_API_KEY AZURE_OPENAI_API_KEY AZURE_API_KEY GOOGLE_API_KEY GEMINI_API_KEY
CO_API_KEY COHERE_API_KEY MISTRAL_API_KEY GROQ_API_KEY TOGETHER_API_KEY TOGETHERAI_API_KEY
FIREWORKS_API_KEY OPENROUTER_API_KEY DEEPSEEK_API_KEY XAI_API_KEY PERPLEXITY_API_KEY CEREBRAS_API_KEY VOYAGE_API_KEY
"""
_OTHER_KEYS = {
    "ANTHROPIC_API_KEY": "ANTHROPIC_AUTH_TOKEN",
    "GEMINI_API_KEY": "GOOGLE_API_KEY",
    "GOOGLE_API_KEY": "GEMINI_API_KEY",
}
_AWS_SOURCES = """
AWS_ACCESS_KEY_ID AWS_PROFILE AWS_DEFAULT_PROFILE AWS_BEARER_TOKEN_BEDROCK AWS_WEB_IDENTITY_TOKEN_FILE
AWS_CONTAINER_CREDENTIALS_RELATIVE_URI AWS_CONTAINER_CREDENTIALS_FULL_URI AWS_SHARED_CREDENTIALS_FILE AWS_CONFIG_FILE
"""


def for_program(
    environ: Mapping[str, str], proxy_url: str, bundles: Mapping[str, str], folder: str, *, offline: bool
) -> dict[str, str]:
    """The user's environment, with the proxy and its authority named in it.

    `NO_PROXY` is taken out, so that it hides no model host. The proxy applies it, with the user's own proxy.
    """
    made = {name: value for name, value in environ.items() if name.lower() != "no_proxy"}
    names = ["HTTPS_PROXY", "HTTP_PROXY", *([] if os.name == "nt" else ["https_proxy", "http_proxy"])]
    made |= {**dict.fromkeys(names, proxy_url), **bundles, "NODE_USE_ENV_PROXY": "1", "CACHEAPP_RUN_PROXY": proxy_url}
    site = os.path.join(folder, "python")
    os.mkdir(site)
    shutil.copy(os.path.join(os.path.dirname(__file__), "python_hook.py"), os.path.join(site, "sitecustomize.py"))
    made["PYTHONPATH"] = os.pathsep.join(filter(None, [site, environ.get("PYTHONPATH")]))
    for name in _KEY_VARIABLES.split() if offline else ():
        if not (environ.get(name) or environ.get(_OTHER_KEYS.get(name, name))):
            made[name] = PLACEHOLDER_KEY
    if offline and not _has_aws_credentials(environ):
        made |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), PLACEHOLDER_KEY)
    return made


def _has_aws_credentials(environ: Mapping[str, str]) -> bool:
    """Whether a placeholder would hide real ones, with which the program may read its data."""
    return any(map(environ.get, _AWS_SOURCES.split())) or any(
        os.path.exists(os.path.expanduser(f"~/.aws/{name}")) for name in ("credentials", "sso", "login")
    )
