"""A real `cacheapp serve`, on loopback, with a data directory of its own."""

import html
import itertools
import os
import re
import sqlite3
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path

import httpx
import psutil

from tests.support import services
from tests.support.programs import CACHEAPP, eventually, run
from tests.support.services import settings_for

_numbers = itertools.count(1)


class Session(httpx.Client):
    """A browser without JavaScript."""

    def submit(self, url, data=None, **options):
        (csrf,) = (value for name, value in self.cookies.items() if "csrf" in name)
        return self.post(url, data={"csrfmiddlewaretoken": csrf, **(data or {})}, **options)

    def words(self, url, **options):
        return words(self.get(url, **options))


def words(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


class Server:
    def __init__(self, home, *arguments, env=None, command=None, **options):
        self.home = Path(home)
        self.env = {**settings_for(home), "PYTHONUTF8": "1", **(env or {})}
        self._log = self.home.with_name(f"{self.home.name}-{next(_numbers)}.log")
        command = command or [*CACHEAPP, "serve", "--no-browser", "--port", "0"]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)], env=os.environ | self.env, stdout=log, stderr=log, **options
            )
        self._link, self._linked_at = eventually(self._printed_link, seconds=90), time.monotonic()
        self.url = self._link.partition("/signin")[0]
        self._clients = []

    @property
    def link(self):
        """A link lasts 15 minutes, and on a slow machine a shared server lasts longer."""
        if time.monotonic() - self._linked_at > 600:
            path = re.search(r"/signin\?code=\S+", self.cli("link").stdout)[0]
            self._link, self._linked_at = self.url + path, time.monotonic()
        return self._link

    def _printed_link(self):
        assert self.process.poll() is None, self.output
        found = re.search(r"(\S+/signin\?code=\S+)\n", self.output)
        return found and found[1]

    @property
    def output(self):
        return self._log.read_text("utf-8")

    def cli(self, *arguments, **options):
        return run([*CACHEAPP, *arguments], env=self.env, **options)

    def session(self, token=None):
        """Signed in with a token, or else by the printed link."""
        session = Session(base_url=self.url, follow_redirects=True, timeout=30)
        self._clients.append(session)
        session.get("/signin" if token else self.link)
        if token:
            assert session.submit("/signin", {"token": token}).status_code == 200
        return session

    def token(self, role="admin", caches=(), name=None):
        form = {"name": name or f"token{next(_numbers)}", "role": role, "cache": list(caches)}
        return re.search(r"cacheapp_[0-9a-f]{48}", self.session().submit("/tokens", form).text)[0]

    def api(self, token=None):
        headers = {"Authorization": f"Bearer {token or self.token()}"}
        self._clients.append(httpx.Client(base_url=f"{self.url}/api/v1", headers=headers, timeout=30))
        return self._clients[-1]

    def add(self, path, **form):
        """Register a directory under a new name, and return that."""
        if not (Path(path).exists() or str(path).startswith("s3://")):
            Path(path).mkdir()
        name = f"cache{next(_numbers)}x"
        assert self.session().submit("/add", {"path": str(path), "name": name, **form}).status_code == 200
        return name

    def sql(self, statement):
        if url := self.env.get("CACHEAPP_DATABASE_URL"):
            return services.sql(url, statement)
        with closing(sqlite3.connect(self.home / "cacheapp.sqlite3", timeout=30)) as database, database:
            return database.execute(statement).fetchall()

    def database_contents(self):
        """Every byte in the data directory, or every row in PostgreSQL, whose files are not ours to scrub."""
        if "CACHEAPP_DATABASE_URL" not in self.env:
            return b"".join(path.read_bytes() for path in self.home.rglob("*") if path.is_file())
        tables = self.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        return repr([self.sql(f"SELECT * FROM {table}") for (table,) in tables]).encode()

    def kill(self):
        """SIGKILL, to its workers too."""
        main = psutil.Process(self.process.pid)
        for process in [*main.children(recursive=True), main]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def close_clients(self):
        while self._clients:
            self._clients.pop().close()

    def stop(self):
        self.close_clients()
        self.process.terminate()
        return self.process.wait(30)
