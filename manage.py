#!/usr/bin/env python
"""Django's usual entry point, as for `makemigrations`. Its `runserver` runs `cacheapp serve`."""

import os
import sys

from django.core.management import execute_from_command_line

from cacheapp.cli.main import main

if __name__ == "__main__":
    if sys.argv[1:2] == ["runserver"]:
        address = next((word for word in sys.argv[2:] if not word.startswith("-")), "8000")
        host, _, port = address.rpartition(":")
        sys.argv[1:] = ["serve", "--no-browser", "--host", host or "127.0.0.1", "--port", port]
        main()
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "cacheapp.server.settings")
    execute_from_command_line(sys.argv)
