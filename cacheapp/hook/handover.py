"""Decides which requests go to the run, and tells the run how the program would have sent them."""

from __future__ import annotations

import os
import sys

from . import callers
from .patching import failed, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HEADER = "Cacheapp-Hook"
"""On a request, it holds what the run must know. On an answer, it says that the program must make the call itself."""

_settings: Any = None
_noted: set[str] = set()


def settings() -> Any:
    """What the run wrote for its hooks. It is empty in a process that has outlived its run."""
    global _settings
    if _settings is None:
        import json

        try:
            with open(_beside("settings.json"), encoding="utf-8") as file:
                _settings = json.load(file)
        except (OSError, ValueError):
            _settings = {}
    return _settings


def is_wanted(method: str, origin: str, target: str, headers: Any) -> bool:
    """Whether the run must see this request. If not, its host is noted as reached."""
    import re
    from urllib.parse import unquote

    run, address = settings(), re.sub(r"^https://(.*):443$|^http://(.*):80$", r"\1\2", origin).rpartition("/")[2]
    names = {name.lower() if isinstance(name, str) else name.decode().lower(): name for name in headers}
    if not run or is_the_run(address) or HEADER.lower() in names:
        return False
    said = {name: headers[names[name]] if name in names else "" for name in ("content-type", "content-length")}
    kind, length = (value.decode("latin-1") if isinstance(value, bytes) else str(value) for value in said.values())
    path = unquote(target.partition("?")[0])
    if not _is_passed(address):
        if is_model_host(address) or os.path.exists(_beside(f"watched-{address.encode().hex()}")):
            return True
        if "upgrade" in names:
            method = "POST"
        # Only Hugging Face's client posts a model call to the root, and AWS's SDKs post all else there.
        is_other = (path == "/" and not kind.startswith("application/json")) or (
            length.isdecimal() and int(length) > run["most_bytes"]
        )
        if not is_other and re.search(run["paths"].get(method, "(?!)"), path):
            return True
        # Offline, the run also looks at what may be a model call on a route that it does not know, or asks for a token.
        may_ask = method == "POST" and (not kind or re.match("application/(?:json|x-www-form)|text/plain", kind))
        if run["offline"] and (may_ask or path.endswith("/openid-configuration")):
            return True
    note("reached", address)
    return False


def is_the_run(url: str) -> bool:
    return bool(settings()) and url.rstrip("/").endswith(f"127.0.0.1:{settings()['port']}")


def is_model_host(address: str) -> bool:
    import re

    return re.fullmatch(settings()["hosts"], address, re.IGNORECASE) is not None


def _is_passed(address: str) -> bool:
    import re

    return re.fullmatch(settings()["passed"], address, re.IGNORECASE) is not None


def note(kind: str, address: str) -> None:
    """Tell the run of a host that was `reached` or `refused` without its help."""
    line = f"{kind} {address}\n"
    if line not in _noted:
        _noted.add(line)
        try:
            with open(_beside("hosts.txt"), "a", encoding="utf-8") as file:
                file.write(line)
        except OSError:
            return


def header(origin: str, tls: dict[str, Any] | None, proxy: str | None, *, can_resend: bool = True) -> str:
    """`proxy` is blank for none, and None where the user's variables decide."""
    import json

    run = settings()
    told = {"password": run["password"], "origin": origin, "resends": can_resend, **callers.hints(run["outside"])}
    told["proxy"] = None if proxy and is_the_run(proxy) else proxy
    return json.dumps({**told, "tls": tls if origin.startswith("https") else None})


def origin_of(scheme: str, host: str, port: int | None) -> str:
    return f"{scheme}://{f'[{host}]' if ':' in host and '[' not in host else host}{f':{port}' if port else ''}"


def proxy_url(scheme: str, host: str, port: int | None, authorization: str | None) -> str:
    import base64
    from urllib.parse import quote

    kind, _, encoded = (authorization or "").partition(" ")
    login = base64.b64decode(encoded).decode("latin-1") if kind == "Basic" else ""
    return origin_of(scheme, host, port).replace("://", f"://{quote(login, ':')}@" if login else "://")


