import pytest
import trustme

from tests.support import running
from tests.support.provider import Provider


@pytest.fixture
def root(tmp_path):
    return tmp_path / "cache"


def _starter(way, root, provider, tmp_path):
    return lambda location=root, url=provider.url, **flags: way(location, url, tmp_path, **flags)


@pytest.fixture
def command(root, provider, tmp_path):
    return _starter(running.command, root, provider, tmp_path)


@pytest.fixture
def block(root, provider, tmp_path):
    return _starter(running.block, root, provider, tmp_path)


@pytest.fixture(params=["block", "command"])
def run(request):
    """Starts a run: with `cache.run()`, and again with `cacheapp run`."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def secure(tmp_path):
    """A provider on HTTPS. `roots` is the file that a user would have named to trust it."""
    authority = trustme.CA()
    provider = Provider(authority)
    authority.cert_pem.write_to_path(tmp_path / "roots.pem")
    provider.roots = str(tmp_path / "roots.pem")
    yield provider
    provider.stop()
