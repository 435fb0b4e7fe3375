"""Each test fails when a library changes an internal that a module marked LIBRARY INTERNALS relies on."""

import ast
import inspect
import io
import sys
import tarfile
import threading
import zipfile
from types import SimpleNamespace

import httpx
import pytest
from granian import Granian

from cacheapp import Cache
from cacheapp.stores import archive, s3
from cacheapp.transfer.zipstream import ZipStream
from tests.support.samples import ROOT

SOURCES = {path: path.read_text("utf-8") for path in (ROOT / "cacheapp").rglob("*.py")}
# Despite their underscores, these are the documented API of named tuples, Django's models, `os` and `sys`.
DOCUMENTED = {"_replace", "_asdict", "_fields", "_make", "_meta", "_exit", "_getframe"}


def private_names(text, context):
    nodes = ast.walk(ast.parse(text))
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, context)}
    return {name for name in names if name.startswith("_") and not name.startswith("__")}


def defined_names(text):
    nodes = list(ast.walk(ast.parse(text)))
    named = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return named | assigned | private_names(text, ast.Store)


def reaches_inside(text, ours):
    """Whether a module uses a private name that is not ours, or a member that a library's types do not declare."""
    return bool(private_names(text, ast.Load) - ours - DOCUMENTED) or "type: ignore[attr-defined" in text


def test_every_module_that_reaches_inside_a_library_says_so():
    ours = set().union(*map(defined_names, SOURCES.values()))
    assert reaches_inside("client._mounts.clear()", ours - {"_mounts"})
    inside = {path.name for path, text in SOURCES.items() if reaches_inside(text, ours)}
    assert {"archive.py", "sdk_clients.py"} <= inside
    assert inside <= {path.name for path, text in SOURCES.items() if "LIBRARY INTERNALS" in text}


def test_tarfile_keeps_its_members_only_where_we_look():
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as written:
        for name in "abc":
            written.addfile(tarfile.TarInfo(name))
    data.seek(0)
    with tarfile.open(fileobj=data, mode="r:") as tar:
        names = [member.name for member in archive._tar_members(tar, SimpleNamespace(ended=True))]
        held = [name for name, value in vars(tar).items() if isinstance(value, list | dict | set) and value]
    assert (names, held) == (["a", "b", "c"], [])


def test_an_sdk_client_passes_for_httpxs_and_takes_a_timeout():
    client = Cache.in_memory().http_client()
    client.timeout = 7
    assert (isinstance(client, httpx.Client), client.timeout) == (True, httpx.Timeout(7))


def test_zipfile_keeps_its_members_only_where_we_look():
    stream = ZipStream()
    data = b"".join([*stream.add("a", [b"1"], compress=True), *stream.add("b", [b"2"], compress=False)])
    held = [name for name, value in vars(stream._archive).items() if isinstance(value, list | dict | set) and value]
    with zipfile.ZipFile(io.BytesIO(data + b"".join(stream.finish()))) as made:
        assert (held, [made.read(name) for name in made.namelist()]) == ([], [b"1", b"2"])
    stream.close()


def test_granian_has_the_members_that_we_override():
    assert isinstance(Granian("module:application").main_loop_interrupt, threading.Event)
    source = "".join(inspect.getsource(each) for each in Granian.__mro__ if each.__module__.startswith("granian"))
    for use in (
        "self.startup(",
        "self.interrupt_signal = True",
        "self.signal_handler_reload",
        "self.main_loop_interrupt.wait(",
    ):
        assert use in source
    assert callable(Granian.signal_handler_interrupt)


def test_obstore_has_one_native_module_and_panics_by_the_name_that_we_know():
    store = pytest.importorskip("obstore.store")
    loaded = {name: getattr(module, "__file__", None) or "" for name, module in sys.modules.items()}
    native = [name for name, path in loaded.items() if name.startswith("obstore") and path.endswith((".so", ".pyd"))]
    assert native == [s3._NATIVE]
    with pytest.raises(BaseException, match="Invalid") as raised:
        store.S3Store("bucket", endpoint="http://127.0.0.1:9/a b", client_options={"allow_http": True}).head("x")
    assert s3.is_panic(raised.value)
