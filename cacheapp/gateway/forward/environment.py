"""What a program is given so that its calls go through the run: a certificate authority, roots and variables."""

import os
import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import certifi
import trustme

from cacheapp.system import network

BUNDLE_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE"),
    *("HTTPLIB2_CA_CERTS", "DENO_CERT", "NODE_EXTRA_CA_CERTS"),
)
OFFLINE_BUNDLE_VARIABLES = ("GIT_SSL_CAINFO", "CARGO_HTTP_CAINFO")
"""Offline the run looks into every connection, so these programs must trust it too."""
_CERTIFICATE = re.compile(rb"-----BEGIN [A-Z ]*CERTIFICATE-----[^-]+-----END [A-Z ]*CERTIFICATE-----")
_ADDING_VARIABLES = ("DENO_CERT", "NODE_EXTRA_CA_CERTS")


class Authority:
    """Its key exists only in this process's memory."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._authority = trustme.CA(organization_name="cacheapp run", key_type=trustme.KeyType.ECDSA)
        self._contexts: dict[str, ssl.SSLContext] = {}

    def bundles(self, environ: Mapping[str, str], *, offline: bool) -> dict[str, str]:
        """For each variable, write a file with what it trusted before and this authority. Returns their paths."""
        paths, written = {}, dict[bytes, str]()
        usual = _read(environ.get("SSL_CERT_FILE")) or _usual_roots()
        # A client that finds SSL_CERT_FILE may no longer look into SSL_CERT_DIR.
        usual += b"".join(map(_read, environ.get("SSL_CERT_DIR", "").split(os.pathsep)))
        usual = b"\n".join(dict.fromkeys(_CERTIFICATE.findall(usual)))
        for name in BUNDLE_VARIABLES + OFFLINE_BUNDLE_VARIABLES * offline:
            # requests and boto3 fall back on the variables before their own.
            fallback = {"AWS_CA_BUNDLE": "REQUESTS_CA_BUNDLE", "REQUESTS_CA_BUNDLE": "CURL_CA_BUNDLE"}.get(name, name)
            roots = _read(environ.get(name) or environ.get(fallback)) or (b"" if name in _ADDING_VARIABLES else usual)
            if roots not in written:
                written[roots] = os.path.join(self._folder, f"roots-{len(written)}.pem")
                Path(written[roots]).write_bytes(roots + b"\n" + self._authority.cert_pem.bytes())
            paths[name] = written[roots]
        return paths

    def context_for(self, host: str) -> ssl.SSLContext:
        """What answers a program's handshake with a host."""
        if host not in self._contexts:
            now = datetime.now(UTC)
            # Apple's verifier refuses a certificate that lasts much longer.
            period = {"not_before": now - timedelta(days=1), "not_after": now + timedelta(days=365)}
            issued = self._authority.issue_cert(host, **period)  # type: ignore[arg-type]
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.set_alpn_protocols(["http/1.1"])
            # Python loads a key only from a file. This one is the host's, and is deleted at once.
            with issued.private_key_and_cert_chain_pem.tempfile(dir=self._folder) as path:
                context.load_cert_chain(path)
            self._contexts[host] = context
        return self._contexts[host]


def _usual_roots() -> bytes:
    """certifi's roots and the system's. Windows has those in a store, not a file."""
    paths = ssl.get_default_verify_paths()
    roots = b"\n".join(map(_read, (certifi.where(), paths.cafile, paths.capath, *network.SYSTEM_BUNDLES)))
    if os.name == "nt":
        stored = ssl.create_default_context().get_ca_certs(binary_form=True)
        roots += "".join(map(ssl.DER_cert_to_PEM_cert, stored)).encode()
    return roots


def _read(path: str | None) -> bytes:
    with suppress(OSError):
        if path and os.path.isdir(path):
            # A folder of roots has several links to each file.
            files = {each.stat().st_ino or each.path: each.path for each in os.scandir(path) if each.is_file()}
            return b"\n".join(map(_read, sorted(files.values())))
        return Path(path).read_bytes() if path else b""
    return b""


def for_program(environ: Mapping[str, str], proxy_url: str, bundles: Mapping[str, str]) -> dict[str, str]:
    """The user's environment, with the proxy and its authority named in it.

    `NO_PROXY` is taken out, so that it hides no model host. The proxy applies it, with the user's own proxy.
    """
    made = {name: value for name, value in environ.items() if name.lower() != "no_proxy"}
    names = ["HTTPS_PROXY", "HTTP_PROXY", *([] if os.name == "nt" else ["https_proxy", "http_proxy"])]
    made |= {**dict.fromkeys(names, proxy_url), **bundles, "CACHEAPP_RUN_PROXY": proxy_url}
    # A set's order would otherwise change from run to run, and with it a request that is made from one.
    return {"PYTHONHASHSEED": "0", "CACHEAPP_RUN_CERTIFI": bundles["REQUESTS_CA_BUNDLE"]} | made


def for_windows_curl(environ: Mapping[str, str], folder: str, bundle: str) -> dict[str, str]:
    """Windows' curl ignores `CURL_CA_BUNDLE`, but reads a file of options. This one has the user's own in it too."""
    homes = filter(None, map(environ.get, ("CURL_HOME", "XDG_CONFIG_HOME", "HOME", "USERPROFILE", "APPDATA")))
    own = next(
        filter(None, (_read(os.path.join(home, name)) for home in homes for name in (".curlrc", "_curlrc"))), b""
    )
    # The run's certificates name no list of revocations.
    added = f'cacert = "{Path(bundle).as_posix()}"\nssl-revoke-best-effort\n'
    Path(folder, ".curlrc").write_bytes(own + b"\n" + added.encode())
    return {"CURL_HOME": folder}
