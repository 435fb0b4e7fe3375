"""The samples in tests/data, and ways to make more entries."""

import hashlib
import json
import shutil
import struct
from pathlib import Path

from cacheapp.core.reply import Entry, Raw, Reply
from cacheapp.formats import harnessr

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
RECORDING = DATA / "harnessr" / "recording.json"

# Put together here so that no scanner takes this file for a leak.
SECRET = "sk-" + "proj-" + "Zq7Lm2Vx9Rt4Kp8Wn3Bc6Yd1Hf5Js0Ga" * 2


def load(name):
    return json.loads((DATA / name).read_text("utf-8"))


def expected(sample):
    return load(f"harnessr/{sample}.json")


def about(text):
    return next(each for each in expected("clean") + expected("suspect") if each["about"] == text)


def copy(sample, target):
    return Path(shutil.copytree(DATA / "harnessr" / sample, target))


def key(name):
    return hashlib.sha256(str(name).encode()).hexdigest()


def path_of(root, entry_key):
    return Path(root, entry_key[:2], f"{entry_key}.rds")


def plant_bytes(root, entry_key, data):
    """Write a file as R does: with no lock, no check and a rename."""
    path = path_of(root, entry_key)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.tmp-1")
    temporary.write_bytes(data)
    temporary.replace(path)
    return entry_key


def plant(root, entry_key, text="A reply.", *, created=1_700_000_000.0, prompt=None, **reply):
    return plant_bytes(root, entry_key, harnessr.encode(Entry(entry_key, Reply(text, **reply), created, prompt)))


def snapshot(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


def entry_files(root):
    return {name: data for name, data in snapshot(root).items() if not name.startswith(".cacheapp")}


def chat_raw(message, finish="stop"):
    return Raw("chat", "application/json", json.dumps({"choices": [{"message": message, "finish_reason": finish}]}))


def rds(*items):
    """Uncompressed RDS of version 2, from 32-bit words and bytes."""
    words = (2, 0x040202, 0x020300, *items)
    return b"X\n" + b"".join(item if isinstance(item, bytes) else struct.pack(">i", item) for item in words)


def put(store, entry_key, text="A reply.", **options):
    return store.put(Entry(entry_key, Reply(text)), **options)


def text_of(store, *keys):
    found = store.lookup(*keys)
    return found and found.reply.text
