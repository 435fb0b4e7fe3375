#!/usr/bin/env python
"""Django's usual entry point: `python manage.py migrate`, then `python manage.py runserver`."""

import os
import sys

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "cacheapp.server.settings")
    execute_from_command_line(sys.argv)
