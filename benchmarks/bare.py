"""The baseline for REST hits: a WSGI callable that reads the file and gunzips it."""

import os
import zlib

ROOT = os.environ["BARE_ROOT"]


def application(environ, start_response):
    with open(ROOT + environ["PATH_INFO"], "rb") as file:
        body = zlib.decompress(file.read(), wbits=31)
    start_response("200 OK", [("Content-Type", "application/octet-stream")])
    return [body]
