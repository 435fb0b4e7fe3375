"""Entries, replies, keys and the rules about them. Nothing here does I/O."""
