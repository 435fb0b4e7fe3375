"""The WSGI application. It serves requests; whoever runs it also runs `services.watcher`."""

from django.core.handlers.wsgi import WSGIHandler

from cacheapp.server import boot

boot.setup()
application = WSGIHandler()
