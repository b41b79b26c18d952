"""HTTP on a bare socket, for what no client library will do: send too much, or stop half way."""

import json
import select
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from http.client import HTTPResponse

from ..process import PATIENCE_SECONDS, Json

PIECE = 1 << 20

# What is measured comes with the API key, and the bystander is a tenant.
KEY = "key-of-the-crowd"
BYSTANDERS_KEY = "key-of-the-bystander"


@dataclass(frozen=True)
class Answer:
    status: int
    # Empty unless it is a refusal with a body.
    message: str


def head(path: str, length: int, headers: str = "", key: str = KEY) -> bytes:
    usual = f"host: localhost\r\nx-api-key: {key}\r\ncontent-length: {length}\r\n"
    return f"POST {path} HTTP/1.1\r\n{usual}{headers}\r\n".encode()


def post(path: str, body: Json | bytes, headers: str = "") -> list[bytes]:
    data = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()
    return [head(path, len(data), headers), data]


def send(port: int, parts: Iterable[bytes] = ()) -> socket.socket:
    """Like curl, it stops sending once the server has answered."""
    link = socket.create_connection(("127.0.0.1", port), PATIENCE_SECONDS)
    for part in parts:
        for start in range(0, len(part), PIECE):
            if is_answered(link):
                return link
            link.sendall(part[start : start + PIECE])
    return link


def is_answered(link: socket.socket) -> bool:
    watch = select.poll()
    watch.register(link, select.POLLIN)
    return bool(watch.poll(0))


def receive(link: socket.socket) -> Answer:
    with HTTPResponse(link) as response:
        response.begin()
        body = response.read()
    if response.status == 200 or not body:
        return Answer(response.status, "")
    failure = json.loads(body)
    return Answer(response.status, failure.get("error", failure)["message"])


def exchange(port: int, parts: Iterable[bytes]) -> Answer:
    with send(port, parts) as link:
        return receive(link)
