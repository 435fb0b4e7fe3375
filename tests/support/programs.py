"""Runs real programs: the `cacheapp` command, R, and others that a machine may lack."""

import functools
import os
import shutil
import subprocess
import sys
import time

import pytest

CACHEAPP = [sys.executable, "-m", "cacheapp"]


def missing(reason):
    """A developer's machine may lack a program. CI may not."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require(*names):
    return next(filter(None, map(shutil.which, names)), None) or missing(f"{names[0]} is not installed")


@functools.cache
def _loads(*command):
    return subprocess.run(command, capture_output=True).returncode == 0


def require_r(*packages, **least_versions):
    """The path of Rscript, if it can load these packages."""
    program = require("Rscript")
    checks = [f"library({name})" for name in ("base", *packages)]
    checks += [f"stopifnot(packageVersion('{name}') >= '{version}')" for name, version in least_versions.items()]
    return program if _loads(program, "--vanilla", "-e", ";".join(checks)) else missing(f"R fails one of {checks}")


def require_node():
    return require("node")


def require_ruby(*libraries):
    program = require("ruby")
    loaded = _loads(program, *(f"-r{name}" for name in libraries), "-e", "")
    return program if loaded else missing(f"Ruby cannot load {', '.join(libraries)}")


def run(command, *, env=None, status=0, **options):
    options.setdefault("input", "")
    done = subprocess.run(
        list(map(str, command)),
        env={**os.environ, "PYTHONUTF8": "1", **(env or {})},
        capture_output=True,
        encoding="utf-8",
        timeout=300,
        **options,
    )
    assert status is None or done.returncode == status, f"Exit {done.returncode}\n{done.stdout}{done.stderr}"
    return done


def run_python(code, *arguments, **options):
    return run([sys.executable, "-c", code, *arguments], **options)


def run_r(code, *arguments, env=None):
    """`args` holds the arguments."""
    command = [require_r(), "--vanilla", "-", *arguments]
    return run(command, input=f"args <- commandArgs(TRUE)\n{code}\n", env={"LC_ALL": "C.UTF-8", **(env or {})}).stdout


def without_root_powers():
    """A prefix for a command that must obey file permissions, even when the tests run as root."""
    if sys.platform == "win32":
        pytest.skip("needs POSIX permissions")
    if os.geteuid() != 0:
        return []
    prefix = [require("setpriv"), "--bounding-set=-dac_override,-dac_read_search"]
    return prefix if _loads(*prefix, "true") else missing("setpriv cannot drop root's powers here")


def resource_limit(name, most):
    """For `preexec_fn`. A limit on file size makes writes fail as a full disk does."""
    resource = pytest.importorskip("resource")
    return lambda: resource.setrlimit(getattr(resource, name), (most, most))


def refusal(done):
    """The one line of a command that refused its input."""
    assert done.returncode == 2, done.stdout + done.stderr
    (line,) = done.stderr.strip().splitlines()
    return line


def eventually(check, seconds=45):
    """Only a check that starts after the deadline can fail it, so a slow answer does not."""
    deadline = time.monotonic() + seconds
    while True:
        is_last = time.monotonic() >= deadline
        if result := check():
            return result
        assert not is_last, "it never came true"
        time.sleep(0.05)


def texts_in_r(archive, folder):
    """The replies in a zip, sorted, as R reads them."""
    script = """
    files <- grep("/[0-9a-f]{2}/[0-9a-f]{64}[.]rds$", unzip(args[1], exdir = args[2]), value = TRUE)
    writeLines(sort(vapply(files, function(file) readRDS(file)$result$text, "")))
    """
    return run_r(script, archive, folder / "unpacked").splitlines()
