"""A proxy that passes an agent's requests on unchanged, and keeps them with their replies."""

import json
import re
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from ..process import PATIENCE_SECONDS, Failure, Json, Process


@dataclass
class Exchange:
    path: str
    request: Json
    status: int
    reply: bytes = b""

    @property
    def reuse(self) -> Json:
        """What the server says that it reused and computed."""
        reports = re.findall(rb'"reuse":(\{.*?\})', self.reply)
        if not reports:
            raise Failure(f"{self.path} gave no reuse report: {self.reply[-500:]!r}")
        report: Json = json.loads(reports[-1])
        return report


class Recorder(ThreadingHTTPServer):
    """Its address stays the same while the server behind it restarts."""

    def __init__(self, target: Process) -> None:
        super().__init__(("127.0.0.1", 0), Relay)
        self.target = target
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.exchanges: list[Exchange] = []
        Thread(target=self.serve_forever, daemon=True).start()


class Relay(BaseHTTPRequestHandler):
    server: Recorder

    def relay(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with closing(
            HTTPConnection("127.0.0.1", self.server.target.port, PATIENCE_SECONDS)
        ) as link:
            link.request(self.command, self.path, body, dict(self.headers))
            response = link.getresponse()
            exchange = Exchange(self.path, json.loads(body or "{}"), response.status)
            if self.command == "POST":
                self.server.exchanges.append(exchange)
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            while chunk := response.read1():
                exchange.reply += chunk
                try:
                    self.wfile.write(chunk)
                except ConnectionError:
                    # An agent may exit without waiting for a side request.
                    return

    do_GET = do_HEAD = do_POST = relay
