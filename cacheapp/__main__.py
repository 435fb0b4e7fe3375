"""`python -m cacheapp`, for when the `cacheapp` command is not on the PATH."""

from cacheapp.cli.main import main

if __name__ == "__main__":
    main()
