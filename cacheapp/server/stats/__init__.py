"""Hits, misses, writes and savings: gathering them, and their history."""
