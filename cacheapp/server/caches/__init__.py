"""Registered caches: adding them, looking up, changing and describing them. These functions check access."""
