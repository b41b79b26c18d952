"""A server process on a free loopback port, and a client that costs both servers the same."""

import json
import os
import socket
import subprocess
import time
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import Any

Json = dict[str, Any]

# Long enough to download a model, or to prefill the longest prompt on a slow machine.
PATIENCE_SECONDS = 900


class Failure(Exception):
    """The run cannot go on, or a figure would not mean what it says."""


class Refused(Failure):
    """A reply whose status is not 200."""

    def __init__(self, what: str, status: int, body: bytes) -> None:
        super().__init__(f"{what}: {status} {body[:500]!r}")
        self.status = status


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise Failure(f"{what} is {found!r}, not {wanted!r}")


def wait_until(what: str, holds: Callable[[], object], seconds: float = 30) -> None:
    began = time.monotonic()
    while not holds():
        if time.monotonic() > began + seconds:
            raise Failure(f"gave up after {seconds:.0f} s waiting for {what}")
        time.sleep(seconds / 600)


def program(text: str) -> Path:
    """An argument that names a binary."""
    path = Path(text).resolve()
    if not (path.is_file() and os.access(path, os.X_OK)):
        raise ArgumentTypeError(f"{text} is not a program; build it first")
    return path


class Process:
    def __init__(self, name: str, command: list[str], folder: Path) -> None:
        self.name, self.command, self.folder = name, command, folder
        self.log = folder.with_suffix(".log")
        self.child: subprocess.Popen[bytes] | None = None
        self.port = 0
        self.environment: dict[str, str] | None = None
        folder.mkdir(parents=True, exist_ok=True)

    def launch(self, *flags: str) -> subprocess.Popen[bytes]:
        self.stop()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        command = [*self.command, *flags, "--host", "127.0.0.1", "--port", str(self.port)]
        with self.log.open("ab") as log:
            self.child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self.environment
            )
        return self.child

    def start(self, *flags: str) -> float:
        """Starts it anew, and returns the seconds until it was healthy."""
        self.stop()
        began = time.perf_counter()
        child = self.launch(*flags)
        while child.poll() is None and time.perf_counter() < began + PATIENCE_SECONDS:
            if self.is_healthy():
                return time.perf_counter() - began
            time.sleep(0.01)
        raise Failure(f"{self.name} did not start:\n{self.log.read_text(errors='replace')[-2000:]}")

    def is_healthy(self) -> bool:
        try:
            self.call("/health")
        except (OSError, Failure):
            return False
        return True

    def stop(self) -> None:
        child, self.child = self.child, None
        if child:
            child.terminate()
            try:
                child.wait(PATIENCE_SECONDS)
            finally:
                child.kill()

    @contextmanager
    def request(
        self,
        path: str,
        body: Json | bytes | None,
        key: str | None = None,
        method: str = "POST",
        idempotency_key: str | None = None,
    ) -> Iterator[HTTPResponse]:
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)) as link:
            data = json.dumps(body).encode() if isinstance(body, dict) else body
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            headers |= {"Idempotency-Key": idempotency_key} if idempotency_key else {}
            link.request("GET" if body is None else method, path, data, headers)
            response = link.getresponse()
            if response.status != 200:
                raise Refused(f"{self.name} {path}", response.status, response.read())
            yield response

    def call(self, path: str, body: Json | bytes | None = None, key: str | None = None) -> Json:
        with self.request(path, body, key) as response:
            reply: Json = json.loads(response.read() or "{}")
            return reply

    def stream(self, path: str, body: Json) -> tuple[list[float], Json]:
        """When each event arrived, and the last one."""
        times, last = [], b""
        with self.request(path, body | {"stream": True}) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    times.append(time.perf_counter())
                    last = line.removeprefix(b"data: ")
        return times, json.loads(last)

    def counter(self, file: str, name: str) -> int:
        """A number from one of the process's files in /proc."""
        assert self.child
        return counter(self.child.pid, file, name)


def counter(pid: int, file: str, name: str) -> int:
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


@contextmanager
def opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
