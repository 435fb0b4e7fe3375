"""The roots that our own connections trust, and the hosts that they reach with no proxy."""

import ipaddress
import os
import ssl
import sys
from collections.abc import Iterable
from contextlib import suppress

import certifi

from cacheapp.core.jsontext import Node

SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem")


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
            any(_load(context, path) for path in SYSTEM_BUNDLES)
        _load(context, certifi.where())
    for path in filter(None, [*os.environ.get("SSL_CERT_DIR", "").split(os.pathsep), *more_roots]):
        _load(context, path)
    return context


def context_like(told: Node, more_roots: Iterable[str] = ()) -> ssl.SSLContext:
    """A context like a program's own, as its hook describes that. Raises `OSError` for an unreadable certificate."""
    roots = [each.text for each in told["roots"]]
    if told["system"].value is True:
        context = client_context([*roots, *more_roots])
    else:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        for path in roots:
            _load(context, path)
    context.check_hostname = told["verify"].value is not False and told["hostname"].value is not False
    context.verify_mode = ssl.CERT_NONE if told["verify"].value is False else ssl.CERT_REQUIRED
    if told["cert"]:
        certificate, key, password = (each.text for each in told["cert"])
        context.load_cert_chain(certificate, key or None, password)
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
