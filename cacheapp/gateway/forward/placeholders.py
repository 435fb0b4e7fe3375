"""The stand-ins for keys and tokens with which SDKs start in an offline run."""

import base64
import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import parse_qsl

from cacheapp.core.errors import BadInput
from cacheapp.gateway import intake, messages
from cacheapp.gateway.messages import Answer
from cacheapp.gateway.upstream import Outgoing
from cacheapp.providers import hosts
from cacheapp.providers.hosts import KEY_VARIABLES
from cacheapp.providers.requests import Target
from cacheapp.runs.hosts import RunHosts
from cacheapp.runs.record import RunHeader
from cacheapp.runs.volatile import parse_host

PLACEHOLDER_KEY = "cacheapp-offline"
TOKEN_PATH = "/cacheapp-offline/token"
"""Where the run itself is a token service."""

_USUAL_KEYS = [
    *dict.fromkeys(name for names in KEY_VARIABLES.values() for name in names if name != "HF_TOKEN"),
    *("AZURE_OPENAI_API_KEY", "AZURE_API_KEY", "CO_API_KEY", "COHERE_API_KEY"),
    *("TOGETHERAI_API_KEY", "FIREWORKS_API_KEY", "PERPLEXITY_API_KEY"),
]
# An SDK prefers these to a usual key, so they are set only where a recorded run had them.
_RARE_KEYS = ("ANTHROPIC_AUTH_TOKEN", "AZURE_OPENAI_AD_TOKEN", "AWS_BEARER_TOKEN_BEDROCK")
# A program may also read its data with these, so real ones stay.
_SHARED_KEYS = ("HF_TOKEN", "DATABRICKS_TOKEN", "AZURE_CLIENT_ID", "AZURE_TENANT_ID", "AZURE_CLIENT_SECRET")
_OTHER_NAMES = {
    "ANTHROPIC_API_KEY": "ANTHROPIC_AUTH_TOKEN",
    "GEMINI_API_KEY": "GOOGLE_API_KEY",
    "GOOGLE_API_KEY": "GEMINI_API_KEY",
}
_AWS_SOURCES = """
AWS_ACCESS_KEY_ID AWS_PROFILE AWS_DEFAULT_PROFILE AWS_BEARER_TOKEN_BEDROCK AWS_WEB_IDENTITY_TOKEN_FILE
AWS_CONTAINER_CREDENTIALS_RELATIVE_URI AWS_CONTAINER_CREDENTIALS_FULL_URI AWS_SHARED_CREDENTIALS_FILE AWS_CONFIG_FILE
"""
_GOOGLE_SCOPES = re.compile(r"googleapis\.com/auth/([\w.-]+)").findall
_GOOGLE_MODELS = ("cloud-platform", "aiplatform", "generative-language")
_AZURE_MODELS = re.compile(r"https://(?:cognitiveservices|ai|ml)\.azure\.").search
_DISCOVERY = "/v2.0/.well-known/openid-configuration"


_ASKS_IF_UP = re.compile(r"(?:/v1)?/(?:healthz?|ready|ping)/?").fullmatch
_IN_AN_API = re.compile(r"/v\d\w*(?:/|$)|^/(?:api|openai)/").search


def key_variables(environ: Mapping[str, str]) -> list[str]:
    """The names of the providers' keys that are set."""
    return [name for name in (*_USUAL_KEYS, *_RARE_KEYS, *_SHARED_KEYS) if environ.get(name)]


