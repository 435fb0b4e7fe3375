"""Where entries live: in memory, in a directory or on a server."""
