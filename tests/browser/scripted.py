"""A proxy that serves a real server's page under a prefix, and answers its chats from a script."""

import contextlib
import json
import threading
from collections.abc import Iterator
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

PREFIX = "/some/prefix"
DONE = "data: [DONE]\n\n"

# A status that refuses; or pieces of a stream, and events to wait for between them.
Reply = int | list[str | threading.Event]


def chunk(content: str | None = None, *, reasoning: str | None = None, end: str | None = None, tokens: int = 1) -> str:
    choice = {"delta": {"content": content, "reasoning": reasoning}, "finish_reason": end}
    usage = {"completion_tokens": tokens, "total_tokens": tokens + 10}
    return f"data: {json.dumps({'choices': [choice], 'usage': usage})}\n\n"


def says(text: str) -> Reply:
    return [chunk(text, end="stop"), DONE]


class Proxy(ThreadingHTTPServer):
    def __init__(self, upstream: int) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.upstream = upstream
        self.url = f"http://127.0.0.1:{self.server_port}{PREFIX}/"
        self.replies: list[Reply] = []
        self.requests: list[Any] = []
        self.paths: list[str] = []
        self.documents: dict[str, Any] = {}  # By route, in place of the real server's.

    def real(self, route: str) -> Any:
        with contextlib.closing(HTTPConnection("127.0.0.1", self.upstream)) as connection:
            connection.request("GET", route)
            return json.load(connection.getresponse())

    def contents(self) -> list[str]:
        """Of the last request's messages."""
        return [message["content"] for message in self.requests[-1]["messages"]]


class Handler(BaseHTTPRequestHandler):
    server: Proxy

    def do_GET(self) -> None:
        self.server.paths.append(self.path)
        route = self.path.removeprefix(PREFIX)
        if route == self.path:
            self.answer(404, b"")
        elif route in self.server.documents:
            self.answer(200, json.dumps(self.server.documents[route]).encode())
        else:
            with contextlib.closing(HTTPConnection("127.0.0.1", self.server.upstream)) as connection:
                connection.request("GET", route, headers={"Accept": self.headers["Accept"]})
                response = connection.getresponse()
                self.answer(response.status, response.read(), *response.getheaders())

    def do_POST(self) -> None:
        assert self.path == f"{PREFIX}/v1/chat/completions"
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        reply = self.server.replies.pop(0)
        if isinstance(reply, int):
            return self.answer(reply, b"<h1>A proxy's own words</h1>")
        self.answer(200, b"", ("Content-Type", "text/event-stream"))
        with contextlib.suppress(ConnectionError):
            for piece in reply:
                if isinstance(piece, str):
                    self.wfile.write(piece.encode())
                else:
                    piece.wait()

    def answer(self, status: int, body: bytes, *headers: tuple[str, str]) -> None:
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body)


@contextlib.contextmanager
def proxying(upstream: int) -> Iterator[Proxy]:
    with Proxy(upstream) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
