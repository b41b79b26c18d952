"""Measures what snapserve adds to a request that it passes on to SGLang.

The worker is the tests' stand-in, which answers at once: a model's own noise would hide the figure.
The same request goes to it directly and through snapserve in turn, each on one open connection.
"""

import argparse
import http.client
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
KEY = "benchmark"
WARM_UP = 200
BUDGET_MS = 1.0


class Target:
    def __init__(self, port: int, key: str) -> None:
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        self.headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}

    def milliseconds(self, body: bytes) -> float:
        start = time.perf_counter()
        self.connection.request("POST", "/v1/chat/completions", body, self.headers)
        response = self.connection.getresponse()
        reply = response.read()
        elapsed = time.perf_counter() - start
        if response.status != 200:
            sys.exit(f"status {response.status}: {reply!r}")
        return elapsed * 1000


@contextmanager
def serving(binary: Path, folder: Path) -> Iterator[tuple[Target, Target]]:
    """The stand-in, and snapserve in front of it."""
    log, journal = folder / "log", folder / "journal"
    journal.touch()
    worker = shlex.join([sys.executable, str(ROOT / "tests/python/sglang_stand_in.py")])
    command = [str(binary), "serve", "--model-path", "stand-in", "--port", "0", "--api-key", KEY]
    command += ["--worker", "sglang", "--worker-command", worker]
    environment = os.environ | {"STAND_IN_JOURNAL": str(journal)}
    with log.open("w") as output:
        server = subprocess.Popen(command, env=environment, stderr=output)
    try:
        while not (address := re.search(r"listening on http://[\d.]+:(\d+)", log.read_text())):
            if server.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.05)
        launch = json.loads(journal.read_text().splitlines()[0])
        # Keeping a journal is no part of answering.
        journal.unlink()
        port = launch["arguments"][launch["arguments"].index("--port") + 1]
        yield (
            Target(int(port), json.loads(launch["config"])["api-key"]),
            Target(int(address[1]), KEY),
        )
    finally:
        server.terminate()
        server.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/snapserve")
    parser.add_argument("--requests", type=int, default=2000)
    options = parser.parse_args()

    print("| Request | Direct, ms | Through snapserve, ms | Added, ms |\n|---|---|---|---|")
    added = []
    with tempfile.TemporaryDirectory() as folder, serving(options.binary, Path(folder)) as targets:
        for kilobytes, stream in [(1, False), (1, True), (64, False)]:
            messages = [{"role": "user", "content": "word " * 200}] * kilobytes
            body = json.dumps({"messages": messages, "stream": stream}).encode()
            rounds = range(WARM_UP + options.requests)
            pairs = [[target.milliseconds(body) for target in targets] for _ in rounds][WARM_UP:]
            direct, through = map(statistics.median, zip(*pairs, strict=True))
            added.append(through - direct)
            name = f"{kilobytes} KB chat{', streamed' if stream else ''}"
            print(f"| {name} | {direct:.2f} | {through:.2f} | {added[-1]:.2f} |")
    if max(added) >= BUDGET_MS:
        sys.exit(f"the proxy adds {BUDGET_MS} ms or more to a median")


if __name__ == "__main__":
    main()
