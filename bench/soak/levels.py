"""What the server holds over time, and whether that stays flat."""

import os
import statistics
from collections import defaultdict

from ..page import table
from ..process import Failure, Process, counter
from .faults import Disk

STRETCHES = 6
# No worker is killed in these, so that a leak of its own has time to show.
SPARED = (2, 3)
# The server remembers a finished request for twelve minutes, so it is steady from the fourth on.
STEADY = (3, 5)
GROWTH = 1.1


class Levels:
    def __init__(self, server: Process, disk: Disk) -> None:
        self.server, self.disk = server, disk
        self.samples: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))

    def sample(self, stretch: int) -> None:
        assert self.server.child
        worker = self.server.call("/server_info")["worker_pid"]
        levels = {"Disk, MiB": self.disk.used() / 2**20}
        for name, pid in ("Server", self.server.child.pid), ("Worker", worker):
            memory = sum(counter(pid, "status", kind) for kind in ("RssAnon", "RssShmem"))
            levels[f"{name} memory, MiB"] = memory / 1024
            levels[f"{name} descriptors"] = len(os.listdir(f"/proc/{pid}/fd"))
            levels[f"{name} threads"] = counter(pid, "status", "Threads")
        for name, level in levels.items():
            self.samples[name][stretch].append(level)

    def medians(self, name: str) -> list[float]:
        return [statistics.median(self.samples[name][stretch]) for stretch in range(STRETCHES)]

    def table(self, minutes: float) -> str:
        ends = [f"{minutes * (stretch + 1) / STRETCHES:g}" for stretch in range(STRETCHES)]
        rows = [[name, *(f"{it:.3g}" for it in self.medians(name))] for name in self.samples]
        return table(["Median, up to minute", *ends], rows)

    def expect_flat(self) -> None:
        for name in self.samples:
            earlier, later = (self.medians(name)[at] for at in self.compared(name))
            # Two more are a connection or a helper thread that happened to be there.
            if later > max(earlier * GROWTH, earlier + 2):
                raise Failure(f"{name} grew from {earlier:.3g} to {later:.3g}")

    @staticmethod
    def compared(name: str) -> tuple[int, int]:
        return SPARED if name.startswith("Worker") else STEADY
