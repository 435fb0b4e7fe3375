"""The caches of other tools. One module for each."""
