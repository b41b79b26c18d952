"""A loopback proxy in front of the bucket, which now and then stalls, fails or loses an answer."""

import select
import socket
import time
from collections import Counter
from contextlib import suppress
from random import Random
from socketserver import BaseRequestHandler, ThreadingTCPServer
from threading import Event, Thread

UNAVAILABLE = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
# The longest that each fault lasts, in seconds. A replica waits 5 s for an answer.
FAULTS = {"stall": 7, "failure": 2, "lost answer": 1}
HEALTHY_SECONDS = 5, 15


class Proxy(ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 128

    def __init__(self, upstream_port: int, random: Random) -> None:
        super().__init__(("127.0.0.1", 0), Relay)
        self.upstream_port, self.random, self.tally = upstream_port, random, Counter[str]()
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.fault: str | None = None
        self.healed = 0.0
        Thread(target=self.serve_forever, daemon=True).start()

    def failed_since(self, moment: float) -> bool:
        return bool(self.fault) or self.healed >= moment

    def disturb(self, until: Event) -> None:
        until.wait(self.random.uniform(0, HEALTHY_SECONDS[0]))
        while not until.is_set():
            self.fault = self.random.choice(list(FAULTS))
            self.tally["bucket faults"] += 1
            until.wait(self.random.uniform(0.2, FAULTS[self.fault]))
            self.healed = time.monotonic()
            self.fault = None
            until.wait(self.random.uniform(*HEALTHY_SECONDS))


class Relay(BaseRequestHandler):
    server: Proxy

    def handle(self) -> None:
        client, address = self.request, ("127.0.0.1", self.server.upstream_port)
        with suppress(OSError), socket.create_connection(address) as bucket:
            for end in client, bucket:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([bucket, client], [], [])[0][0]
                data = source.recv(1 << 18)
                # A stalled write still lands afterwards, even if its sender has been killed.
                while self.server.fault == "stall":
                    time.sleep(0.05)
                if not data or (source is bucket and self.server.fault == "lost answer"):
                    return
                if source is client and self.server.fault == "failure":
                    client.sendall(UNAVAILABLE)
                    return
                (bucket if source is client else client).sendall(data)
