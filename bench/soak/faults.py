"""What goes wrong around the server, one thing at a time."""

import errno
import os
import shutil
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from random import Random

from ..process import Process, wait_until


class Disk:
    """A file system of its own, so that it can be filled."""

    def __init__(self, folder: Path, megabytes: int) -> None:
        self.folder, self.filler = folder, folder / "filler"
        self.full_until = 0.0
        folder.mkdir(parents=True, exist_ok=True)
        options = f"size={megabytes}m"
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], check=True)

    def was_full_since(self, moment: float) -> bool:
        return self.full_until > moment

    def used(self) -> int:
        return shutil.disk_usage(self.folder).used

    def fill(self, seconds: float) -> None:
        """Keeps taking whatever the server frees."""
        self.full_until, end = float("inf"), time.monotonic() + seconds
        with self.filler.open("wb", buffering=0) as filler:
            while time.monotonic() < end:
                try:
                    filler.write(bytes(1 << 20))
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise
                    time.sleep(0.05)
        self.filler.unlink()
        self.full_until = time.monotonic()


class Faults:
    def __init__(self, server: Process, disk: Disk) -> None:
        self.server, self.disk = server, disk
        self.random, self.tally = Random(0), Counter[str]()
        self.deck: list[Callable[[], None]] = []

    def strike(self, spare_worker: bool) -> None:
        """Every kind once, in a random order, and then again."""
        if not self.deck:
            self.deck = [self.kill, self.release, self.fill, self.flush]
            self.random.shuffle(self.deck)
        fault = self.deck.pop()
        if not (spare_worker and fault == self.kill):
            fault()
            self.tally[fault.__name__] += 1

    def kill(self) -> None:
        os.kill(self.server.call("/server_info")["worker_pid"], signal.SIGKILL)
        time.sleep(0.5)
        wait_until("a new worker", self.server.is_healthy, 60)

    def release(self) -> None:
        tags = {"tags": self.random.choice([["kv_cache"], ["weights", "kv_cache"]])}
        self.server.call("/release_memory_occupation", tags)
        time.sleep(self.random.random())
        self.server.call("/resume_memory_occupation", tags)

    def fill(self) -> None:
        self.disk.fill(seconds=2)

    def flush(self) -> None:
        self.server.call("/flush_cache")
