"""Django's development server, with the watcher running and the sign-in link printed."""

from django.core.management.commands import runserver

from cacheapp.server import boot, home
from cacheapp.server.auth import tokens
from cacheapp.server.background.watcher import Watcher
from cacheapp.server.caches import registered


class Command(runserver.Command):
    addr: str

    def check_migrations(self) -> None:
        boot.migrate()

    def on_bind(self, server_port: int) -> None:
        address = home.public_url() or f"http://{home.bracketed(self.reachable_host())}:{server_port}"
        home.remember_address(address)
        Watcher(registered.sweep).start()
        self.stdout.write(f"Sign in: {tokens.new_link(address)}")
        self.stdout.flush()

    def reachable_host(self) -> str:
        return "127.0.0.1" if self.addr in ("0", "0.0.0.0") else str(self.addr)
