"""The environment that sends a program's calls to the run's proxy."""

import os
from collections.abc import Mapping


def for_program(environ: Mapping[str, str], proxy_url: str, bundles: Mapping[str, str]) -> dict[str, str]:
    """The user's environment, with the proxy and its authority named in it.

    `NO_PROXY` is taken out, so that it hides no model host. The proxy applies it, with the user's own proxy.
    """
    made = {name: value for name, value in environ.items() if name.lower() != "no_proxy"}
    names = ["HTTPS_PROXY", "HTTP_PROXY", *([] if os.name == "nt" else ["https_proxy", "http_proxy"])]
    made |= {**dict.fromkeys(names, proxy_url), **bundles, "CACHEAPP_RUN_PROXY": proxy_url}
    # A set's order would otherwise change from run to run, and with it a request that is made from one.
    return {"PYTHONHASHSEED": "0", "CACHEAPP_RUN_CERTIFI": bundles["REQUESTS_CA_BUNDLE"]} | made
