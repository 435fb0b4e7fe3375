"""Checks a cache without trusting it: the rules, and the report."""
