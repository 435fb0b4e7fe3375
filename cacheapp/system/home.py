"""The folder in which cacheapp keeps what belongs to no one cache."""

import os
from pathlib import Path

import platformdirs

from cacheapp.core.errors import BadInput


def directory() -> Path:
    given = os.environ.get("CACHEAPP_HOME")
    if given is not None and not given.strip():
        raise BadInput("CACHEAPP_HOME is blank. Set it to a folder, or unset it.")
    return Path(os.path.realpath(os.path.expanduser(given or platformdirs.user_data_dir("cacheapp", appauthor=False))))
