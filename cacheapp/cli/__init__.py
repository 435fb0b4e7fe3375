"""The `cacheapp` command."""
