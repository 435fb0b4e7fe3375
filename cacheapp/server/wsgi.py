"""The WSGI application. It serves requests; whoever runs it also runs `services.watcher`."""

from django.core.handlers.wsgi import WSGIHandler

from cacheapp.server import boot


def _load() -> WSGIHandler:
    boot.setup()
    from cacheapp.server.services.ledger import ledger

    # Now, and not at the first count: its thread is also what ends a worker whose server was killed.
    ledger.start()
    return WSGIHandler()


application = _load()
