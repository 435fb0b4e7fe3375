"""Each name has one meaning."""

import ast
from collections import defaultdict

from tests.support.samples import ROOT

SOURCES = [path for path in (ROOT / "cacheapp").rglob("*.py") if path.parent.name != "migrations"]


def twins(sources):
    """The public classes that are defined more than once, with their files."""
    places = defaultdict(list)
    for name, text in sources:
        for node in ast.parse(text).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                places[node.name].append(name)
    return {name: files for name, files in places.items() if len(files) > 1}


def test_no_two_classes_share_a_name():
    sources = [(path.name, path.read_text("utf-8")) for path in SOURCES]
    assert twins(sources) == {}
    assert twins([*sources, ("twin.py", "class Reply: ...")]) == {"Reply": ["reply.py", "twin.py"]}
