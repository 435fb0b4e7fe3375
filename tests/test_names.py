"""Each name has one meaning."""

import ast
from collections import defaultdict

from tests.support.samples import ROOT


def test_no_two_classes_share_a_name():
    """REST's schemas are named in the OpenAPI document, and each migration is a `Migration`."""
    places = defaultdict(list)
    for path in (ROOT / "cacheapp").rglob("*.py"):
        if not path.name.endswith("schemas.py") and path.parent.name != "migrations":
            for node in ast.parse(path.read_text("utf-8")).body:
                if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                    places[node.name].append(path.name)
    assert {name: files for name, files in places.items() if len(files) > 1} == {}
    assert places["Cache"] == ["cache.py"]
