"""The warnings that a cache gives, each once."""

import os
import sys
import warnings

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class CacheWarning(UserWarning):
    """The cache could not do its part. The model call went ahead without it."""


class LegacyKeyWarning(CacheWarning):
    """A reply came from under a legacy key, whose 64-bit hash protects less against collisions."""


def warn(message: str, category: type[Warning] = CacheWarning) -> None:
    """Warn, naming the line in the user's program rather than one of ours."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
