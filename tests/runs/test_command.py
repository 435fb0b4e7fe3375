"""`cacheapp run` as a command: its status, terminal, signals and cache."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import certifi
import psutil
import pytest

from cacheapp.gateway.forward.placeholders import key_variables
from tests.support import samples, services
from tests.support.asks import ASK, CHAT
from tests.support.programs import CACHEAPP, eventually, refusal, run_python
from tests.support.samples import SECRET

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
ASKER = f"""
import sys, urllib.request
try:
    print(urllib.request.urlopen(sys.argv[1] + "{CHAT}", b'{json.dumps(ASK)}').status)
except OSError:
    print("swallowed")
"""


def test_the_command_keeps_its_input_output_and_status(cli, tmp_path):
    code = "import sys; print(sys.stdin.read(), sys.argv[1:]); sys.exit(7)"
    done = cli("run", "--", sys.executable, "-c", code, "--offline", input="in", status=7)
    assert (done.stdout, "exit status 7 before it made a model call" in done.stderr) == ("in ['--offline']\n", True)
    assert json.loads(cli("runs", "llm-cache", "--json").stdout)[0]["exit_status"] == 7
    assert "was not found" in cli("run", "no-such-program", status=127).stderr
    assert not (tmp_path / "home").exists() or "CACHEAPP_DATABASE_URL" in services.settings_for(tmp_path / "home")


def test_no_thread_is_still_loading_when_a_short_run_exits(tmp_path):
    """One that is inside OpenSSL at exit crashes the process, but only now and then."""
    code = """
