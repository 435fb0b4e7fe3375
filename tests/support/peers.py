"""The sample caches of other tools, and ways to plant things in copies of them."""

import json
import pickle
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from cacheapp.audit import auditor, inspection
from cacheapp.stores.opener import open_source, open_store
from tests.support.samples import DATA, key

# Each sample's format, and where the cache itself is inside the sample's folder.
SAMPLES = {
    "dspy": ("dspy", ""),
    "dspy-legacy": ("dspy", ""),
    "litellm": ("litellm", ""),
    "ag2": ("ag2", "41"),
    "langchain": ("langchain", ".langchain.db"),
    "inspect": ("inspect", ""),
    "inspect-legacy": ("inspect", ""),
    "promptfoo": ("promptfoo", "cache.json"),
}


def copy(sample, folder):
    return Path(shutil.copytree(DATA / "peers" / sample / "cache", folder / sample))


def expected(sample):
    return json.loads((DATA / "peers" / sample / "expected.json").read_text("utf-8"))["entries"]


def inspected(path):
    with open_store(path).reader() as reader:
        return [inspection.inspect(record) for record in reader.read_all()]


def audit(path):
    with open_source(str(path)) as source:
        return auditor.audit(source)


def messages(path, code):
    return [finding.message for finding in audit(path).findings if finding.code == code]


def sql(database, statement, *values):
    with closing(sqlite3.connect(database)) as connection, connection:
        return connection.execute(statement, values).fetchall()


def chat(text, finish="stop"):
    return {"model": "planted", "choices": [{"message": {"content": text}, "finish_reason": finish}]}


def litellm_value(text):
    return {"timestamp": 1.7e9, "response": json.dumps(chat(text))}


def plant_row(database, value, name="planted", *, pickled_key=None, filename=None):
    """A diskcache row. Bytes are stored as they are, and anything else is pickled."""
    data = value if isinstance(value, bytes | None) else pickle.dumps(value)
    statement = "INSERT INTO Cache (key, raw, store_time, mode, filename, value) VALUES (?, ?, 1.7e9, 4, ?, ?)"
    sql(database, statement, pickled_key or key(name), pickled_key is None, filename, data)
    return key(name)


class Touch:
    """Unpickling this makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")
