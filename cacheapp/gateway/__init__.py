"""Caches an HTTP exchange with a model provider. The transports and the server's proxy are built on it."""
