"""Recordings of runs that are attached to a cache."""
