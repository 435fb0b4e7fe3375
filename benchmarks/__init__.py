"""Measures cacheapp beside a baseline from the same run. See docs/performance.md."""
