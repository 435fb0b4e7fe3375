"""A stand-in for every model provider, on loopback."""

import json
import selectors
import ssl
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import replies

ENDINGS = {
    "/chat/completions": "chat",
    "/completions": "completions",
    "/responses": "responses",
    "/embeddings": "embeddings",
    "/messages": "anthropic",
    "Content": "gemini",
    "/api/chat": "ollama",
    "/converse": "bedrock",
    "/converse-stream": "bedrock",
}
BREAK = object()
"""Among a script's chunks: drop the connection. A `threading.Event` there is waited for."""


@dataclass
class Script:
    chunks: list
    content_type: str = replies.JSON
    status: int = 200
    headers: dict = field(default_factory=dict)
    before: threading.Event | None = None


@dataclass
class Received:
    method: str
    path: str
    headers: dict
    body: bytes
    left: bool = False


class Provider(ThreadingHTTPServer):
    """Unless a script is queued, it answers "Reply N." to its Nth call, in the API that the path names."""

    request_queue_size = 2048

    def __init__(self, authority=None):
        """With a `trustme.CA`, it speaks HTTPS."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"{'localhost' if authority else '127.0.0.1'}:{self.server_port}"
        self.url = f"{'https' if authority else 'http'}://{self.address}"
        if authority:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("localhost").configure_cert(context)
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.lock = threading.Lock()
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def reset(self):
        self.calls, self.scripts, self.gate = [], [], None
        self.says, self.asked = {}, []
        self.text = lambda: f"Reply {len(self.calls)}."

    def will_send(self, body, content_type=None, **more):
        """`body` is JSON, bytes, or a list of a stream's chunks."""
        if isinstance(body, list):
            self.scripts.append(Script(body, content_type or replies.SSE, **more))
        else:
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.scripts.append(Script([data], content_type or replies.JSON, **more))

    def script_for(self, call):
        with self.lock:
            self.calls.append(call)
            if self.scripts:
                return self.scripts.pop(0)
            text = self.text()
        path = call.path.partition("?")[0]
        api = next((api for ending, api in ENDINGS.items() if path.endswith(ending)), "chat")
        if b'"stream":true' in call.body.replace(b" ", b"") or ":stream" in path or path.endswith("-stream"):
            chunks = getattr(replies, f"{api}_events")(text)
            return Script(
                chunks, {"ollama": replies.LINES, "bedrock": replies.FRAMES}.get(api, replies.SSE), before=self.gate
            )
        return Script([json.dumps(getattr(replies, api)(text)).encode()], before=self.gate)

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        call = Received(self.command, self.path, {name.lower(): value for name, value in self.headers.items()}, body)
        script = self.server.script_for(call)
        self.close_connection = True
        if script.before and not self._wait(script.before, call):
            return
        self.send_response(script.status)
        for name, value in {
            "content-type": script.content_type,
            "transfer-encoding": "chunked",
            **script.headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in [*script.chunks, b""]:
            if chunk is BREAK or (isinstance(chunk, threading.Event) and not self._wait(chunk, call)):
                return
            if isinstance(chunk, bytes):
                try:
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
                except ConnectionError:
                    call.left = True
                    return
        self.close_connection = False

    def do_GET(self):
        """What a run asks to learn which weights are served is no call, and takes no script."""
        path = self.path.partition("?")[0]
        if not path.endswith(("/v1/models", "/props", "/api/tags", "/info", "/lora-adapters")):
            return self.do_POST()
        self.server.asked.append(path)
        body = json.dumps(self.server.says.get(path, {"object": "list", "data": []})).encode()
        self.send_response(statuses.pop(0) if (statuses := self.server.says.get("statuses")) else 200)
        self.send_header("content-type", replies.JSON)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
        return None

    do_DELETE = do_POST

    def _wait(self, event, call):
        """False if the caller hangs up first."""
        deadline = time.monotonic() + 60
        while not event.wait(0.05) and time.monotonic() < deadline:
            if _is_readable(self.connection):
                call.left = True
                return False
        return True

    def log_message(self, *arguments):
        """Quiet."""


def _is_readable(connection):
    with selectors.PollSelector() if hasattr(selectors, "PollSelector") else selectors.SelectSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        return bool(selector.select(0))
