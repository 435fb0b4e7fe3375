"""The caches of other tools, which cacheapp reads and never changes. One module for each."""
