"""Caching at the level of HTTP. The transports and the server's proxy are both built from these parts."""
