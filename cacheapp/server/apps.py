"""Registers the server with Django."""

from django.apps import AppConfig


class ServerConfig(AppConfig):
    name = "cacheapp.server"
    label = "cacheapp"
