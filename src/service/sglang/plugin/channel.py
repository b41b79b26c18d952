"""The socket on which snapserve calls. Threads move the bytes, and the scheduler does the rest
between two passes.

A connection carries one call and its answer. Each is a frame of JSON, and then its pieces in any
order. A frame starts with its number and its length, each of eight bytes.
"""

import json
import os
import socket
import socketserver
import struct
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from sglang.srt.managers.scheduler import Scheduler

from .cache import Cache

HEADER = struct.Struct("<QQ")
Json = dict[str, Any]
T = TypeVar("T")


class Errands:
    """Work for the scheduler's thread."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.queue: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self.bell = os.eventfd(0, os.EFD_SEMAPHORE)
        if sleeper := getattr(scheduler.idle_sleeper, "poller", None):
            sleeper.register(self.bell)
        process = scheduler.process_input_requests

        def process_and_run(requests: object) -> None:
            process(requests)
            self.run()

        scheduler.process_input_requests = process_and_run

    def ask(self, work: Callable[[], T]) -> T:
        outcome: Future[T] = Future()
        os.eventfd_write(self.bell, 1)
        self.queue.put((work, outcome))
        return outcome.result()

    def run(self) -> None:
        for _ in range(self.queue.qsize()):
            work, outcome = self.queue.get()
            os.eventfd_read(self.bell)
            # An error may have left the cache half changed, so it ends SGLang, which is restarted.
            outcome.set_result(work())


class Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, path: Path, scheduler: Scheduler, cache: Cache) -> None:
        super().__init__(str(path), Handler)
        self.errands = Errands(scheduler)
        self.cache = cache

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Handler(socketserver.BaseRequestHandler):
    server: Server

    def handle(self) -> None:
        # snapserve hangs up if it cannot use a piece, and reports that itself.
        with suppress(EOFError, ConnectionError):
            reply, pieces = self.answer(*json.loads(receive(self.request)[1]))
            for number, frame in enumerate([memoryview(json.dumps(reply).encode()), *pieces]):
                self.request.sendall(HEADER.pack(number, len(frame)))
                self.request.sendall(frame)

    def answer(self, prefix: Json, call: Json) -> tuple[object, list[memoryview]]:
        ask, cache = self.server.errands.ask, self.server.cache
        if "take" in call:
            return ask(lambda: cache.take(**prefix, **call["take"]))
        if "put" in call:
            frames = dict(receive(self.request) for _ in range(call["put"]["pieces"]))
            pieces = [frames[number] for number in range(len(frames))]
            return ask(lambda: cache.put(**prefix, bounds=call["put"]["bounds"], pieces=pieces)), []
        return ask(lambda: cache.held(**prefix)), []


def receive(connection: socket.socket) -> tuple[int, bytearray]:
    number, length = HEADER.unpack(exactly(connection, HEADER.size))
    return number, exactly(connection, length)


def exactly(connection: socket.socket, length: int) -> bytearray:
    buffer = bytearray(length)
    rest = memoryview(buffer)
    while rest:
        # In one call if it can be, since each must win Python's lock back from the scheduler.
        count = connection.recv_into(rest, 0, socket.MSG_WAITALL)
        if count == 0:
            raise EOFError
        rest = rest[count:]
    return buffer
