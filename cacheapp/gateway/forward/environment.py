"""The environment that sends a program's calls to the run's proxy."""

import os
from collections.abc import Collection, Mapping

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


def key_variables(environ: Mapping[str, str]) -> list[str]:
    """The names of the providers' keys that are set."""
    return [name for name in _KEY_VARIABLES.split() if environ.get(name)]


def placeholders(environ: Mapping[str, str], recorded: Collection[str]) -> dict[str, str]:
    """Stand-ins for the keys that an offline run lacks.

    A program may choose its provider by the keys that it finds, so it gets those that were `recorded`, if any were.
    """
    wanted = [name for name in _KEY_VARIABLES.split() if name in recorded or not recorded]
    names = [name for name in wanted if not (environ.get(name) or environ.get(_OTHER_KEYS.get(name, name)))]
    if not _has_aws_credentials(environ):
        names += ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
    return dict.fromkeys(names, PLACEHOLDER_KEY)


def for_program(environ: Mapping[str, str], proxy_url: str, bundles: Mapping[str, str]) -> dict[str, str]:
    """The user's environment, with the proxy and its authority named in it.

    `NO_PROXY` is taken out, so that it hides no model host. The proxy applies it, with the user's own proxy.
    """
    made = {name: value for name, value in environ.items() if name.lower() != "no_proxy"}
    names = ["HTTPS_PROXY", "HTTP_PROXY", *([] if os.name == "nt" else ["https_proxy", "http_proxy"])]
    made |= {**dict.fromkeys(names, proxy_url), **bundles, "CACHEAPP_RUN_PROXY": proxy_url}
    # A set's order would otherwise change from run to run, and with it a request that is made from one.
    return {"PYTHONHASHSEED": "0", "CACHEAPP_RUN_CERTIFI": bundles["REQUESTS_CA_BUNDLE"]} | made


def _has_aws_credentials(environ: Mapping[str, str]) -> bool:
    """Whether a placeholder would hide real ones, with which the program may read its data."""
    return any(map(environ.get, _AWS_SOURCES.split())) or any(
        os.path.exists(os.path.expanduser(f"~/.aws/{name}")) for name in ("credentials", "sso", "login")
    )
