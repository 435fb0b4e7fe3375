"""What the tests share: sample files, real processes and a real server."""
