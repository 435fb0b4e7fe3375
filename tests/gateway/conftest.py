import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from cacheapp import Cache, CacheTransport
from cacheapp.gateway import shared_calls
from tests.support.server import Server

SERVER_KEY = "provider-key-Zq7Lm2Vx9Rt4Kp8Wn3Bc"


@pytest.fixture(scope="session")
def proxy(_own_directories, _provider, tmp_path_factory):
    """The upstream `open` passes a client's key through. `paid` has the server's key, for the cache `team`."""
    server = Server(tmp_path_factory.mktemp("proxy") / "home", env={"PROVIDER_KEY": SERVER_KEY})
    server.writer, server.server_key = server.token("write", name="writer"), SERVER_KEY
    headers = {"Authorization": f"Bearer {server.token()}"}
    server.admin = httpx.Client(base_url=f"{server.url}/api/v1", headers=headers, timeout=30)
    server.admin.post("/caches", json={"name": "team"})
    server.cli("upstream", "add", "open", _provider.url)
    server.cli("upstream", "add", "paid", _provider.url, "--key-env", "PROVIDER_KEY", "--cache", "team")
    yield server
    server.admin.close()
    server.stop()
    assert "Traceback" not in server.output, server.output
    assert SERVER_KEY not in server.output


@dataclass
class Door:
    """One way to the same cache: `client` has the base URL that stands for the provider."""

    client: httpx.Client
    root: Path
    name: str | None = None
    waiting: Callable[[], int] = shared_calls.waiting_callers

    @property
    def entries(self):
        return len(list(self.root.glob("*/*.rds")))


@pytest.fixture
def transport_door(provider, tmp_path):
    with httpx.Client(base_url=provider.url, transport=CacheTransport(Cache(tmp_path / "cache")), timeout=20) as client:
        yield Door(client, tmp_path / "cache")


@pytest.fixture
def proxy_door(provider, proxy, tmp_path):
    def waiting():
        return float(re.search(r"^cacheapp_proxy_waiting (.*)", proxy.admin.get(f"{proxy.url}/metrics").text, re.M)[1])

    name = proxy.add(tmp_path / "cache")
    base_url, headers = f"{proxy.url}/proxy/{name}/open", {"Cacheapp-Token": proxy.writer}
    with httpx.Client(base_url=base_url, headers=headers, timeout=20) as client:
        yield Door(client, tmp_path / "cache", name, waiting)
    proxy.session().submit(f"/caches/{name}/unregister", follow_redirects=False)
    proxy.close_clients()


@pytest.fixture(params=["transport_door", "proxy_door"])
def door(request):
    return request.getfixturevalue(request.param)
