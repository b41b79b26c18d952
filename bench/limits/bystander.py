"""Another tenant, whose calls must not wait for whatever is being measured."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing import get_context
from multiprocessing.connection import Connection

from ..lab import timed
from ..process import expect
from .wire import BYSTANDERS_KEY, Answer, head, receive, send

# A call may take this many times as long as on a quiet server, or else this long.
MOST_RATIO = 10
MOST_SECONDS = 0.2
PAUSE_SECONDS = 0.02

TWO_TOKENS = b'{"input_ids":[400,401],"sampling_params":{"max_new_tokens":2},"store":false}'
CALLS = {
    "/live": [b"GET /live HTTP/1.1\r\nhost: localhost\r\n\r\n"],
    "Two tokens": [head("/generate", len(TWO_TOKENS), key=BYSTANDERS_KEY), TWO_TOKENS],
}

Seconds = dict[str, float]


def watch(port: int, pipe: Connection) -> None:
    """Reports its quiet times, and once it is told to stop, its slowest."""
    # Opened first, so that it still has a connection when the server takes no more.
    with send(port) as link:

        def call(name: str) -> None:
            link.sendall(b"".join(CALLS[name]))
            expect(f"the bystander's {name}", receive(link), Answer(200, ""))

        pipe.send({name: statistics.median(timed(call, name) for _ in range(5)) for name in CALLS})
        slowest = dict.fromkeys(CALLS, 0.0)
        while True:
            for name in CALLS:
                slowest[name] = max(slowest[name], timed(call, name))
            if pipe.poll(PAUSE_SECONDS):
                return pipe.send(slowest)


@dataclass
class Bystander:
    faults: list[str]
    # For each call, its slowest time, its quiet time, and during which case.
    worst: dict[str, tuple[float, float, str]] = field(default_factory=dict)
    cases: int = 0

    @contextmanager
    def watching(self, port: int, case: str) -> Iterator[None]:
        """In a process of its own, so that building a large request here does not hold it up."""
        # A fork would keep this process's connections open.
        processes = get_context("forkserver")
        ours, theirs = processes.Pipe()
        watcher = processes.Process(target=watch, args=(port, theirs), daemon=True)
        watcher.start()
        theirs.close()
        try:
            quiet: Seconds = ours.recv()
            yield
            ours.send("stop")
            self.judge(case, quiet, ours.recv())
        except (EOFError, BrokenPipeError):
            self.faults.append(f"{case}: the bystander was refused")
        finally:
            watcher.kill()
            watcher.join()

    def judge(self, case: str, quiet: Seconds, slowest: Seconds) -> None:
        self.cases += 1
        for name, seconds in slowest.items():
            if seconds > max(MOST_RATIO * quiet[name], MOST_SECONDS):
                self.faults.append(f"{case}: the bystander's {name} took {seconds:.2f} s")
            found = seconds, quiet[name], case
            self.worst[name] = max(self.worst.get(name, found), found)

    def rows(self) -> Iterator[list[str]]:
        yield [f"A bystander, in {self.cases} cases", "Quiet, ms", "Slowest, ms", "During"]
        for name, (slowest, quiet, case) in self.worst.items():
            yield [name, f"{quiet * 1e3:.1f}", f"{slowest * 1e3:.0f}", case]
