"""A server under measurement."""

import os
import time
from contextlib import suppress
from pathlib import Path

from ..process import Process, counter
from .wire import BYSTANDERS_KEY, KEY

CONTEXT = 32_768
# The default slots and queue.
SLOTS = 4
ADMITTED = SLOTS + 64


class Server:
    """The server and its worker, measured together."""

    def __init__(self, process: Process, *flags: str) -> None:
        tenants = process.folder.with_suffix(".toml")
        tenants.write_text(f"[tenants.bystander]\nkey = '{BYSTANDERS_KEY}'")
        keys = "--api-key", KEY, "--tenant-keys", str(tenants)
        process.start("--context-length", str(CONTEXT), *keys, *flags)
        assert process.child
        self.process, self.port, self.pid = process, process.port, process.child.pid
        self.worker: int = process.call("/server_info", key=KEY)["worker_pid"]

    def cpu_seconds(self) -> float:
        # The id that clock_getcpuclockid(3) gives, which Python does not wrap.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in (self.pid, self.worker))

    def peak_mib(self, reset: bool = False) -> float:
        total = 0
        for pid in self.pid, self.worker:
            if reset:
                Path(f"/proc/{pid}/clear_refs").write_text("5")
            total += counter(pid, "status", "VmHWM")
        return total / 1024

    def sockets(self) -> set[str]:
        targets = set()
        for descriptor in Path(f"/proc/{self.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                targets.add(os.readlink(descriptor))
        return {target for target in targets if target.startswith("socket:")}

    def metric(self, *names: str) -> int:
        """Their sum, at one moment."""
        with self.process.request("/metrics", None) as response:
            lines = response.read().decode().splitlines()
        starts = tuple(f"snapserve_{name} " for name in names)
        return sum(int(line.split()[1]) for line in lines if line.startswith(starts))

    def in_flight(self) -> int:
        return self.metric("running_requests", "queued_requests")
