"""Checking, comparing and copying caches without trusting them."""
