"""Each test fails when a library changes an internal that a module marked LIBRARY INTERNALS relies on."""

import inspect
import io
import sys
import threading
import zipfile

import pytest
from granian import Granian

from cacheapp.stores import s3
from cacheapp.transfer.zipstream import ZipStream
from tests.support.samples import ROOT


def test_these_are_all_the_marked_modules():
    sources = (ROOT / "cacheapp").rglob("*.py")
    marked = {path.stem for path in sources if "LIBRARY INTERNALS" in path.read_text("utf-8")}
    assert marked == {"callers", "clients", "s3", "webserver", "zipstream"}


def test_zipfile_keeps_its_members_only_where_we_look():
    stream = ZipStream()
    data = b"".join([*stream.add("a", [b"1"], compress=True), *stream.add("b", [b"2"], compress=False)])
    held = [name for name, value in vars(stream._archive).items() if isinstance(value, list | dict | set) and value]
    with zipfile.ZipFile(io.BytesIO(data + b"".join(stream.finish()))) as archive:
        assert (held, [archive.read(name) for name in archive.namelist()]) == ([], [b"1", b"2"])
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
