"""A small entry never makes a huge page."""

import json

import pytest

from cacheapp.core.reply import Raw
from tests.support import replies
from tests.support.samples import key, plant


def _nested_tool_call():
    arguments = "[" * 60 + ",".join(["0"] * 60_000) + "]" * 60
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"text": "", "raw": Raw("chat", replies.JSON, json.dumps(replies.chat("", "tool_calls", tool_calls=[call])))}


SWELLING = {
    "references": {"text": "[r] " * 6200 + "\n\n[r]: http://e.example/" + "a" * 25000},
    "a sparse table": {"text": "|a" * 5000 + "|\n" + "|-" * 5000 + "|\n" + "|b\n" * 5000},
    "soft hyphens": {"text": "a\u00ad" * 200_000},
    "nested JSON": {"text": "[" * 60 + ",".join(["0"] * 60_000) + "]" * 60},
    "a nested tool call": _nested_tool_call(),
}


@pytest.mark.parametrize("kind", SWELLING)
@pytest.mark.slow
def test_no_view_of_an_entry_swells(empty, kind):
    plant(empty.root, key(1), **SWELLING[kind])
    for view in ("", "markdown", "text", "json"):
        page = empty.web.get(empty.entry(key(1)), params={"view": view})
        assert (page.status_code, len(page.content) < 2_000_000) == (200, True), view
