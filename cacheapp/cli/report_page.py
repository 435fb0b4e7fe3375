"""An audit as one self-contained page, from the dashboard's own templates and styles."""

import base64
import hashlib
import time
from importlib.metadata import version

from django.conf import settings
from django.template import Context, Engine
from django.utils.safestring import mark_safe

from cacheapp.audit.report import Report
from cacheapp.server import home

_MOST_PER_KIND = 1_000


def render(report: Report, name: str) -> str:
    if not settings.configured:
        # Not the server's settings, which would make the data directory.
        settings.configure(USE_I18N=False)
    engine = Engine(dirs=[str(home.TEMPLATES)], builtins=["cacheapp.server.templatetags.figures"])
    style = "".join((home.STATIC / "css" / sheet).read_text("utf-8") for sheet in ("base.css", "components.css"))
    context = {
        "report": report.shortened(_MOST_PER_KIND),
        "name": name,
        "style": mark_safe(style),
        "style_hash": base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        "version": version("cacheapp"),
        "now": time.time(),
    }
    return engine.get_template("report/standalone.html").render(Context(context, use_l10n=False))
