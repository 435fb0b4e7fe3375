"""The `cacheapp` command: its subcommands, and how they fail."""

import gc
import os
import sys
from importlib import import_module
from types import ModuleType

import click

from cacheapp.cli import terminal
from cacheapp.core.errors import CacheappError
from cacheapp.system import os_errors

_BAD_CALL, _INTERRUPTED, _PIPE_CLOSED = 2, 130, 141
_COMMANDS = {
    "run": "run",
    "runs": "runs why",
    "serve": "serve",
    "caches": "add remove list index stats",
    "manage": "freeze unfreeze trust clear delete restore trash prune",
    "audit": "audit",
    "verify": "verify",
    "transfer": "export import diff",
    "sync": "push pull",
    "retention": "limit",
    "prices": "price",
    "tokens": "token link",
    "upstreams": "upstream",
}
_MODULES = {command: module for module, commands in _COMMANDS.items() for command in commands.split()}
_TASKS = {
    "Run a program": "run runs why",
    "Look at a cache": "serve stats diff",
    "Check a cache": "audit verify trust",
    "Share and publish": "push pull export import freeze unfreeze",
    "Remove and restore": "delete prune clear limit trash restore",
    "Set up a server": "add remove list index token link upstream price",
}


def _load(module: str) -> ModuleType:
    """Importing makes many objects and no garbage, so the collector would only slow it."""
    gc.disable()
    try:
        return import_module(f"cacheapp.cli.{module}")
    finally:
        gc.freeze()
        gc.enable()


class _LazyGroup(click.Group):
    """Imports only the module of the command that is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULES)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _MODULES))
        for task, names in _TASKS.items():
            commands = filter(None, (self.get_command(ctx, name) for name in names.split()))
            with formatter.section(task):
                formatter.write_dl([(f"{each.name:{width}}", each.get_short_help_str(120)) for each in commands])

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        # For a mistyped name, every command is loaded so that click can suggest one.
        for module in [_MODULES[name]] if name in _MODULES else _COMMANDS:
            for value in vars(_load(module)).values():
                if isinstance(value, click.Command) and value.name in _COMMANDS[module].split():
                    self.add_command(value)
        return self.commands.get(name)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="cacheapp")
def cacheapp() -> None:
    """Browse, share and audit caches of LLM replies.

    `cacheapp run -- COMMAND` makes a rerun free and identical. To look around, run `cacheapp serve --demo`.
    A CACHE is a registered name, a path, s3://bucket/prefix, or a server's cache such as https://host/team.
    """


def main() -> None:
    """Exit 2, with one line that names the cause, for a bad call or unusable input."""
    terminal.prepare_streams()
    try:
        status = cacheapp.main(prog_name="cacheapp", standalone_mode=False, windows_expand_args=False)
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
        status = _fail(
            str(os_errors.translate(error, f"use {error.filename}" if error.filename else "write the output"))
        )
    except Exception as error:
        if "django.db" not in sys.modules or not isinstance(error, sys.modules["django.db"].DatabaseError):
            raise
        status = _fail(f"The database failed: {error}.")
    gc.freeze()  # Or the interpreter would spend a tenth of a second freeing memory as it ends.
    sys.exit(status)


def _fail(message: str) -> int:
    terminal.note(f"cacheapp: {message}")
    return _BAD_CALL
