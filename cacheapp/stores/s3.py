"""This process's connection to S3, through obstore.

LIBRARY INTERNALS: `_load_afresh` reloads obstore's native module, and `is_panic` knows its exception by name.
`tests/test_library_internals.py` fails when obstore changes either.
"""

import importlib
import importlib.util
import os
import re
import shutil
import sys
import tempfile
import threading
from datetime import timedelta
from itertools import count
from typing import TYPE_CHECKING, Any

from cacheapp.core.errors import Unavailable
from cacheapp.system import network
from cacheapp.system.backoff import Backoff, retrying

if TYPE_CHECKING:
    from obstore.store import S3Store

_NATIVE = "obstore._obstore"
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_SILENCE = timedelta(seconds=10)
# boto3 renews credentials that have under ten minutes left, so what it gives lasts at least this long.
_CREDENTIALS_LIFE = timedelta(minutes=10)

# By process. A child leaves its parent's clients alone: even dropping one would wait for threads that it lacks.
_clients: dict[int, dict[tuple[str, bool], "S3Store"]] = {}
_locks: dict[int, threading.Lock] = {}
_senders: dict[int, Any] = {}
_credential_search = Backoff()


def require_installed(root: str) -> None:
    if not (_clients or importlib.util.find_spec("obstore")):
        raise Unavailable(f'{root} needs the `s3` extra. In the checkout: pip install ".[s3]"')


def client(bucket: str, *, changing: bool) -> "S3Store":
    """This process's client for a bucket. Credentials, region and endpoint come from the AWS variables or profile."""
    pid = os.getpid()
    with _locks.setdefault(pid, threading.Lock()):
        if _clients and pid not in _clients:
            _load_afresh()
        own = _clients.setdefault(pid, {})
        if (bucket, changing) not in own:
            settings = _settings(bucket)
            endpoint = settings.get("endpoint", "")
            options = {"connect_timeout": "3s", "timeout": "120s", "allow_http": endpoint.startswith("http://")}
            own[bucket, changing] = importlib.import_module("obstore.store").S3Store(
                bucket,
                # A change may be silent for long: while its body is sent, or a thousand files are deleted.
                client_options=options if changing else options | {"read_timeout": _SILENCE},
                retry_config={"max_retries": 3, "retry_timeout": _SILENCE},
                **settings,
            )
        return own[bucket, changing]


def delete_if(store: "S3Store", path: str, tag: str) -> bool:
    """Delete an object if it still has this ETag. obstore has no such call, but can sign the request."""
    import httpx

    url = importlib.import_module("obstore").sign(store, "DELETE", path, timedelta(minutes=5))
    if os.getpid() not in _senders:
        _senders[os.getpid()] = httpx.Client(verify=network.client_context(), timeout=60)

    tries = count(1)

    def delete() -> bool:
        is_retry = next(tries) > 1
        try:
            answer = _senders[os.getpid()].delete(url, headers={"If-Match": tag})
        except httpx.HTTPError as error:
            raise Unavailable(f"Cannot delete {path} from its bucket: {type(error).__name__}.") from None
        if answer.is_success or answer.status_code in (404, 409, 412):
            # The try before may have deleted it, and only its answer been lost.
            return answer.is_success or is_retry
        code = "unavailable" if answer.is_server_error else "read-only"
        raise Unavailable(f"Cannot delete {path} from its bucket: HTTP {answer.status_code}.", code)

    return retrying(delete)


def is_panic(error: BaseException) -> bool:
    """obstore's answer to a setting that makes no valid request. The class cannot be imported."""
    return type(error).__name__ == "PanicException"


def errors() -> Any:
    """obstore's exceptions, which are other classes after a fork."""
    return importlib.import_module("obstore.exceptions")


def _has_own_credentials() -> bool:
    """Whether the environment has credentials: a key, or leave to sign nothing."""
    is_public = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "on", "yes", "y")
    return is_public or bool(os.environ.get("AWS_ACCESS_KEY_ID"))


def _settings(bucket: str) -> dict[str, Any]:
    """The region, the endpoint and the credentials, as boto3 finds them. Each may come from a different place.

    The search for credentials can take seconds, so a failure is remembered for a while.
    """
    began, from_variable = _credential_search.begin(), _endpoint()
    try:
        settings = _ask_boto3(from_variable)
    except ImportError:
        reason = 'It needs boto3. In the checkout: pip install ".[s3]"'
    except Exception as error:  # boto3's failures share no base class, and some are a helper program's.
        reason = f"{error!s:.300}".rstrip(". ") + ". Set AWS_PROFILE or the AWS_* keys, or run `aws sso login`."
    else:
        _credential_search.reset()
        return settings
    raise _credential_search.failed(began, f"There are no credentials for s3://{bucket}. {reason}")


def _ask_boto3(endpoint: str) -> dict[str, Any]:
    core = importlib.import_module("botocore.session").Session()
    region = os.environ.get("AWS_REGION") or core.get_config_variable("region")
    configured = importlib.import_module("botocore.configprovider").ConfiguredEndpointProvider
    endpoint = endpoint or configured(core.full_config, core.get_scoped_config(), "s3").provide()
    if endpoint and core.get_config_variable("ignore_configured_endpoint_urls"):
        endpoint = f"https://s3.{region or 'us-east-1'}.amazonaws.com"
    settings = {name: value for name, value in (("region", region), ("endpoint", endpoint)) if value}
    if _has_own_credentials():
        return settings
    session = importlib.import_module("boto3").Session(botocore_session=core, region_name=region)
    if session.get_credentials() is None:
        raise LookupError("None was found")
    provider = importlib.import_module("obstore.auth.boto3").Boto3CredentialProvider(session, ttl=_CREDENTIALS_LIFE)
    # An expired sign-on shows only when its credentials are first used.
    provider()
    return settings | {"credential_provider": provider}


def _endpoint() -> str:
    name = next(filter(os.environ.get, _ENDPOINTS), "")
    endpoint = os.environ.get(name, "")
    if name and not re.fullmatch(r"https?://\S+", endpoint):
        raise Unavailable(f"{name} must be an address that starts with https:// or http://, and has no space.")
    return endpoint


def _load_afresh() -> None:
    """obstore starts its threads once, and a forked child that lacks them hangs at its first request.

    A copy of its native library is another library to the system, and starts threads of its own.
    """
    with tempfile.TemporaryDirectory(prefix="cacheapp-") as folder:
        spec = importlib.util.spec_from_file_location(_NATIVE, shutil.copy(str(sys.modules[_NATIVE].__file__), folder))
        assert spec is not None
        assert spec.loader is not None
        try:
            native = importlib.util.module_from_spec(spec)
        except ImportError as error:
            raise Unavailable(f"S3 cannot be used after a fork here ({error}). Start workers with `spawn`.") from None
        for name in [name for name in sys.modules if name.partition(".")[0] == "obstore"]:
            del sys.modules[name]
        sys.modules[_NATIVE] = native
        spec.loader.exec_module(native)
