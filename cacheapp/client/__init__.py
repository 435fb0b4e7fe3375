"""The cache that Python programs call."""
