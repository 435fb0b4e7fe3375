"""Where the templates and static files are: inside the package when installed, beside it in a checkout."""

from importlib.util import find_spec
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent
_BASE = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent

TEMPLATES = _BASE / "templates"
STATIC = _BASE / "static"

# For the API's page. As an installed app, django-ninja would be imported by every command.
_ninja = find_spec("ninja")
assert _ninja is not None
NINJA = Path(str(_ninja.origin)).parent
