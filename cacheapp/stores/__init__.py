"""Where entries live: a folder, a bucket, a server, memory, or another tool's files. `opener` gives the store."""