def tls_of(context: Any) -> dict[str, Any] | None:
    """What a context trusts, and the certificate that it shows. None stands for the usual."""
    if not hasattr(context, "verify_mode"):
        return None
    # truststore wraps a context, and adds the system's roots to it.
    inner = getattr(context, "_ctx", context)
    loaded = {"roots": [], "system": inner is not context, **getattr(inner, "_cacheapp_loaded", {})}
    return {**loaded, "verify": bool(context.verify_mode), "hostname": bool(context.check_hostname)}


def note_what_contexts_load(ssl: Any) -> None:
    """A context does not say which files it has read."""

    def loaded(context: Any) -> Any:
        return vars(context).setdefault("_cacheapp_loaded", {})

    @wrap(ssl.SSLContext, "load_verify_locations")
    def load_roots(original: Any, context: Any, cafile: Any = None, capath: Any = None, cadata: Any = None) -> None:
        original(context, cafile, capath, cadata)
        paths = [_full(path) for path in (cafile, capath) if path]
        paths += [_saved(cadata if isinstance(cadata, str) else ssl.DER_cert_to_PEM_cert(cadata))] if cadata else []
        loaded(context)["roots"] = list(dict.fromkeys([*loaded(context).get("roots", []), *paths]))

    @wrap(ssl.SSLContext, "load_cert_chain")
    def load_chain(original: Any, context: Any, certfile: Any, keyfile: Any = None, password: Any = None) -> None:
        original(context, certfile, keyfile, password)
        loaded(context)["cert"] = [
            _full(certfile),
            keyfile and _full(keyfile),
            password if isinstance(password, str) else None,
        ]

    @wrap(ssl.SSLContext, "set_default_verify_paths")
    def load_usual(original: Any, context: Any) -> None:
        original(context)
        loaded(context)["system"] = True


def hide_the_proxy(request: Any, packages: tuple[str, ...]) -> None:
    """The libraries that hand calls over see the user's own proxies. Any other still goes through the run's."""

    def is_hooked() -> bool:
        package = sys._getframe(3).f_globals.get("__name__", "").partition(".")[0]
        return bool(settings()) and package in packages and not failed

    @wrap(request, "getproxies")
    def getproxies(original: Any) -> Any:
        found = original()
        if not (is_hooked() and any(map(is_the_run, found.values()))):
            return found
        return {**settings()["proxies"], **{name: url for name, url in found.items() if not is_the_run(url)}}

    @wrap(request, "proxy_bypass")
    def proxy_bypass(original: Any, host: str, *arguments: Any) -> Any:
        return (is_hooked() and is_exempt(host, settings()["proxies"])) or original(host, *arguments)

    def is_exempt(host: str, proxies: dict[str, str]) -> bool:
        return is_in_range(host, proxies.get("no", "")) or request.proxy_bypass_environment(host, proxies)


def is_in_range(host: str, no_proxy: str) -> bool:
    """Whether NO_PROXY covers a host with a range of addresses, which urllib does not read."""
    import ipaddress

    for exempt in no_proxy.split(","):
        try:
            if exempt.strip() == "*" or ipaddress.ip_address(host) in ipaddress.ip_network(
                exempt.strip(), strict=False
            ):
                return True
        except ValueError:
            continue
    return False


def refuse_model_hosts(socket: Any) -> None:
    """Offline, this stops a client that neither hands its calls over nor uses the run's proxy."""

    @wrap(socket, "getaddrinfo")
    def getaddrinfo(original: Any, host: Any, port: Any, *arguments: Any, **options: Any) -> Any:
        name = host.decode() if isinstance(host, bytes) else host
        is_remote = isinstance(name, str) and name not in ("localhost", "127.0.0.1", "::1")
        if is_remote and settings().get("offline") and is_model_host(name) and not _is_passed(f"{name}:{port}"):
            note("refused", name)
            raise socket.gaierror(socket.EAI_NONAME, f"cacheapp: the run is offline, so {name} is not reached")
        return original(host, port, *arguments, **options)


def _beside(name: str) -> str:
    return os.path.join(os.path.dirname(__file__), name)


def _full(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


def _saved(roots: str) -> str:
    import hashlib

    path = _beside(f"{hashlib.sha256(roots.encode()).hexdigest()[:16]}.pem")
    try:
        with open(path, "x", encoding="utf-8") as file:
            file.write(roots)
    except OSError:
        return path
    return path
