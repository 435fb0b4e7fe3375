"""The `cacheapp` command: its subcommands, and how they fail."""

import gc
import os
import sys

import click

from cacheapp import files
from cacheapp.cli import auditing, exchange, managing, registry, serve, team, terminal, upstreams
from cacheapp.core.errors import CacheappError

_BAD_CALL, _INTERRUPTED, _PIPE_CLOSED = 2, 130, 141


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="cacheapp")
def cacheapp() -> None:
    """Browse, share and audit caches of LLM replies.

    To look around, run `cacheapp serve --demo`. A CACHE is a registered name or a path.
    """


for _module in (serve, registry, managing, auditing, exchange, team, upstreams):
    for _command in _module.COMMANDS:
        cacheapp.add_command(_command)


def main() -> None:
    """Exit 2, with one line that names the cause, for a bad call or unusable input."""
    terminal.prepare_streams()
    try:
        status = cacheapp.main(prog_name="cacheapp", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = _BAD_CALL
    except click.ClickException as error:
        status = _fail(" ".join(error.format_message().split()))
    except click.Abort:
        status = _INTERRUPTED
    except CacheappError as error:
        status = _fail(str(error))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = _PIPE_CLOSED
    except OSError as error:
        status = _fail(str(files.failure(error, f"use {error.filename}" if error.filename else "write the output")))
    except Exception as error:
        if "django.db" not in sys.modules or not isinstance(error, sys.modules["django.db"].DatabaseError):
            raise
        status = _fail(f"The database failed: {error}.")
    gc.freeze()  # Or the interpreter would spend a tenth of a second freeing memory as it ends.
    sys.exit(status)


def _fail(message: str) -> int:
    terminal.note(f"cacheapp: {message}")
    return _BAD_CALL
