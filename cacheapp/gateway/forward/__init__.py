"""The forward proxy through which `cacheapp run` reaches a program's calls."""
