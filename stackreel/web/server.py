"""The site of `stackreel web`: one page and the queries that it asks, on loopback only.

Other users of the host can reach loopback too, so every path begins with a secret token. It is no cookie,
because a browser sends those to every port of a host. The Host check stops DNS rebinding.
"""

import json
import re
import secrets
import select
import sys
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import unquote

import msgspec

from stackreel.client import Client
from stackreel.config.errors import StackreelError, explain
from stackreel.daemon.query.diff import compare
from stackreel.daemon.query.selection import Selection
from stackreel.daemon.query.table import execute
from stackreel.web.pages import site_page

ADDRESS = "127.0.0.1"
VIEWS = ("series", "flame", "top", "lanes", "diff")
EXPORTS = ("folded", "pprof", "speedscope", "perfetto", "reel")
# Any port, since a tunnel may have another at its far end.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Question(msgspec.Struct, forbid_unknown_fields=True):
    selection: dict[str, Any] = {}
    options: dict[str, Any] = {}
    baseline: dict[str, Any] = {}  # for a diff


class Site(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, port: int, file: str | None, daemon_socket: str | None, title: str) -> None:
        try:
            super().__init__((ADDRESS, port), _Handler)
        except OSError as error:
            raise StackreelError(
                f"cannot listen on port {port}: {error.strerror}; choose another with --port"
            ) from None
        self.file, self.daemon_socket, self.title = file, daemon_socket, title
        self.token = secrets.token_urlsafe(18)
        self.port = self.server_address[1]
        self.url = f"http://{ADDRESS}:{self.port}/{self.token}/"

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: Site
    timeout = 30

    def do_GET(self) -> None:
        path, _, question = self.path.partition("?")
        token, slash, name = path[1:].partition("/")
        if not _LOOPBACK_HOST.fullmatch(self.headers.get("Host", "")):
            self._refuse(HTTPStatus.FORBIDDEN, "this site answers only to 127.0.0.1 and localhost")
        elif not (slash and secrets.compare_digest(token.encode(), self.server.token.encode())):
            self._refuse(HTTPStatus.FORBIDDEN, "open the whole address that `stackreel web` printed")
        elif not name:
            about = {"title": self.server.title, "live": not self.server.file, "now": time.time_ns() // 1000}
            self._send(HTTPStatus.OK, "text/html; charset=utf-8", site_page(about | {"exports": EXPORTS}))
        elif name not in VIEWS + EXPORTS:
            self._refuse(HTTPStatus.NOT_FOUND, "there is no such page")
        else:
            try:
                answer = self._answer(name, msgspec.json.decode(unquote(question) or "{}", type=Question))
            except (StackreelError, msgspec.DecodeError) as error:
                self._refuse(HTTPStatus.BAD_REQUEST, str(error))
            except OSError as error:
                self._refuse(HTTPStatus.BAD_GATEWAY, explain(error))
            else:
                self._send(HTTPStatus.OK, *answer)

    def _answer(self, name: str, question: Question) -> tuple[str, bytes]:
        if name == "diff":
            before, after = (
                self._ask("diff_side", side, question.options)
                for side in (question.baseline, question.selection)
            )
            answer = compare(before, after)
        else:
            answer = self._ask(name, question.selection, question.options)
        if name in EXPORTS:
            return "application/octet-stream", answer["data"] if "data" in answer else answer["text"].encode()
        return "application/json", json.dumps(answer, separators=(",", ":")).encode()

    def _ask(self, name: str, selection: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
        if self.server.file:
            return execute(
                name, [self.server.file], Selection.from_wire(selection), options, self._check_browser
            )
        with Client(self.server.daemon_socket) as client:
            answer: dict[str, Any] = client.query(name, selection, options, self._check_browser)
            return answer

    def _check_browser(self, done: int, total: int) -> None:
        """Ends a query that the page no longer wants."""
        poll = select.poll()
        poll.register(self.connection, select.POLLRDHUP)
        if poll.poll(0):
            raise ConnectionAbortedError

    def _refuse(self, status: HTTPStatus, reason: str) -> None:
        self._send(status, "text/plain; charset=utf-8", reason.encode(errors="replace"))

    def _send(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
        self.send_response(status)
        for header in (_HEADERS | {"Content-Type": content_type, "Content-Length": str(len(body))}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Nothing: each path has the token in it."""
