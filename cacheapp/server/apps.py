"""Registers the server with Django."""

from django.apps import AppConfig
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created

from cacheapp.server import database


class ServerConfig(AppConfig):
    name = "cacheapp.server"
    label = "cacheapp"

    def ready(self) -> None:
        connection_created.connect(_prepare)


def _prepare(connection: BaseDatabaseWrapper, **signal: object) -> None:
    if database.without_nul not in connection.execute_wrappers:
        connection.execute_wrappers.append(database.without_nul)
