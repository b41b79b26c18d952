"""The time limits, which the test suite cannot wait for."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..process import wait_until
from .bystander import Bystander
from .requests import (
    CHAT,
    MIB,
    Request,
    ignored,
)
from .server import Server
from .wire import head, post, receive, send

ENDLESS = {"max_new_tokens": 3000, "ignore_eos": True}
# What a client sends before it goes quiet, the limit, and the status that it gets.
SILENCES = [
    ("An idle connection", ignored(b"0"), 75, None),
    ("Unfinished headers", [head(CHAT, 0)[:-2]], 75, None),
    ("A late body", [head(CHAT, 10), b"{"], 120, 408),
    ("An import that stops sending", [head("/import_snapshot", MIB)], 120, 400),
    (
        "A stream that is not read",
        post("/generate", {"input_ids": [400], "sampling_params": ENDLESS, "stream": True}),
        120,
        None,
    ),
]


def server_end(server: Server, link: socket.socket) -> str | None:
    """How the other end of `link` appears among the server's descriptors, once it is accepted."""
    ports = f":{server.port:04X}", f":{link.getsockname()[1]:04X}"
    for row in map(str.split, Path("/proc/net/tcp").read_text().splitlines()):
        if (row[1][-5:], row[2][-5:]) == ports and row[9] != "0":
            return f"socket:[{row[9]}]"
    return None


def silences(server: Server, bystander: Bystander, faults: list[str]) -> list[list[str]]:
    def wait_out(name: str, request: Request, limit: int, status: int | None) -> list[str]:
        began = time.monotonic()
        with send(server.port, request) as link:
            wait_until(f"{name}: its acceptance", lambda: server_end(server, link))
            end = server_end(server, link)
            wait_until(f"{name}: its end", lambda: end not in server.sockets(), 2 * limit)
            waited = time.monotonic() - began
            answer = status and receive(link).status
        if answer != status or not limit <= waited <= limit + 15:
            faults.append(f"{name}: ended after {waited:.0f} s with the status {answer}")
        return [name, str(limit), f"{waited:.0f}", str(answer or "none")]

    with (
        bystander.watching(server.port, "Quiet clients"),
        ThreadPoolExecutor(len(SILENCES)) as pool,
    ):
        rows = pool.map(lambda silence: wait_out(*silence), SILENCES)
        return [["Quiet client", "Limit, s", "Closed after, s", "Status"], *rows]