import atexit, runpy, threading
atexit.register(lambda: print([each.name for each in threading.enumerate() if each.name != "run-heartbeat"]))
runpy.run_module("cacheapp", run_name="__main__")
"""
    (roots := tmp_path / "roots.pem").write_bytes(Path(certifi.where()).read_bytes() * 8)
    env = {"SSL_CERT_FILE": str(roots), "CACHEAPP_HOME": str(tmp_path / "home")}
    done = run_python(code, "run", sys.executable, "-c", "exit(7)", env=env, cwd=tmp_path, status=7)
    assert done.stdout == "['MainThread']\n"


def test_an_offline_miss_gives_3_although_the_program_swallowed_it(cli, provider, tmp_path):
    done = cli("run", "--offline", sys.executable, "-c", ASKER, provider.url, status=3)
    assert (done.stdout, provider.calls, (tmp_path / "llm-cache").exists()) == ("swallowed\n", [], False)


def test_draws_are_counted_across_child_processes(cli, provider, tmp_path):
    code = "import subprocess, sys; [subprocess.run([sys.executable, '-c', *sys.argv[1:]]) for _ in 'ab']"
    done = cli("run", sys.executable, "-c", code, ASKER, provider.url, env={"CACHEAPP_LOCATION": "elsewhere"})
    assert ("2 calls: 0 hits, 2 new replies" in done.stderr, len(list(tmp_path.glob("elsewhere/*/*.rds")))) == (True, 2)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--offline", "--refresh"], "Choose one"),
        (["--alias", "local"], "HOST[:PORT]=NAME"),
        (["--host", "a b"], "not a host"),
        (["--report", "no/such/folder.json"], "Cannot write the report"),
        (["--cache", "s3x://a/b"], "s3x://"),
    ],
)
@pytest.mark.slow
def test_a_bad_flag_is_refused_before_the_command_starts(cli, tmp_path, flags, cause):
    assert cause in refusal(cli("run", *flags, sys.executable, "-c", "open('ran', 'w')", status=2))
    assert {path.name for path in tmp_path.iterdir()} <= {"home"}


@pytest.mark.slow
def test_a_registered_caches_own_settings_decide(cli, command, root, tmp_path):
    env = services.settings_for(tmp_path / "home")
    root.mkdir()
    cli("add", root, "--name", "team")
    with command("team", env=env) as inside:
        inside.ask()
    assert ("team is set to keep no prompts" in inside.summary, '"prompt": null' in cli("export", root).stdout) == (
        True,
        True,
    )
    cli("add", root, "--untrusted")
    assert "not trusted" in refusal(cli("run", "--cache", root, sys.executable, status=2))


@pytest.mark.slow
def test_a_name_means_what_it_does_to_other_commands_and_the_default_is_a_folder_here(cli, tmp_path):
    program = [sys.executable, "-c", "pass"]
    for name in ("evals", "llm-cache"):
        samples.plant(tmp_path / "far" / name, samples.key(1))
        cli("add", tmp_path / "far" / name)
    (tmp_path / "evals").mkdir()
    (tmp_path / "evals/eval.py").touch()
    cli("run", "--cache", "evals", *program)
    cli("run", *program)
    recorded = {path.parents[2].relative_to(tmp_path).as_posix() for path in tmp_path.rglob(".cacheapp/runs/*.json")}
    assert recorded == {"far/evals", "llm-cache"}
    samples.plant(tmp_path / "evals", samples.key(2))
    assert "names both" in refusal(cli("run", "--cache", "evals", *program, status=2))


@pytest.mark.slow
def test_a_remote_is_found_by_name_and_obeys_its_own_settings(cli, command, tmp_path):
    samples.plant(tmp_path / "far/team", samples.key(1))
    cli("add", tmp_path / "far/team")
    with command(env=services.settings_for(tmp_path / "home"), remote=["team"]) as inside:
        inside.ask()
    assert [json.loads(line)["prompt"] for line in cli("export", "team").stdout.splitlines()] == [None, None]
    for typo in ("taem", "./far/taem"):
        assert f"no cache named {typo}" in refusal(cli("run", "--remote", typo, sys.executable, status=2))
    cli("add", tmp_path / "far/team", "--untrusted")
    assert "not trusted" in refusal(cli("run", "--remote", "far/team", sys.executable, status=2))


@pytest.mark.slow
def test_cache_control_that_a_library_sends_is_the_providers_business(command, provider):
    for _ in range(2):
        with command() as inside:
            answers = [inside.ask(headers={"cache-control": each}) for each in ("no-store", "no-cache")]
        assert answers == ["Reply 1.", "Reply 2."]
    assert provider.calls[0].headers["cache-control"] == "no-store"


@pytest.mark.slow
def test_offline_a_program_finds_the_keys_that_it_found_when_it_was_recorded(command):
    unset = dict.fromkeys(key_variables(os.environ), "")
    with command(env=unset | {"ANTHROPIC_API_KEY": "real"}) as inside:
        inside.ask()
    with command(env=unset, offline=True) as replay:
        assert key_variables(replay.env) == ["ANTHROPIC_API_KEY"]
    with command(env=unset) as inside:
        inside.ask()
    with command(env=unset, offline=True) as replay:
        assert {"OPENAI_API_KEY", "ANTHROPIC_API_KEY"} < set(key_variables(replay.env))


@pytest.mark.slow
def test_no_secret_in_a_flag_is_recorded_or_printed(command, root):
    with command(host=["https://bob:hunter2pass@llm.test"], mask=[SECRET]) as inside:
        inside.ask()
    kept = inside.summary.encode() + b"".join(samples.snapshot(root).values())
    assert (b"hunter2pass" in kept, SECRET.encode() in kept) == (False, False)
    assert inside.report["flags"]["host"] == ["https://llm.test"]


@pytest.mark.slow
def test_a_cache_goes_on_keeping_requests_once_it_is_browsed(cli, block, command, root, tmp_path):
    with block() as first:
        first.ask()
    cli("add", root)
    with command(env=services.settings_for(tmp_path / "home"), refresh=True) as second:
        second.ask()
    assert "Requests are kept" in second.summary


@pytest.mark.slow
def test_a_frozen_cache_replays_and_changes_no_byte(cli, block, command, root):
    with block() as first:
        first.ask()
    cli("freeze", root)
    before = samples.snapshot(root)
    with command() as second:
        assert [second.ask(), second.ask()] == ["Reply 1.", "Reply 2."]
    assert (samples.snapshot(root), "1 call not stored (frozen" in second.summary) == (before, True)


@pytest.mark.slow
@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_signal_loses_no_reply_and_leaves_no_process_or_file(cli, command, provider, root, name):
    with ThreadPoolExecutor(1) as pool, command() as first:
        first.ask()
        provider.gate = threading.Event()
        pool.submit(first.ask)
        eventually(lambda: len(provider.calls) == 2)
        started = psutil.Process(first.process.pid).children(recursive=True)
        first.process.send_signal(getattr(signal, name))
        first.process.wait()
        eventually(lambda: not any(map(is_alive, started)))
    assert (first.status, Path(first.env["SSL_CERT_FILE"]).parent.exists()) == (-getattr(signal, name), False)
    (listed,) = json.loads(cli("runs", root, "--json").stdout)
    assert (listed["misses"], listed["ended"] is None) == (1, name == "SIGKILL")
    provider.gate = None
    with command() as second:
        assert [second.ask(), second.ask()] == ["Reply 1.", "Reply 3."]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@posix
def test_on_a_terminal_the_command_reads_it_and_gets_ctrl_c_once(tmp_path):
    code = """
import signal, time
count = []
signal.signal(signal.SIGINT, lambda *_: print("interrupted", count.append(1) or len(count)))
print("ready")
print("read", input(), len(count))
"""
    ours, theirs = os.openpty()
    line = [*CACHEAPP, "run", sys.executable, "-c", code]
    with subprocess.Popen(line, cwd=tmp_path, pass_fds=[theirs], preexec_fn=lambda: os.login_tty(theirs)) as process:
        shown = b""
        for wanted, typed in ((b"ready", b"\x03"), (b"interrupted", b"seven\n"), (b"No model call", b"")):
            while wanted not in shown:
                shown += os.read(ours, 1000)
            os.write(ours, typed)
    os.close(ours)
    os.close(theirs)
    assert (b"read seven 1" in shown, process.returncode) == (True, 0)
