"""Bytes to entries and back. Every reader here is bounded and runs nothing."""
