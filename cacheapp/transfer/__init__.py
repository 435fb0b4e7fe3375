"""Moves entries between caches and files: import, export and comparison."""
