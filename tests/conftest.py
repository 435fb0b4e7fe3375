import os
import re
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from cacheapp.cli import context
from tests.support import samples, services
from tests.support.programs import CACHEAPP, run
from tests.support.provider import Provider
from tests.support.server import Server

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and so would every program that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _own_directories(tmp_path_factory):
    """No test, and no process that a test starts, can reach the user's data, caches or proxies."""
    base = tmp_path_factory.mktemp("user")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(
                ("CACHEAPP_", "AWS_", "OPENAI_", "ANTHROPIC_", "GOOGLE_", "GEMINI_", "AZURE_", "HF_TOKEN")
            ) or name.upper().endswith(
                ("_PROXY", "_CA_BUNDLE", "_CA_CERTS", "SSL_CERT_FILE", "SSL_CERT_DIR", "_CAINFO")
            ):
                patch.delenv(name)
        # The tests start hundreds of processes, and each would compile the package again.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        patch.setenv("CACHEAPP_HOME", str(base / "home"))
        patch.setenv("R_USER_CACHE_DIR", str(base / "r"))
        for name, value in services.AWS.items():
            patch.setenv(name, value)
        for name in ("DSPY_CACHEDIR", "INSPECT_CACHE_DIR", "PROMPTFOO_CACHE_PATH"):
            patch.setenv(name, str(base / name.lower()))
        yield


@pytest.fixture
def clean(tmp_path):
    return samples.copy("clean", tmp_path / "clean")


@pytest.fixture
def suspect(tmp_path):
    return samples.copy("suspect", tmp_path / "suspect")


@pytest.fixture
def cli(tmp_path):
    def call(*arguments, prefix=(), env=None, **options):
        env = {**services.settings_for(tmp_path / "home"), **(env or {})}
        return run([*prefix, *CACHEAPP, *arguments], env=env, cwd=tmp_path, **options)

    return call


@pytest.fixture(scope="session")
def admin(_own_directories, tmp_path_factory):
    """Starts Django in this process, on a database of its own, and gives the command line's actor.

    Import the server's modules inside the test, since they need Django started.
    """
    with pytest.MonkeyPatch.context() as patch:
        for name, value in services.settings_for(tmp_path_factory.mktemp("django")).items():
            patch.setenv(name, value)
        return context.start()


@pytest.fixture(scope="session")
def _shared_server(_own_directories, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server") / "home")
    server.admin_token = server.token(name="boss")
    yield server
    server.stop()
    assert "Traceback" not in server.output, server.output


@pytest.fixture
def server(_shared_server):
    """One server for many tests. Each registers caches of its own."""
    yield _shared_server
    session = _shared_server.session()
    for name in set(re.findall(r'href="/caches/([^/"]+)"', session.get("/").text)):
        session.submit(f"/caches/{name}/unregister", follow_redirects=False)
    _shared_server.close_clients()


@pytest.fixture
def start_server(tmp_path):
    started = []

    def start(*arguments, **options):
        started.append(Server(tmp_path / "home", *arguments, **options))
        return started[-1]

    yield start
    for each in started:
        each.stop()


@dataclass
class Served:
    """A registered cache, with an admin's REST client and browser session."""

    server: Server
    root: Path
    name: str

    def __post_init__(self):
        self.api = self.server.api(self.server.admin_token)
        self.web = self.server.session()
        self.url = f"/caches/{self.name}"

    def entry(self, key):
        return f"{self.url}/entries/{key}"

    def stats(self, *names):
        described = self.api.get(self.url).json()
        return tuple(described[name] for name in names) if len(names) > 1 else described[names[0]]

    def listed(self, **params):
        response = self.api.get(f"{self.url}/entries", params=params)
        assert response.status_code == 200, response.text
        return response.json()["items"]


@pytest.fixture
def serve(server):
    return lambda root, **form: Served(server, root, server.add(root, **form))


@pytest.fixture
def served(serve, clean):
    return serve(clean)


@pytest.fixture
def empty(serve, tmp_path):
    return serve(tmp_path / "empty")


@pytest.fixture(scope="session")
def _provider():
    provider = Provider()
    yield provider
    provider.stop()


@pytest.fixture
def provider(_provider):
    _provider.reset()
    return _provider