class Placeholders:
    def __init__(self, environ: Mapping[str, str], recorded: Sequence[RunHeader], hosts: RunHosts) -> None:
        """`recorded` are the runs that it may replay."""
        self._environ, self._recorded = environ, recorded
        self._project = next((header.cloud_project for header in recorded if header.cloud_project), None)
        self._may_use_vertex = bool(self._project) or not recorded
        real = [name for name in (*_USUAL_KEYS, *_RARE_KEYS) if environ.get(name) and not self._is_passed(name, hosts)]
        self._replaced = {name: f"{PLACEHOLDER_KEY}-{number:02}" for number, name in enumerate(real)}

    def variables(self, folder: str, port: int) -> dict[str, str]:
        """What the program's environment gains. `folder` and `port` are the run's own."""
        url = f"http://127.0.0.1:{port}{TOKEN_PATH}"
        return (
            self._replaced | self._missing_keys() | self._hugging_face() | self._azure(url) | self._google(folder, url)
        )

    def with_real_keys(self, body: bytes) -> bytes:
        """A body as it was when it was recorded, if the program puts a key into it."""
        for name, placeholder in self._replaced.items() if PLACEHOLDER_KEY.encode() in body else ():
            body = body.replace(placeholder.encode(), os.fsencode(self._environ[name]))
        return body

    def token_answer(self, where: Target, outgoing: Outgoing) -> Answer | None:
        """Stands in for the token service of Vertex or Azure. A token for anything but a model is the real one's."""
        base = f"{where.scheme}://{where.address}{where.path.removesuffix(_DISCOVERY)}"
        if where.path.endswith(_DISCOVERY):
            endpoints = {
                f"{name}_endpoint": f"{base}/oauth2/v2.0/{path}"
                for name, path in (("token", "token"), ("authorization", "authorize"))
            }
            return messages.own_answer({**endpoints, "issuer": f"{base}/v2.0"})
        form = dict(parse_qsl(outgoing.body[:20_000].decode("latin-1"))) if where.path.endswith("/token") else {}
        is_google = "grant_type" in form and (
            "googleapis.com" in where.address + _claims(form) or "googleusercontent" in form.get("client_id", "")
        )
        scopes = _GOOGLE_SCOPES(_claims(form))
        may_be_for_a_model = not scopes or any(each.startswith(_GOOGLE_MODELS) for each in scopes)
        if _AZURE_MODELS(form.get("scope", "")) or (is_google and may_be_for_a_model and self._may_use_vertex):
            return messages.own_answer(token())
        return None

    def _missing_keys(self) -> dict[str, str]:
        """A program may choose its provider by the keys that it finds, so it gets those that the runs had.

        A run that had none may have read its key from a file, and then all the usual ones are set.
        """
        had = {name for header in self._recorded for name in header.key_variables}
        is_unknown = not self._recorded or not all(
            set(header.key_variables) - set(_SHARED_KEYS) for header in self._recorded
        )
        wanted = had.intersection([*_USUAL_KEYS, *_RARE_KEYS, *_SHARED_KEYS]).union(_USUAL_KEYS if is_unknown else ())
        names = [name for name in wanted if not self._has(name, _OTHER_NAMES.get(name, name))]
        if not (self._has(*_AWS_SOURCES.split()) or _exists("~/.aws/credentials", "~/.aws/sso", "~/.aws/login")):
            names += ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
        return dict.fromkeys(set(names) - {"HF_TOKEN"}, PLACEHOLDER_KEY)

    def _hugging_face(self) -> dict[str, str]:
        """Its client goes through its router only with a token of this form, which a download must not send."""
        saved = self._environ.get("HF_TOKEN_PATH") or f"{self._environ.get('HF_HOME', '~/.cache/huggingface')}/token"
        is_used = any(
            "HF_TOKEN" in header.key_variables or "huggingface" in " ".join(header.hosts) for header in self._recorded
        )
        if self._has("HF_TOKEN") or _exists(saved) or (self._recorded and not is_used):
            return {}
        return {"HF_TOKEN": f"hf_{PLACEHOLDER_KEY}", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}

    def _azure(self, url: str) -> dict[str, str]:
        """The variables by which App Service gives a managed identity, which every Azure SDK reads."""
        if self._has("IDENTITY_ENDPOINT", "MSI_ENDPOINT", "AZURE_CLIENT_ID") or _exists(
            "~/.azure/msal_token_cache.json", "~/.azure/msal_token_cache.bin"
        ):
            return {}
        return {"IDENTITY_ENDPOINT": url, "IDENTITY_HEADER": PLACEHOLDER_KEY}

    def _google(self, folder: str, url: str) -> dict[str, str]:
        """An external account is the one kind whose token service every Google SDK takes from the file."""
        gcloud = self._environ.get("CLOUDSDK_CONFIG") or f"{self._environ.get('APPDATA', '~/.config')}/gcloud"
        paths = (
            self._environ.get("GOOGLE_APPLICATION_CREDENTIALS", ""),
            f"{gcloud}/application_default_credentials.json",
        )
        if not self._may_use_vertex or _exists(*paths):
            return {}
        Path(folder, "subject").write_text(PLACEHOLDER_KEY)
        account = {
            "type": "external_account",
            "audience": PLACEHOLDER_KEY,
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": url,
            "credential_source": {"file": os.path.join(folder, "subject")},
        }
        Path(path := os.path.join(folder, "google.json")).write_text(json.dumps(account))
        project = self._environ.get("GOOGLE_CLOUD_PROJECT") or self._project
        return {"GOOGLE_APPLICATION_CREDENTIALS": path} | ({"GOOGLE_CLOUD_PROJECT": project} if project else {})

    def _has(self, *names: str) -> bool:
        return any(map(self._environ.get, names))

    def _is_passed(self, key: str, hosts: RunHosts) -> bool:
        """Whether `--pass` names the host that this key is for."""
        vendor = key.partition("_")[0]
        with suppress(BadInput):
            host, port = parse_host(self._environ.get(f"{vendor}_BASE_URL", ""))
            return hosts.is_passed(host, port or 443)
        word = {"GEMINI": "google", "CO": "cohere", "XAI": "x.ai", "AWS": "bedrock"}.get(vendor, vendor.lower())
        return any(word in host for host, _ in hosts.passed)


def token() -> dict[str, object]:
    """In the forms of OAuth and of Azure's managed identity."""
    lifetime = {"expires_in": 3600, "expires_on": int(time.time()) + 3600}
    return {"access_token": PLACEHOLDER_KEY, "token_type": "Bearer", "resource": PLACEHOLDER_KEY, **lifetime}


def _claims(form: Mapping[str, str]) -> str:
    """The scopes that a request asks for. A service account's are inside its signed assertion."""
    with suppress(ValueError, IndexError):
        return base64.urlsafe_b64decode(form.get("assertion", "").split(".")[1] + "===").decode("latin-1")
    return form.get("scope", "")


def _exists(*paths: str) -> bool:
    return any(os.path.exists(os.path.expanduser(path)) for path in paths)


def offline_answer(
    where: Target, outgoing: Outgoing, placeholders: Placeholders, *, to_provider: bool
) -> Answer | None:
    """None for a request that is harmless."""
    if token := placeholders.token_answer(where, outgoing):
        return token
    if not to_provider:
        return refusal(where) if intake.asks_a_model(outgoing) else None
    if outgoing.method not in ("GET", "HEAD"):
        return refusal(where)
    if _ASKS_IF_UP(where.path):
        # The run is the server now, and a program that waits for one must not wait for ever.
        return messages.own_answer({"status": "ok"})
    # A host of one's own may serve data beside a model.
    return refusal(where) if hosts.is_hosted(where.host or "") or _IN_AN_API(where.path) else None


def refusal(where: Target) -> Answer:
    told = f"The run is offline, and this request is never cached. --pass {where.address} lets it through."
    return messages.refusal(None, 412, "miss", told)
