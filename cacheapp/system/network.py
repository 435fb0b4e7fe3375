"""The roots that our own connections trust, and the hosts that they reach with no proxy."""

import ipaddress
import os
import ssl
import sys
from collections.abc import Iterable
from contextlib import suppress

import certifi

_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem")


def client_context(more_roots: Iterable[str] = ()) -> ssl.SSLContext:
    """Trusts `SSL_CERT_FILE` or `SSL_CERT_DIR`, or else the system's store and certifi's roots.

    A file that is missing or damaged is passed over: that can only make a connection fail, as it would have anyway.
    """
    named, context = os.environ.get("SSL_CERT_FILE"), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not (named and _load(context, named)):
        if sys.platform != "linux":
            import truststore

            context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        else:
            context.load_default_certs()
            # A Python from conda or a wheel has roots of its own, and does not know the distribution's.
            any(_load(context, path) for path in _SYSTEM_BUNDLES)
        _load(context, certifi.where())
    for path in filter(None, [os.environ.get("SSL_CERT_DIR"), *more_roots]):
        _load(context, path)
    return context


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost" or host.endswith(".localhost")


def _load(context: ssl.SSLContext, path: str) -> bool:
    with suppress(OSError):
        context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path,)))
        return True
    return False
