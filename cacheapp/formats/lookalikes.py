"""Recognises the files that people take for a cache, so that a refusal can say what they are."""

import os
import re
from contextlib import suppress
from itertools import islice

from cacheapp.core.errors import BadInput
from cacheapp.system import files

_INSPECT = (
    "an Inspect AI log, which records one eval and is not a cache. "
    "`inspect cache path` prints where Inspect keeps its cache."
)
_RECORD_IT = "To cache the calls, run the program under `cacheapp run`."
_SIGNS = {
    rb'\s*\{\s*"log"\s*:\s*\{': f"a HAR file, which records a browser's requests and is not a cache. {_RECORD_IT}",
    rb'\s*\{\s*"version"\s*:\s*\d+\s*,\s*"status"\s*:\s*"\w+"\s*,\s*"eval"\s*:': _INSPECT,
    rb"PK\x03\x04[\s\S]{26}(_journal/|header\.json|samples/\w+_epoch_)": _INSPECT,
    rb"interactions:\s*- ": f"a VCR cassette, which records a test's requests and is not a cache. {_RECORD_IT}",
}
_FILES_TRIED = 20


def refuse(path: str, name: str) -> None:
    """Raise `BadInput` if `path` is such a file, or a folder of them. Call it only where no cache was found."""
    inside = [each.path for each in islice(files.children(path), _FILES_TRIED)] if os.path.isdir(path) else []
    for each in filter(os.path.isfile, inside or [path]):
        with suppress(OSError):
            head = files.head(each, 512).removeprefix(b"\xef\xbb\xbf")
            if what := next((what for sign, what in _SIGNS.items() if re.match(sign, head)), None):
                subject = f"{name} holds no cache. {os.path.basename(each)}" if inside else name
                raise BadInput(f"{subject} is {what}", "no-entries")
