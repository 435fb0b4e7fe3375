"""What runs inside the user's program under `cacheapp run`.

The run copies this package to a temporary folder, since the program's Python may be old and may lack cacheapp. So it
uses only the standard library, and imports its own modules by relative names. No failure here may break the program.
"""
